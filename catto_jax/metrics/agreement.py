"""How closely the confidence that a model states follows the one that it has."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.stats import rankdata
from jaxtyping import Array, Float


class Alignment(NamedTuple):
    """DCA's four figures. The gap ε is stated less internal confidence, in their units."""

    spearman: Float[Array, ""]  # NaN if either confidence is constant.
    gap_std: Float[Array, ""]
    mean_abs_gap: Float[Array, ""]
    gap_standard_error: Float[Array, ""]


def confidence_alignment(*, stated: Float[Array, " n"], internal: Float[Array, " n"]) -> Alignment:
    gap, (a, b) = stated - internal, map(_centred_ranks, (stated, internal))
    spearman = jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b))
    spread = jnp.std(gap, ddof=1)
    return Alignment(spearman, spread, jnp.abs(gap).mean(), spread / len(gap) ** 0.5)


def _centred_ranks(values: Float[Array, " n"]) -> Float[Array, " n"]:
    """Equal values share the mean of their ranks."""
    return (rankdata(values) - (len(values) + 1) / 2) / len(values)
