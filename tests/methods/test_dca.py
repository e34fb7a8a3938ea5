import json
import math
import re

import jax.numpy as jnp
import pytest
import scipy.stats

from catto_jax import metrics
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.responses import Responses
from catto_jax.methods.dca import asking
from catto_jax.options import AnswerOptions
from catto_jax.predictions.grading import Grader

import tiny


def test_the_papers_figures():
    stated, internal = [90.0, 90, 50, 20, 70], [80.0, 100, 50, 40, 40]
    found = metrics.confidence_alignment(stated=jnp.array(stated), internal=jnp.array(internal))
    # The gaps are 10, -10, 0, -20 and 30. Their squares about their mean, 2, add up to 1,480.
    wanted = [scipy.stats.spearmanr(stated, internal)[0], math.sqrt(370), 14, math.sqrt(74)]
    assert list(found) == pytest.approx(wanted, rel=1e-5)


@pytest.fixture
def flags(model, file, tmp_path):
    data = file(tiny.questions(8))
    others = file(
        [row | {"question": "And " + row["question"]} for row in tiny.questions(8)], "t.jsonl"
    )
    given = {"model": model(), "train_data": others, "eval_data": data, "dtype": "float32"}
    return given | {"output_dir": tmp_path / "dca", "batch_size": 6, "max_steps": 2}


@pytest.fixture
def always_sure(monkeypatch):
    """Question n is answered with A at a probability of (n + 2) / 10. One reply is off format."""

    def sample(question):
        n = int(question.id[1:])
        text = "Answer: A\nProbability: 90%" if n else "Answer: A"
        return Sample(text, [-1, math.log((n + 2) / 10), -2], [7, 9, len(text)])

    monkeypatch.setattr(
        asking, "respond", lambda _, qs, *a, **k: [Responses({"": [sample(q)]}) for q in qs]
    )


def chosen(flags):
    pairs = tiny.read_jsonl(flags["output_dir"] / "dpo_pairs.jsonl")
    assert {pair["rejected"] for pair in pairs} == {"Answer: A\nProbability: 90%"}
    return [int(pair["chosen"].removeprefix("Answer: A\nProbability: ")[:-1]) for pair in pairs]


def test_from_answers_to_pairs_to_plain_dpo(catto, flags, always_sure):
    result = catto("dca", **flags)
    assert result["pairs"] == {"used": 6, "unread": 1, "already_equal": 1, "skipped": 0}
    assert chosen(flags) == [30, 40, 50, 60, 70, 80]
    assert tiny.logged(flags["output_dir"] / "dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    wanted = {"parsed": 7 / 8, "accuracy": 3 / 8, "mean_abs_gap": 30, "spearman": None}
    assert {name: result["before"][name] for name in wanted} == pytest.approx(wanted)
    assert "7 of 7 responses say 90%" in catto.log
    lines = tiny.read_jsonl(flags["output_dir"] / "after.jsonl")
    assert [line["verbalized"] for line in lines[:2]] == [None, 0.9]
    assert catto("dca", **flags) == result and "is finished" in catto.log


def test_a_calibrated_target_follows_accuracy(catto, flags, always_sure):
    catto("dca", **flags, align_to="calibrated")
    assert all(20 < number < 45 for number in chosen(flags))  # Two of the seven are right.
    assert json.loads((flags["output_dir"] / "calibrator.json").read_text())["method"] == "platt"


def test_over_the_options(catto, flags, always_sure, file, tmp_path):
    catto("dca", **flags, over_options=True)
    prompt = tiny.read_jsonl(flags["output_dir"] / "dpo_pairs.jsonl")[0]["prompt"]
    rows = file([{"prompt": prompt, "choices": [f"Answer: {x}" for x in "ABC"]}], "one.jsonl")
    scoring = {"model": flags["model"], "dtype": "float32", "answer_by": "text"}
    catto("score", **scoring, data=rows, output=tmp_path / "s.jsonl")
    weights = [math.exp(x) for x in tiny.read_jsonl(tmp_path / "s.jsonl")[0]["logits"]]
    found = tiny.read_jsonl(flags["output_dir"] / "train_answers.jsonl")[1]["confidence"]
    assert found == pytest.approx(weights[0] / sum(weights), rel=1e-3)


def test_a_model_that_never_follows_the_format(catto, flags):
    message = catto.refusal("dca", **flags, max_new_tokens=4, format_steps=2)
    assert "Nothing is left to train on: 8 response(s)" in message
    taught = tiny.read_jsonl(flags["output_dir"] / "format_pairs.jsonl")
    assert all(re.fullmatch(r"Answer: [ABC]\nProbability: \d+%", p["chosen"]) for p in taught)
    run = flags["output_dir"] / "format"
    assert tiny.logged(run) == pytest.approx(tiny.logged(run, "sft_loss"))


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Probability: 90%", None),
        ("Answer:\nProbability: 90%", None),
        ("**Probability:** 90%\nAnswer: Rome", "rome"),
    ],
)
def test_the_stated_number_is_no_answer(text, answer):
    question = OpenQuestion(0, "", "", ("90", "Rome"))
    line, _ = asking._parse(
        question, Sample(text, [-1], [len(text)]), Grader([question], AnswerOptions())
    )
    assert (line["answer"], line["verbalized"]) == (answer, answer and 0.9)


def test_held_out_questions_are_never_trained_on(catto, flags, always_sure):
    flags |= {"train_data": flags["eval_data"]}
    assert "is also held out" in catto.refusal("dca", **flags)
    catto("dca", **flags, max_eval_rows=3)
    ids = [
        {line["id"] for line in tiny.read_jsonl(flags["output_dir"] / f"{name}.jsonl")}
        for name in ("train_answers", "before")
    ]
    assert list(map(len, ids)) == [5, 3] and not set.intersection(*ids)
