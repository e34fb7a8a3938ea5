"""How much of a figure is the luck of the sample."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from catto_jax.metrics.binned import (
    adaptive_bin_index,
    bin_centres,
    bin_index,
    bin_sums,
    expected_calibration_error,
)

_MOST_ROWS = 10_000  # In one resample.
_CLEAR = 3  # Standard errors from 0, past which a gap's sign is taken as known.


def bootstrap_interval(
    key: PRNGKeyArray,
    statistic: Callable[[Any], Any],
    rows: Any,
    *,
    resamples: int = 1000,
    level: float = 0.95,
) -> Any:
    """Percentile intervals: for each scalar that `statistic(rows)` returns, its low and high end.

    It suits means and AUROC. ECE is biased upwards, and has `calibration_error_interval`.

    `rows` is a tree of arrays whose first axes are resampled together, so a statistic that
    subtracts one model's figure from another's gives a paired interval. Resamples on which a
    figure is NaN do not count for it.
    """
    shares = jnp.array([1 - level, 1 + level]) / 2
    return jax.tree.map(
        lambda estimate, errors: estimate + jnp.nanquantile(errors, shares),
        *_resample(key, statistic, rows, resamples),
    )


def calibration_error_interval(
    key: PRNGKeyArray,
    *,
    confidence: Float[Array, " n"],
    correct: Shaped[Array, " n"],
    baseline: tuple[Float[Array, " n"], Shaped[Array, " n"]] | None = None,
    bins: int = 10,
    adaptive: bool = False,
    midpoints: bool = False,
    resamples: int = 1000,
    level: float = 0.95,
) -> Float[Array, " 2"]:
    """An interval for the ECE of the whole population; or for that less a baseline's.

    ECE adds up the sizes of the bins' gaps, so noise in a gap near 0 can only raise it, and
    percentiles of resampled ECEs lie too high. Here the signed gaps are resampled. The estimate's
    excess is at least their noise along their signs, and at most that with the noise of each gap
    of unclear sign counted in full.

    `baseline` is another model's confidence and correctness on the same rows.
    """

    def weighted_gaps(rows: tuple[Array, Array]) -> Float[Array, " bins"]:
        return bin_sums(rows[0], rows[1], bins) / len(rows[0])

    def excess(confidence: Array, correct: Array) -> tuple[Array, Array, Array]:
        index = (adaptive_bin_index if adaptive else bin_index)(confidence, bins)
        stated = bin_centres(bins)[index] if midpoints else confidence
        rows = (stated - jnp.asarray(correct, float), index)
        gaps, noise = _resample(key, weighted_gaps, rows, resamples)
        along = noise * jnp.where(gaps < 0, -1, 1)[None]
        clear = jnp.abs(gaps) > _CLEAR * noise.std(axis=0)
        most = jnp.where(clear[None], along, jnp.abs(noise))
        return jnp.abs(gaps).sum(), along.sum(axis=1), most.sum(axis=1)

    estimate, least, most = excess(confidence, correct)
    if baseline is not None:  # One key draws the same rows for both.
        theirs, their_least, their_most = excess(*baseline)
        estimate, least, most = estimate - theirs, least - their_most, most - their_least
    ends = [jnp.quantile(most, (1 + level) / 2), jnp.quantile(least, (1 - level) / 2)]
    return jnp.clip(estimate - jnp.stack(ends), 0 if baseline is None else -1, 1)


def _resample(
    key: PRNGKeyArray, statistic: Callable[[Any], Any], rows: Any, resamples: int
) -> tuple[Any, Any]:
    """The statistic, and each resample's distance from it.

    Of more than 10,000 rows each resample draws m = 10,000, and its distance is scaled by
    sqrt(m / n). So the time does not grow with n.
    """
    count = len(jax.tree.leaves(rows)[0])
    size, estimate = min(count, _MOST_ROWS), statistic(rows)

    def distance(key: PRNGKeyArray) -> Any:
        drawn = jax.random.randint(key, (size,), 0, count, jnp.int32)
        value = statistic(jax.tree.map(lambda column: jnp.asarray(column)[drawn], rows))
        return jax.tree.map(lambda a, b: (a - b) * math.sqrt(size / count), value, estimate)

    return estimate, jax.lax.map(distance, jax.random.split(key, resamples))


def noise_floor(
    key: PRNGKeyArray,
    *,
    confidence: Float[Array, " n"],
    bins: int = 10,
    midpoints: bool = False,
    trials: int = 1000,
    where: Bool[Array, " n"] | None = None,
) -> Float[Array, ""]:
    """The mean ECE of a model that has these confidences and is perfectly calibrated.

    In each trial, every row's outcome is drawn from its confidence.
    """

    def trial(key: PRNGKeyArray) -> Array:
        correct = jax.random.uniform(key, confidence.shape, jnp.float32) < confidence
        return expected_calibration_error(
            confidence=confidence, correct=correct, bins=bins, midpoints=midpoints, where=where
        )

    return jax.lax.map(trial, jax.random.split(key, trials)).mean()
