"""A judge that leans to Yes: its log-odds are 2 x + 2, where the true ones are x."""

import json

import numpy as np
import pytest
from scipy.special import expit

import catto_jax
from catto_jax import calibrators

import simulated

RNG = np.random.RandomState(0)
TRUE = RNG.normal(size=4000) * 1.5
LABELS = (RNG.rand(4000) < expit(TRUE)) * 1
LOGITS = np.stack([0 * TRUE, 2 * TRUE + 2], axis=1)
MAPS = ["platt", "isotonic", "histogram"]


def probs(logits, labels, **flags):
    rows = simulated.lines(logits, labels)
    return np.array([line["probs"] for line in catto_jax.calibrate(rows, **flags).apply(rows)])


@pytest.mark.parametrize("method", MAPS)
def test_of_two_classes_both_are_calibrated_in_either_order(method):
    found = probs(LOGITS, LABELS, method=method)
    assert np.abs(found[:, 1] - expit(TRUE)).mean() < (0.08 if method == "histogram" else 0.03)
    swapped = probs(LOGITS[:, ::-1], 1 - LABELS, method=method)
    np.testing.assert_allclose(swapped[:, ::-1], found, atol=1e-6)
    named = probs(LOGITS, LABELS, method=method, positive_class=0)
    np.testing.assert_allclose(named, found, atol=1e-6)


def test_of_more_classes_the_named_one_is_calibrated_and_recorded(catto, file, tmp_path):
    # Class 0 is split in two, in the ratio 1 to 3.
    logits = np.column_stack([LOGITS[:, [0, 0]] + np.log([0.25, 0.75]), LOGITS[:, 1]])
    rows, saved = file(simulated.lines(logits, 2 * LABELS)), tmp_path / "c.json"
    catto("calibrate", predictions=rows, method="platt", positive_class=2, output=saved)
    stored = json.loads(saved.read_text())
    assert (stored["format_version"], stored["positive_class"]) == (2, 2)
    assert stored["params"] == pytest.approx({"slope": 0.5, "intercept": -1}, abs=0.07)
    found = np.exp(calibrators.apply(calibrators.from_dict(stored), logits))
    np.testing.assert_allclose(found[:, 1], 3 * found[:, 0], rtol=1e-4)

    flags = {"calibrator": saved, "resamples": 0}
    result = catto("evaluate", predictions=rows, positive_class=2, **flags)
    assert result["ece"] < 0.03 < result["baseline"]["ece"] and "warnings" not in result
    assert "of class 2" in catto("evaluate", predictions=rows, **flags)["warnings"][0]
    for other in ({"confidence": 0.5}, {"logits": [0, 1]}, {"logits": [0, 1, 2, 3]}):
        assert "line 1" in catto.refusal("evaluate", predictions=file([other], "o.jsonl"), **flags)
    flags = {"predictions": rows, "output": saved, "positive_class": 3}
    assert "Count classes from 0" in catto.refusal("calibrate", **flags)


def test_a_stored_map_that_names_no_class_is_of_the_answer():
    stored = {"format_version": 1, "method": "platt", "params": {"slope": 0.5, "intercept": 0.0}}
    stored["params"]["intercept"] = np.log(3)  # Odds of 9 become 3 × 3, whichever class has them.
    found = calibrators.apply(calibrators.from_dict(stored), np.log([[0.9, 0.1], [0.1, 0.9]]))
    np.testing.assert_allclose(np.exp(found), [[0.9, 0.1], [0.1, 0.9]], atol=1e-6)


@pytest.mark.parametrize(("copies", "rises"), [(1, True), (50, False)])
def test_platt_reverses_the_order_only_on_evidence(copies, rises):
    confidence = np.tile([0.6, 0.6, 0.6, 0.9, 0.9, 0.9], copies)
    fitted = calibrators.fit("platt", confidence, labels=np.tile([1, 1, 0, 1, 0, 0], copies))
    low, high = calibrators.apply(fitted, np.array([0.6, 0.9]))
    assert (low < high) == rises and (low + high) / 2 == pytest.approx(0.5, abs=0.01)
