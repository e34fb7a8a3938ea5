"""What the model is not to be credited with: empty options, and replies that hold nothing."""

import numpy as np
import pytest

import tiny

ASK, YES = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
QUESTIONS = [{"question": "Q?", "choices": ["a long one", "", "a longer one"], "answer": 0}]


@pytest.fixture
def score(catto, model, file, tmp_path):
    def lines(rows, **flags):
        output = tmp_path / "scores.jsonl"
        catto("score", model=model(), data=file(rows), output=output, dtype="float32", **flags)
        return tiny.read_jsonl(output)

    return lines


def chance_of_the_empty_option(line):
    return np.exp(line["logits"][1] - np.logaddexp.reduce(line["logits"]))


@pytest.mark.parametrize("length_norm", ["none", "tokens"])
def test_an_empty_option_cannot_win(score, length_norm):
    (line,) = score(QUESTIONS, answer_by="text", length_norm=length_norm)
    assert chance_of_the_empty_option(line) == 0


def test_an_empty_option_cannot_win_in_training(catto, run_flags, file):
    catto("train", **run_flags | {"max_steps": 1}, eval_data=file(QUESTIONS), answer_by="text")
    for step in (0, 1):
        (line,) = tiny.read_jsonl(run_flags["output_dir"] / f"eval/p/{step}.jsonl")
        assert chance_of_the_empty_option(line) == 0


def test_pairs_with_nothing_to_score_are_marked(score):
    whole, blank, no_reply, no_prompt, call = score(
        [
            {"prompt": [ASK], "chosen": "Yes", "rejected": "No"},
            {"prompt": [ASK], "chosen": "Yes", "rejected": ""},
            {"chosen": [ASK, YES], "rejected": [ASK]},
            {"chosen": "The tide turns at noon.", "rejected": ""},
            {"prompt": [ASK], "chosen": [CALL], "rejected": [YES]},
        ]
    )
    assert not whole.keys() & {"empty", "skipped"}
    assert blank["empty"] and blank["rejected_tokens"] == 2  # Those that end the turn.
    for line, why in ((no_reply, "empty"), (no_prompt, "empty"), (call, "tool calls")):
        assert why in line["skipped"] and line["chosen_logp"] is None
