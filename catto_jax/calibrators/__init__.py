"""Calibrators: `fit` one by name or `choose` one, `apply` it, and store it with `to_dict`."""

from catto_jax.calibrators.calibrator import METHODS, Calibrator, apply, from_dict, to_dict
from catto_jax.calibrators.choosing import choose
from catto_jax.calibrators.fitting import cross_validate, fit
from catto_jax.calibrators.label_free import reference_warnings

__all__ = [
    "METHODS",
    "Calibrator",
    "apply",
    "choose",
    "cross_validate",
    "fit",
    "from_dict",
    "reference_warnings",
    "to_dict",
]
