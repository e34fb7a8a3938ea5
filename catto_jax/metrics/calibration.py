"""How far confidence lies from accuracy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped


class Reliability(NamedTuple):
    """The bins of a reliability diagram. An empty bin has zeros."""

    counts: Int[Array, " bins"]
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]


def reliability(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], bins: int = 10
) -> Reliability:
    """Count, mean confidence and accuracy in equal-width bins.

    Bins are closed on the right, and the first also holds 0. Confidences and edges are compared
    in float32, so 3/10 falls in (0.2, 0.3] however it was computed.
    """
    edges = (np.arange(1, bins) / bins).astype(np.float32)
    index = jnp.searchsorted(edges, jnp.asarray(confidence, jnp.float32), side="left")
    member = index[None, :] == jnp.arange(bins)[:, None]
    count = member.sum(axis=1)

    def mean(values: Array) -> Array:
        total = jnp.where(member, jnp.asarray(values, float)[None, :], 0).sum(axis=1)
        return total / jnp.maximum(count, 1).astype(total.dtype)

    return Reliability(count, mean(confidence), mean(correct))


def expected_calibration_error(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], bins: int = 10
) -> Float[Array, ""]:
    """ECE: the gap between mean confidence and accuracy in each bin, weighted by its count."""
    binned = reliability(confidence=confidence, correct=correct, bins=bins)
    gaps = jnp.abs(binned.confidence - binned.accuracy)
    return jnp.average(gaps, weights=binned.counts.astype(gaps.dtype))
