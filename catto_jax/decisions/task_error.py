"""Task calibration error (TCE): the loss that deciding on uncalibrated beliefs adds."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from catto_jax import calibrators
from catto_jax.calibrators import scaling
from catto_jax.decisions.risk import Beliefs, Costs, expected_costs, mbr

_FOLDS = 5
_MOST_ROWS = 5000  # In one resample.


class TaskError(NamedTuple):
    estimate: Float[Array, ""]
    interval: Float[Array, " 2"]


def excess_cost(*, beliefs: Beliefs, calibrated: Beliefs, costs: Costs) -> Float[Array, "*n"]:
    """The expected loss of deciding on `beliefs` less the least one, both under `calibrated`."""
    risks = expected_costs(beliefs=calibrated, costs=costs)
    chosen = jnp.take_along_axis(risks, mbr(beliefs=beliefs, costs=costs)[..., None], axis=-1)
    return chosen[..., 0] - risks.min(axis=-1)


def task_calibration_error(
    key: PRNGKeyArray,
    *,
    logits: Float[Array, "n classes"],
    labels: Int[Array, " n"],
    costs: Costs,
    groups: Int[Array, " n"] | None = None,
    resamples: int = 200,
    level: float = 0.95,
) -> TaskError:
    """The mean `excess_cost`, with each row calibrated by a Dirichlet map fitted on other folds.

    The interval resamples the rows and fits the map again each time. It does not cover what a
    Dirichlet map cannot express. With no resamples it is NaN.

    Args:
        key: For the folds and the resamples.
        logits: Of the beliefs.
        labels: The true classes.
        costs: The task's.
        groups: Numbers from 0. Rows of one group, such as one question's, stay together.
        resamples: For the interval.
        level: The interval's.
    """
    penalty = calibrators.fit("dirichlet", logits, labels=labels).params["penalty"]
    groups = jnp.arange(len(labels)) if groups is None else jnp.asarray(groups)
    count, (for_folds, for_resamples) = int(groups.max()) + 1, jax.random.split(key)
    places = jax.random.permutation(for_folds, count)[groups]
    rows = (jax.nn.log_softmax(logits), jnp.asarray(labels))
    estimate = _cross_fitted(rows, costs, penalty, places % _FOLDS)
    if not resamples:
        return TaskError(estimate, jnp.full(2, jnp.nan))

    # Of many rows, the spread is measured on some of the groups, and scaled to all.
    drawn = min(count, max(count * _MOST_ROWS // len(labels), _FOLDS))
    kept, keys = places < drawn, jax.random.split(for_resamples, resamples)
    some = (rows[0][kept], rows[1][kept])
    errors = _resampled(keys, some, costs, penalty, places[kept], drawn) * (drawn / count) ** 0.5
    ends = estimate - jnp.quantile(errors, jnp.array([1 + level, 1 - level]) / 2)
    return TaskError(estimate, jnp.maximum(ends, 0))


def _excess(rows: tuple[Array, Array], costs: Costs, penalty: Array, counted: Array) -> Array:
    """Each row's, under the map that fits the rows with these weights."""
    log_beliefs, labels = rows
    target = jnp.log(jax.nn.one_hot(labels, log_beliefs.shape[1]))
    params = scaling.fit_weights(log_beliefs, target, counted, penalty, diagonal=False)
    calibrated = jax.nn.softmax(scaling.with_weights(log_beliefs, params))
    return excess_cost(beliefs=jnp.exp(log_beliefs), calibrated=calibrated, costs=costs)


@jax.jit
def _cross_fitted(rows: tuple[Array, Array], costs: Costs, penalty: Array, folds: Array) -> Array:
    def of_fold(fold: Array) -> Array:
        return _excess(rows, costs, penalty, (folds != fold).astype(float)).sum(where=folds == fold)

    return jax.lax.map(of_fold, jnp.arange(_FOLDS)).sum() / len(folds)


@functools.partial(jax.jit, static_argnums=5)
def _resampled(
    keys: Array, rows: tuple[Array, Array], costs: Costs, penalty: Array, groups: Array, count: int
) -> Float[Array, " resamples"]:
    """How far each resample's TCE lies from that of the rows themselves."""

    def of_weights(of_group: Array) -> Array:
        weights = of_group[groups].astype(float)
        return jnp.average(_excess(rows, costs, penalty, weights), weights=weights)

    draws = jax.vmap(lambda key: jax.random.randint(key, (count,), 0, count))(keys)
    weights = jax.vmap(functools.partial(jnp.bincount, length=count))(draws)
    values = jax.lax.map(of_weights, jnp.concatenate([jnp.ones_like(weights[:1]), weights]))
    return values[1:] - values[0]
