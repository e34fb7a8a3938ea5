"""Estimators of a free-text answer's confidence, as pure functions. A higher score is surer."""

from catto_jax.confidence.answers import Answers, Estimator
from catto_jax.confidence.formulas import (
    cocoa,
    discrete_entropy,
    mean_token,
    p_true,
    semantic_entropy,
    sequence,
    similarity,
)
from catto_jax.confidence.table import ESTIMATORS

__all__ = [
    "ESTIMATORS",
    "Answers",
    "Estimator",
    "cocoa",
    "discrete_entropy",
    "mean_token",
    "p_true",
    "semantic_entropy",
    "sequence",
    "similarity",
]
