"""Calibrators: `fit` one by name or `choose` one, `apply` it, and store it with `to_dict`."""

from catto_jax.calibrators.calibrator import Calibrator, apply, from_dict, prediction_sets, to_dict
from catto_jax.calibrators.choosing import choose
from catto_jax.calibrators.fitting import cross_validate, fit
from catto_jax.calibrators.label_free import reference_warnings
from catto_jax.calibrators.method import FitInputs, Method
from catto_jax.calibrators.table import METHODS

__all__ = [
    "METHODS",
    "Calibrator",
    "FitInputs",
    "Method",
    "apply",
    "choose",
    "cross_validate",
    "fit",
    "from_dict",
    "prediction_sets",
    "reference_warnings",
    "to_dict",
]
