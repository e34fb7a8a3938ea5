"""Metrics of confidence as pure functions. They jit and vmap, with `bins` and sizes static."""

from catto_jax.metrics.agreement import Alignment, confidence_alignment
from catto_jax.metrics.binned import (
    Reliability,
    adaptive_calibration_error,
    classwise_calibration_error,
    expected_calibration_error,
    maximum_calibration_error,
    reliability,
    rms_calibration_error,
)
from catto_jax.metrics.ece_interval import calibration_error_interval
from catto_jax.metrics.sampling import bootstrap_interval, noise_floor
from catto_jax.metrics.scores import brier_score, negative_log_likelihood, top_brier_score
from catto_jax.metrics.selective import (
    Abstention,
    abstention_threshold,
    accuracy_at_coverage,
    auroc,
    coverage_at_accuracy,
    prediction_rejection_ratio,
    risk_coverage,
)
from catto_jax.metrics.smooth import smooth_calibration_error

__all__ = [
    "Abstention",
    "Alignment",
    "Reliability",
    "abstention_threshold",
    "accuracy_at_coverage",
    "adaptive_calibration_error",
    "auroc",
    "bootstrap_interval",
    "brier_score",
    "calibration_error_interval",
    "classwise_calibration_error",
    "confidence_alignment",
    "coverage_at_accuracy",
    "expected_calibration_error",
    "maximum_calibration_error",
    "negative_log_likelihood",
    "noise_floor",
    "prediction_rejection_ratio",
    "reliability",
    "risk_coverage",
    "rms_calibration_error",
    "smooth_calibration_error",
    "top_brier_score",
]
