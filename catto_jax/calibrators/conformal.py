"""Conformal sets: the options that are likely enough to hold the right one in a share of rows."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from catto_jax.calibrators.method import FitInputs, Logits, Method, Params

_ROUNDING = 1e-9


class Conformal(Method):
    """The smallest sets, on average, for their coverage (LAC: Sadinle, Lei and Wasserman, 2019).

    It leaves the probabilities as they are.
    """

    ranks = {"least_probability": 0, "coverage": 0}
    takes = "log_probs"
    makes_sets = True

    def fit(self, rows: FitInputs) -> Params:
        count, coverage = len(rows.labels), rows.coverage
        if (rank := math.ceil((count + 1) * coverage - _ROUNDING)) > count:
            needed = math.ceil(coverage / (1 - coverage) - _ROUNDING)
            raise ValueError(
                f"a coverage of {coverage:g} needs {needed:,} labelled rows, not {count:,}"
            )
        of_labels = jnp.exp(jnp.take_along_axis(rows.values, rows.labels[:, None], axis=1)[:, 0])
        return {"least_probability": jnp.sort(of_labels)[-rank], "coverage": jnp.asarray(coverage)}

    def apply(self, values: Logits, params: Params) -> Logits:
        return values

    def in_range(self, params: Params) -> bool:
        return bool(0 <= params["least_probability"] <= 1 and 0 < params["coverage"] < 1)


def sets(logits: Logits, params: Params) -> Bool[Array, "n classes"]:
    """Whether each option is in its row's set, which may be empty."""
    is_likely = jax.nn.softmax(logits) >= params["least_probability"] * (1 - _ROUNDING)
    return is_likely & ~jnp.isneginf(logits)
