"""Losses as pure functions. Each returns one value per example; the caller masks and reduces."""

from catto_jax.losses.alignment import kl_alignment_loss
from catto_jax.losses.calibration import (
    absolute_calibration_loss,
    bce_loss,
    brier_loss,
    correctness_surrogate,
    expected_calibration_loss,
    rcft_loss,
    smoothed_cross_entropy,
)
from catto_jax.losses.preference import (
    apo_zero_loss,
    dpo_loss,
    hinge_loss,
    ipo_loss,
    kl_penalty,
    margin_loss,
    robust_dpo_loss,
    simpo_loss,
)

__all__ = [
    "absolute_calibration_loss",
    "brier_loss",
    "correctness_surrogate",
    "dpo_loss",
    "expected_calibration_loss",
    "kl_alignment_loss",
    "margin_loss",
    "rcft_loss",
    "kl_penalty",
    "smoothed_cross_entropy",
    "bce_loss",
    "apo_zero_loss",
    "hinge_loss",
    "ipo_loss",
    "robust_dpo_loss",
    "simpo_loss",
]
