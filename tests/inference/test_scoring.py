import jax
import numpy as np
import pytest

from catto_jax.inference.loading import open_model
from catto_jax.models.weights import load_weights
from catto_jax.options import ModelOptions

import naive
import tiny


@pytest.fixture
def score(catto, model, tmp_path):
    def lines(rows, **flags):
        data, output = tiny.write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        catto("score", model=model(), data=data, output=output, dtype="float32", **flags)
        return tiny.read_jsonl(output)

    return lines


def test_a_questions_logits_are_the_letters_log_probabilities(score, model):
    rows = [{"id": "x", "prompt": "Pick:", "choices": list("pqr"), "answer": "C"}]
    first, second = score([*rows, {"prompt": "Pick:", "choices": list("pq")}])

    opened = open_model(ModelOptions(model=str(model())))
    tokenizer, weights = opened.encoder.tokenizer, load_weights(opened.source, opened.spec)
    prompt = tokenizer("Pick:").input_ids
    logits = jax.jit(lambda: naive.logits(opened.spec.architecture, weights, prompt))()
    letters = np.array(tokenizer.convert_tokens_to_ids(["ĠA", "ĠB", "ĠC"]))
    wanted = jax.nn.log_softmax(logits[-1])[letters].tolist()
    assert first == {"id": "x", "logits": pytest.approx(wanted, abs=1e-5), "label": 2}
    assert second == {"id": 1, "logits": pytest.approx(wanted[:2], abs=1e-5)}


def test_a_rows_score_does_not_depend_on_its_neighbours(score):
    rows = tiny.random_pairs(70)
    forwards, backwards = score(rows), score(rows[::-1])[::-1]
    for a, b in zip(forwards, backwards, strict=True):
        assert a | {"id": 0} == pytest.approx(b | {"id": 0}, abs=1e-4)


def test_every_row_gets_a_line_that_says_what_was_done(score):
    odd = [("p", "", "b"), ("p", "a", "a"), ("p" * 30, "a", "b"), ("p", "a" * 30, "b")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in odd]
    empty, same, long_prompt, cut = score(rows, max_length=10)
    assert empty["chosen_tokens"] == 1 and empty["chosen_logp"] < 0  # The end token alone.
    assert same["chosen_logp"] == same["rejected_logp"]
    assert long_prompt["chosen_logp"] is None and "10 tokens" in long_prompt["skipped"]
    assert (cut["chosen_tokens"], cut["truncated"]) == (8, True)


def test_the_input_is_never_overwritten(catto, model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.PAIRS)
    assert "is the input" in catto.refusal("score", model=model(), data=data, output=data)
    assert tiny.read_jsonl(data) == tiny.PAIRS
