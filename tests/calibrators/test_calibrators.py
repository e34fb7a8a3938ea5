import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from catto_jax import calibrators

import simulated

LOGITS, LABELS = simulated.predictions()
CONFIDENCE, CORRECT = simulated.top(LOGITS, LABELS)
NEW, _ = simulated.predictions(12, seed=1)
NEW_CONFIDENCE = simulated.softmax(NEW).max(axis=1)


def calibrated(method, rows, labels, new, **settings):
    result = calibrators.apply(calibrators.fit(method, rows, labels=labels, **settings), new)
    return result if new.ndim == 1 else np.exp(result)


@pytest.mark.parametrize(
    ("library", "method"),
    [("scikit-learn", "temperature"), ("scikit-learn", "matrix"), ("netcal", "temperature")],
)
def test_scalings_agree_with_the_peers(golden, library, method):
    with jax.enable_x64(True):
        found = calibrated(method, LOGITS, LABELS, NEW)
    np.testing.assert_allclose(found, golden(library)[method], atol=2e-5)


def test_vector_scaling_of_log_probabilities_is_netcals(golden):
    fitting, new = np.log(simulated.softmax(LOGITS)), np.log(simulated.softmax(NEW))
    found = calibrated("vector", fitting, LABELS, new)
    np.testing.assert_allclose(found, golden("netcal")["vector"], atol=5e-4)


@pytest.mark.parametrize("penalty", [0.001, 0.1, 10.0])
def test_dirichlet_agrees_with_dirichletcal(golden, penalty):
    with jax.enable_x64(True):
        found = calibrated("dirichlet", LOGITS, LABELS, NEW, penalty=penalty)
    np.testing.assert_allclose(found, golden("dirichletcal")[str(penalty)], atol=2e-5)


@pytest.mark.parametrize(
    ("library", "name", "confidence"),
    [
        ("scikit-learn", "platt", CONFIDENCE),
        ("scikit-learn", "isotonic", CONFIDENCE),
        ("scikit-learn", "isotonic_with_ties", CONFIDENCE.round(1)),
        ("netcal", "histogram", CONFIDENCE),
    ],
)
def test_maps_of_confidence_agree_with_the_peers(golden, library, name, confidence):
    with jax.enable_x64(True):
        found = calibrated(name.partition("_")[0], confidence, CORRECT, NEW_CONFIDENCE)
    np.testing.assert_allclose(found, golden(library)[name], atol=2e-5)


@pytest.mark.parametrize(
    "method",
    [name for name in calibrators.METHODS if name not in ("none", "logistic", "conformal")],
)
def test_each_method_fits_ragged_rows_and_survives_json(method):
    logits = np.where((np.arange(2000) % 2 * (LABELS < 3))[:, None] * [0, 0, 0, 1], -np.inf, LOGITS)
    reference = (logits - [0.8, 0, -0.5, 0]) / 2.5
    fitted = calibrators.fit(method, logits, labels=LABELS, reference=reference, penalty=0.1)
    stored = calibrators.from_dict(json.loads(json.dumps(calibrators.to_dict(fitted))))
    probs = np.exp(calibrators.apply(stored, logits))
    np.testing.assert_array_equal(probs, np.exp(calibrators.apply(fitted, logits)))
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-5)
    assert not probs[np.isneginf(logits)].any()
    # The rows start overconfident by more than 0.2.
    assert abs(probs.max(axis=1).mean() - np.mean(probs.argmax(axis=1) == LABELS)) < 0.05
    if not calibrators.METHODS[method].is_per_class:
        assert (probs.argmax(axis=1) == logits.argmax(axis=1)).all()


def test_daca_leaves_out_the_rows_that_disagree():
    reference = LOGITS / 3
    reference[::2] *= -1
    temperatures = [
        calibrators.fit(method, LOGITS, reference=reference).params["temperature"]
        for method in ("daca", "kl")
    ]
    assert temperatures[0] == pytest.approx(3, rel=1e-4) and temperatures[1] > 50


def test_a_low_confidence_does_not_change_the_answer():
    low = calibrators.from_dict(
        {"format_version": 1, "method": "histogram", "params": {"values": [0.1, 0.4]}}
    )
    probs = np.exp(calibrators.apply(low, np.log([[0.3, 0.69, 0.01], [0.45, 0.3, 0.25]])))
    np.testing.assert_allclose(probs, [[0.4, 0.4, 0.2], [1 / 3] * 3], atol=2e-4)
    assert probs.argmax(axis=1).tolist() == [1, 0]


def test_cross_validation_sees_a_bias_that_temperature_cannot_remove():
    logits, labels = simulated.predictions(bias=(4, 0, -4, 0))
    scores = calibrators.cross_validate(["temperature", "vector"], logits, labels)
    assert scores["vector"] < scores["temperature"] - 0.05


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format_version": 2}, "format_version is 2"),
        ({"format_version": 2, "positive_class": 1}, "daca cannot have"),
        ({"method": "platt", "positive_class": 1}, "format_version is 1"),
        ({"method": "magic"}, "none of"),
        ({"params": {}}, "must hold numbers"),
        ({"params": {"temperature": 0}}, "out of range"),
        ({"method": "vector", "params": {"weights": [1, 1], "bias": [0]}}, "shapes"),
    ],
)
def test_a_damaged_calibrator_is_refused(change, named):
    good = {"format_version": 1, "method": "daca", "params": {"temperature": 2}}
    with pytest.raises(ValueError, match=named):
        calibrators.from_dict(good | change)


def test_importing_the_pure_packages_changes_no_setting():
    script = "import jax; old = dict(jax.config.values); "
    script += "from catto_jax import calibrators, losses, metrics; "
    script += "assert old.items() <= jax.config.values.items()"
    subprocess.run([sys.executable, "-c", script], check=True)
