import functools

import jax
import numpy as np
import pytest

from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.settings import ModelSettings
from catto_jax.models.weights import load_weights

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

    opened = LanguageModel(ModelSettings(model=str(model())))
    tokenizer, weights = opened.encoder.tokenizer, load_weights(opened.source, opened.spec)
    prompt = tokenizer("Pick:").input_ids
    logits = jax.jit(lambda: naive.logits(opened.spec.architecture, weights, prompt))()
    letters = np.array(tokenizer.convert_tokens_to_ids(["ĠA", "ĠB", "ĠC"]))
    wanted = jax.nn.log_softmax(logits[-1])[letters].tolist()
    assert first.pop("made_by")["prompt"] == "text"
    assert first == {"id": "x", "logits": pytest.approx(wanted, abs=1e-5), "label": 2}
    assert second.pop("made_by")["prompt"] == "text"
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


@pytest.fixture
def logp(model):
    """The naive model's log-probability of each token of `reply` after `prompt`."""
    opened = LanguageModel(ModelSettings(model=str(model())))
    weights = load_weights(opened.source, opened.spec)

    def of(prompt, reply, special=True):
        encode = functools.partial(opened.encoder.tokenizer.encode, add_special_tokens=special)
        start, whole = len(encode(prompt)), encode(prompt + reply)
        logits = jax.jit(lambda: naive.logits(opened.spec.architecture, weights, whole))()
        table = np.array(jax.nn.log_softmax(logits))
        return [table[i - 1, whole[i]] for i in range(start, len(whole))]

    of.tokenizer = opened.encoder.tokenizer
    return of


QUESTION = {"question": "Q?", "choices": ["cat.", "a bed."], "answer": 1}


def test_an_options_text_counts_whole_but_without_the_end_of_the_turn(score, logp):
    turn = [{"role": "user", "content": "Q?"}]
    prompt = logp.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    tokens = [logp(prompt, text, special=False) for text in QUESTION["choices"]]
    for norm, lengths in {"none": (1, 1), "tokens": map(len, tokens), "characters": (4, 6)}.items():
        (line,) = score([QUESTION], answer_by="text", length_norm=norm)
        wanted = [sum(each) / length for each, length in zip(tokens, lengths, strict=True)]
        assert line["logits"] == pytest.approx(wanted, abs=1e-4)


def test_shots_as_plain_text(score, logp, file):
    shots = file([QUESTION | {"question": "S?"}], "shots.jsonl")
    flags = {"plain": True, "shots": 1, "shot_data": shots, "question_template": "{question}"}
    (line,) = score([QUESTION | {"Topic": "pets"}], keep="topic", **flags)
    wanted = [sum(logp("S?\nAnswer: B\n\nQ?\nAnswer:", reply)) for reply in (" A", " B")]
    assert line.pop("made_by")["worked"] == [["S?", "B"]]
    assert line == {"id": 0, "logits": pytest.approx(wanted, abs=1e-5), "label": 1, "topic": "pets"}


@pytest.mark.parametrize("answer_by", ["letter", "text"])
def test_cape_averages_each_options_probability_over_the_rotations(score, answer_by):
    flags = {"answer_by": answer_by, "question_template": "{question}{choices}"}
    orders = ["xyz", "yzx", "zxy"]
    rows = [{"question": "Q", "choices": list(order)} for order in orders]
    probs = [jax.nn.softmax(np.array(line["logits"])) for line in score(rows, **flags)]
    wanted = [np.mean([p[o.index(c)] for p, o in zip(probs, orders, strict=True)]) for c in "xyz"]
    (line,) = score(rows[:1], cape=True, **flags)
    assert np.exp(line["logits"]).tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "flags", "named"),
    [
        ([QUESTION | {"id": 1}] * 2, {}, "line 2: the id '1' is also that of"),
        ([QUESTION], {"shots": 2}, "go together"),
        ([QUESTION], {"length_norm": "tokens"}, "needs --answer_by=text"),
        ([QUESTION], {"keep": "topic"}, "no 'topic' field"),
        ([QUESTION], {"cape": True, "answer_by": "text"}, "Put {choices}"),
        ([QUESTION | {"prompt": "P"}], {"cape": True}, "cannot reorder"),
        (tiny.PAIRS, {"plain": True}, "is for questions"),
    ],
)
def test_flags_that_cannot_apply_are_refused_before_the_model_is_read(
    catto, file, rows, flags, named
):
    data = file(rows)
    assert named in catto.refusal(
        "score", model="/absent", data=data, output=f"{data}.out", **flags
    )
