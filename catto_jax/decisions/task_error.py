"""Task calibration error (TCE): the loss that deciding on uncalibrated beliefs adds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from catto_jax import calibrators
from catto_jax.calibrators import scaling
from catto_jax.decisions.risk import Beliefs, Costs, expected_costs, mbr
from catto_jax.metrics.small_samples import mean_interval

_FOLDS = 5
_LIGHT_PENALTY = 1e-4  # Just enough to keep a fit finite.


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

    TCE is what the best map would gain over deciding on the beliefs as they are. No map gains more
    on rows that it was not fitted to, which gives the interval's low end. A map that is fitted
    freely to all the rows gains too much on them, which gives the high end. That end does not cover
    what a Dirichlet map cannot express.

    Args:
        key: For the folds.
        logits: Of the beliefs.
        labels: The true classes.
        costs: The task's.
        groups: Numbers from 0. Rows of one group, such as one question's, stay together.
        resamples: With 0 the interval is NaN. It draws nothing, so any other number gives the same.
        level: The interval's.
    """
    penalty = calibrators.fit("dirichlet", logits, labels=labels).params["penalty"]
    groups = jnp.arange(len(labels)) if groups is None else jnp.asarray(groups)
    count = int(groups.max()) + 1
    folds = jax.random.permutation(jax.random.split(key)[0], count)[groups] % _FOLDS
    rows = (jax.nn.log_softmax(logits), jnp.asarray(labels))
    held_out = [_judged(rows, costs, penalty, folds != fold) for fold in range(_FOLDS)]
    excess, gains = jnp.asarray(held_out)[folds, :, jnp.arange(len(folds))].T
    estimate = excess.mean()
    if not resamples:
        return TaskError(estimate, jnp.full(2, jnp.nan))

    def interval(gains: Array) -> list[float]:
        of_groups, span = np.bincount(groups, gains), float(np.ptp(costs))
        most = min(np.abs(of_groups).max() + span, np.bincount(groups).max() * span)
        ends = mean_interval(of_groups, (-most, most), (1 - level) / 2)
        return [end * count / len(groups) for end in ends]

    light = jnp.full_like(penalty, _LIGHT_PENALTY)
    low, high = interval(gains)[0], interval(_judged(rows, costs, light, folds >= 0)[1])[1]
    return TaskError(estimate, jnp.stack([jnp.clip(low, 0, estimate), jnp.maximum(high, estimate)]))


@jax.jit
def _judged(
    rows: tuple[Array, Array], costs: Costs, penalty: Array, fitted_to: Bool[Array, " n"]
) -> Float[Array, "2 n"]:
    """Each row's `excess_cost` under the fitted map, and the loss that the map saves on it."""
    log_beliefs, labels = rows
    target = jnp.log(jax.nn.one_hot(labels, log_beliefs.shape[1]))
    weights = fitted_to.astype(float)
    params = scaling.fit_weights(log_beliefs, target, weights, penalty, diagonal=False)
    raw, calibrated = (
        jnp.exp(log_beliefs),
        jax.nn.softmax(scaling.with_weights(log_beliefs, params)),
    )
    before, after = (costs[labels, mbr(beliefs=each, costs=costs)] for each in (raw, calibrated))
    return jnp.stack([excess_cost(beliefs=raw, calibrated=calibrated, costs=costs), before - after])
