"""--columns, with a second file."""

import pytest

import catto_jax
from catto_jax.runtime.errors import UserError

import simulated


def stated(value):
    """With fields of our own names too, which --columns must set aside."""
    ours = {"logits": [0, 3], "label": 1, "confidence": 0.99, "correct": True}
    theirs = {"said": value, "meta": {"said": value, "p": [value, 1 - value]}, "gold": 0}
    return [{"id": i, "ok": i == 0} | ours | theirs for i in range(4)]


def compare(first, second, columns):
    result = catto_jax.evaluate(first, compare_to=second, columns=columns, resamples=0)
    return [
        x[name] for x in (result, result["baseline"]) for name in ("mean_confidence", "accuracy")
    ]


@pytest.mark.parametrize(
    ("columns", "accuracy"),
    [
        ("confidence=said,correct=ok", 0.25),
        ("confidence=meta.said,correct=ok", 0.25),
        ("probs=meta.p,label=gold", 1),
    ],
)
def test_both_files_are_read_by_the_named_fields(columns, accuracy):
    assert compare(stated(0.6), stated(0.7), columns) == pytest.approx(
        [0.6, accuracy, 0.7, accuracy]
    )


def test_another_tools_file_may_be_either_of_the_two():
    ours = [{"id": 0, "probs": [0.6, 0.4], "label": 0}]
    theirs = [{"id": 0, "cat": 0.2, "dog": 0.8, "gold": "cat"}]
    assert compare(ours, theirs, "probs=cat+dog,label=gold") == pytest.approx([0.6, 1, 0.8, 0])
    assert compare(theirs, ours, "probs=cat+dog,label=gold") == pytest.approx([0.8, 0, 0.6, 1])


def test_a_reference_is_read_by_the_named_fields():
    logits, _ = simulated.predictions(50)
    rows, base = (
        simulated.lines(-logits, scores=[{"all": list(row)} for row in logits / divisor])
        for divisor in (1, 3)
    )
    base = [{"id": x["id"], "probs": [0.25] * 4, "scores": x["scores"]} for x in base]
    fitted = catto_jax.calibrate(rows, reference=base, method="kl", columns="logits=scores.all")
    assert fitted.params["temperature"] == pytest.approx(3)


PLAIN = [{"id": i, "confidence": 0.99, "correct": True} for i in range(4)]


@pytest.mark.parametrize(
    ("first", "second", "columns", "named"),
    [
        (stated(0.6), PLAIN, "confidence=said", "compare_to has no 'said'"),
        (PLAIN, stated(0.6), "correct=ok", "predictions has no 'ok'"),
        (PLAIN, PLAIN, "confidence=sed", "no 'sed' field"),
        (stated(0.6), stated(0.7)[:3] + PLAIN[3:], "confidence=said", "compare_to, row 4"),
    ],
)
def test_a_field_of_our_name_never_stands_in_silently(first, second, columns, named):
    with pytest.raises(UserError, match=named):
        compare(first, second, columns)


def test_an_empty_label_is_not_taken_from_the_models_answer():
    rows = [{"probs": [0.6, 0.4], "gold": gold, "answer": 0} for gold in (1, 0, None)]
    result = catto_jax.evaluate(rows, columns="label=gold", resamples=0)
    assert (result["accuracy"], result["unlabelled"]) == (0.5, 1)


def test_probabilities_that_are_called_logits_are_refused_until_named():
    rows = [{"logits": [p, 1 - p], "label": 0} for p in (0.6, 0.7, 0.8)]
    with pytest.raises(UserError, match="probs=logits"):
        catto_jax.evaluate(rows)
    result = catto_jax.evaluate(rows, columns="probs=logits,ignore=note", resamples=0)
    assert result["mean_confidence"] == pytest.approx(0.7)
