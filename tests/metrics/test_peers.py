"""The metrics, in float32, against scikit-learn, netcal, relplot and torchmetrics."""

import jax
import numpy as np
import pytest

from catto_jax import metrics

import simulated

LOGITS, LABELS = simulated.predictions()
CLASSES = {"probs": simulated.softmax(LOGITS), "labels": LABELS}
TOP = dict(zip(("confidence", "correct"), simulated.top(LOGITS, LABELS), strict=True))
TIED = TOP | {"confidence": TOP["confidence"].round(1)}


@pytest.mark.parametrize(
    ("library", "name", "function", "rows"),
    [
        ("scikit-learn", "brier", metrics.brier_score, CLASSES),
        ("scikit-learn", "top_brier", metrics.top_brier_score, TOP),
        (
            "scikit-learn",
            "nll",
            metrics.negative_log_likelihood,
            {"logits": LOGITS, "labels": LABELS},
        ),
        ("scikit-learn", "auroc", metrics.auroc, TOP),
        ("scikit-learn", "auroc_with_ties", metrics.auroc, TIED),
        ("netcal", "ece", metrics.expected_calibration_error, TOP),
        ("netcal", "mce", metrics.maximum_calibration_error, TOP),
        ("netcal", "adaptive_ece", metrics.adaptive_calibration_error, TOP),
        ("netcal", "classwise_ece", metrics.classwise_calibration_error, CLASSES),
        ("torchmetrics", "rms_ce", metrics.rms_calibration_error, TOP),
        ("relplot", "ece", metrics.expected_calibration_error, TOP),
    ],
)
def test_equal_definitions_give_equal_values(golden, library, name, function, rows):
    assert jax.jit(function)(**rows).mean() == pytest.approx(golden(library)[name], abs=1e-6)


def test_other_numbers_of_bins(golden):
    found = metrics.expected_calibration_error(**TOP, bins=15)
    assert found == pytest.approx(golden("netcal")["ece_in_15_bins"], abs=1e-6)
    found = metrics.rms_calibration_error(**TOP, bins=15)
    assert found == pytest.approx(golden("torchmetrics")["rms_ce_in_15_bins"], abs=1e-6)


def test_the_bins_of_the_diagram(golden):
    counts, *columns = metrics.reliability(**TOP)
    wanted = golden("scikit-learn")["reliability"]
    np.testing.assert_allclose(np.array(columns)[:, counts > 0], wanted, atol=1e-6)


def test_smooth_ece_is_relplots_but_for_its_coarser_grid(golden):
    smooth = jax.jit(metrics.smooth_calibration_error)
    confidence, correct = simulated.top(*simulated.predictions(temperature=1, bias=(0, 0, 0, 0)))
    found = [smooth(**TOP), smooth(confidence=confidence, correct=correct)]
    wanted = [golden("relplot")[name] for name in ("smooth_ece", "smooth_ece_when_calibrated")]
    assert found == pytest.approx(wanted, abs=2e-3)
    # Where confidence is too high everywhere, smoothing leaves just the mean excess.
    assert found[0] == pytest.approx(np.mean(TOP["confidence"] - TOP["correct"]), abs=1e-6)
