"""How far confidence lies from accuracy, bin by bin."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped


class Reliability(NamedTuple):
    """The bins of a reliability diagram. An empty bin has zeros."""

    counts: Int[Array, " bins"]
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]


def reliability(
    *,
    confidence: Float[Array, " n"],
    correct: Shaped[Array, " n"],
    bins: int = 10,
    where: Bool[Array, " n"] | None = None,
) -> Reliability:
    """Count, mean confidence and accuracy in equal-width bins, of the rows that `where` marks.

    Bins are closed on the right, and the first also holds 0.
    """
    return _table(bin_index(confidence, bins), confidence, correct, bins, where)


def expected_calibration_error(
    *,
    confidence: Float[Array, " n"],
    correct: Shaped[Array, " n"],
    bins: int = 10,
    midpoints: bool = False,
    where: Bool[Array, " n"] | None = None,
) -> Float[Array, ""]:
    """ECE: the gap between mean confidence and accuracy in each bin, weighted by its count.

    With `midpoints` a bin's confidence is its middle, as in LitCab's published figures.
    """
    table = reliability(confidence=confidence, correct=correct, bins=bins, where=where)
    if midpoints:
        table = table._replace(confidence=bin_centres(bins))
    return _mean_gap(table)


def maximum_calibration_error(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], bins: int = 10
) -> Float[Array, ""]:
    """MCE: the largest gap of any bin, however few rows it holds."""
    table = reliability(confidence=confidence, correct=correct, bins=bins)
    return jnp.abs(table.confidence - table.accuracy).max()


def rms_calibration_error(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], bins: int = 10
) -> Float[Array, ""]:
    """The root of the bins' squared gaps, weighted by their counts. It is never below ECE."""
    table = reliability(confidence=confidence, correct=correct, bins=bins)
    squares = jnp.square(table.confidence - table.accuracy)
    return jnp.sqrt(jnp.average(squares, weights=table.counts))


def adaptive_calibration_error(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], bins: int = 10
) -> Float[Array, ""]:
    """ECE in bins of equal mass. Equal confidences share a bin, so row order cannot matter."""
    index = adaptive_bin_index(confidence, bins)
    return _mean_gap(_table(index, confidence, correct, bins, None))


def classwise_calibration_error(
    *,
    probs: Float[Array, "n classes"],
    labels: Int[Array, " n"],
    bins: int = 10,
    where: Bool[Array, "n classes"] | None = None,
) -> Float[Array, ""]:
    """The ECE of each class's probability, averaged over classes (Kull et al., 2019).

    `where` marks the classes that a row has; a class then weighs as much as the rows that have it.
    """
    one_hot = jax.nn.one_hot(labels, probs.shape[1])

    def of_class(probs: Array, hits: Array, has: Array | None) -> Reliability:
        return reliability(confidence=probs, correct=hits, bins=bins, where=has)

    return _mean_gap(jax.vmap(of_class, in_axes=1)(probs, one_hot, where))


def bin_centres(bins: int) -> Float[Array, " bins"]:
    return (jnp.arange(bins) + 0.5) / bins


def bin_index(confidence: Float[Array, " n"], bins: int) -> Int[Array, " n"]:
    """Compares in float32, so that 3/10 falls in (0.2, 0.3] however it was computed."""
    lower = jnp.asarray(np.append(-np.inf, np.arange(1, bins) / bins), jnp.float32)
    rounded = jnp.asarray(confidence, jnp.float32)
    nearest = jnp.clip(jnp.round(rounded * bins), 0, bins - 1).astype(jnp.int32)  # Of the edges.
    return nearest - (rounded <= lower[nearest])


def adaptive_bin_index(confidence: Float[Array, " n"], bins: int) -> Int[Array, " n"]:
    edges = jnp.sort(confidence)[np.arange(1, bins) * (len(confidence) - 1) // bins]
    return jnp.searchsorted(edges, confidence, method="scan_unrolled")


def bin_sums(values: Shaped[Array, " n"], index: Int[Array, " n"], bins: int) -> Array:
    """Adds in blocks: one running float32 sum of a million rows would be off in its third digit."""
    size = max(256, bins)
    sums = jnp.zeros((-(-len(values) // size), bins), values.dtype)
    return sums.at[jnp.arange(len(values)) // size, index].add(values).sum(axis=0)


def _table(
    index: Array, confidence: Array, correct: Array, bins: int, where: Array | None
) -> Reliability:
    counted = jnp.ones(len(index), bool) if where is None else jnp.asarray(where)
    counts = bin_sums(counted.astype(int), index, bins)

    def mean(values: Array) -> Array:
        total = bin_sums(jnp.where(counted, jnp.asarray(values, float), 0), index, bins)
        return total / jnp.maximum(counts, 1)

    return Reliability(counts, mean(confidence), mean(correct))


def _mean_gap(table: Reliability) -> Float[Array, ""]:
    return jnp.average(jnp.abs(table.confidence - table.accuracy), weights=table.counts)
