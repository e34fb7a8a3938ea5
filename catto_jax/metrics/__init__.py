"""Calibration metrics as pure functions."""

from catto_jax.metrics.calibration import Reliability, expected_calibration_error, reliability

__all__ = ["Reliability", "expected_calibration_error", "reliability"]
