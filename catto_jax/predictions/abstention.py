"""The threshold that a calibrator's file holds: answer above it, and abstain otherwise."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from catto_jax import metrics
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.settings import AbstentionSettings

_threshold = jax.jit(metrics.abstention_threshold)


def rule_for(
    calibrated: Predictions, settings: AbstentionSettings, positive_class: int
) -> dict[str, Any] | None:
    """From labelled rows, or None if they show no threshold. One without a confidence abstains."""
    confidence, correct, *_ = calibrated.outcomes(positive_class)
    found = _threshold(
        confidence=np.where(calibrated.has_confidence, confidence, 0),
        correct=correct,
        accuracy=settings.target_accuracy,
        failure_rate=settings.failure_rate,
    )
    rule = {name: float(value) for name, value in found._asdict().items()}
    rule |= {"n": len(calibrated), "target_accuracy": settings.target_accuracy}
    return rule if found.coverage else None


def highest_target(calibrated: Predictions, settings: AbstentionSettings) -> float | None:
    """In hundredths, below the one that was asked for."""
    for points in range(math.ceil(100 * settings.target_accuracy) - 1, 0, -1):
        lower = dataclasses.replace(settings, target_accuracy=points / 100)
        if rule_for(calibrated, lower, NO_LABEL):
            return lower.target_accuracy
    return None
