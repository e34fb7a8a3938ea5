"""How much of a figure is the luck of the sample."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from catto_jax.metrics.binned import expected_calibration_error

_MOST_ROWS = 10_000  # In one resample.


def bootstrap_interval(
    key: PRNGKeyArray,
    statistic: Callable[[Any], Any],
    rows: Any,
    *,
    resamples: int = 1000,
    level: float = 0.95,
) -> Any:
    """Percentile intervals: for each scalar that `statistic(rows)` returns, its low and high end.

    It suits a smooth statistic of many rows. It is too short for a skewed mean of few rows, and
    too high for ECE, which has `calibration_error_interval`.

    `rows` is a tree of arrays whose first axes are resampled together, so a statistic that
    subtracts one model's figure from another's gives a paired interval. Resamples on which a
    figure is NaN do not count for it.
    """
    shares = jnp.array([1 - level, 1 + level]) / 2
    return jax.tree.map(
        lambda estimate, errors: estimate + jnp.nanquantile(errors, shares),
        *_resample(key, statistic, rows, resamples),
    )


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
