"""The loss of each way to decide, on given beliefs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import calibrators, decisions, metrics
from catto_jax.methods.task_calibration.beliefs import Beliefs
from catto_jax.methods.task_calibration.task_error import with_task_error
from catto_jax.metrics.small_samples import Bounds, mean_interval
from catto_jax.predictions.arrays import outcomes_of
from catto_jax.reports.summary import Summary, figures, summarize
from catto_jax.runtime.doubles import in_double_precision

_FOLDS, _RESAMPLES = 5, 1000


class Comparison(NamedTuple):
    losses: dict[str, Summary]  # By way to decide: the mean loss of a question.
    task_error: Summary
    summaries: dict[str, Summary]  # Of the beliefs, raw and calibrated.

    def result(self) -> Summary:
        beliefs = {name: figures(summary) for name, summary in self.summaries.items()}
        return {"methods": self.losses, **self.task_error, "beliefs": beliefs}


@in_double_precision()
def compare_deciders(given: Beliefs, costs: np.ndarray, *, with_bas: bool) -> Comparison:
    """A calibrator is never fitted on the question that it decides."""
    count, labels, owners = len(given.ids), given.labels, given.owners
    raw, matrix = jnp.asarray(given.probs), jnp.asarray(costs)
    folds = np.random.RandomState(0).permutation(count)[owners] % _FOLDS
    fitted = {m: _held_out(m, raw, labels, folds) for m in ("temperature", "decision", "dirichlet")}
    actions = {
        "mbr": decisions.mbr(beliefs=raw, costs=matrix),
        "most_probable": fitted["dirichlet"].argmax(axis=1),
        "temperature": decisions.mbr(beliefs=fitted["temperature"], costs=matrix),
        "decision": decisions.mbr(beliefs=fitted["decision"], costs=matrix),
        "task_calibrated": decisions.mbr(beliefs=fitted["dirichlet"], costs=matrix),
    }

    def of_questions(chosen: Array | np.integer) -> np.ndarray:
        return np.bincount(owners, costs[labels, np.asarray(chosen)], count)

    losses = {"constant": of_questions(costs[labels].mean(axis=0).argmin())} | given.single
    losses |= {name: of_questions(chosen) for name, chosen in actions.items()}

    summaries = {}
    for name, beliefs in (("raw", raw), ("task-calibrated", fitted["dirichlet"])):
        summaries[name] = summarize(
            outcomes_of(np.asarray(jnp.log(beliefs)), labels, 1 if with_bas else -1)
        )
        if with_bas:
            score = decisions.behavioural_alignment_score(
                confidence=beliefs[:, 1], correct=jnp.asarray(labels)
            )
            summaries[name]["bas"] = float(score.mean())
    task_error = with_task_error({}, jnp.log(raw), labels, matrix, _RESAMPLES // 5, owners)
    extremes = np.outer(np.bincount(owners, minlength=count), [costs.min(), costs.max()])
    possible = np.concatenate([extremes.ravel(), *losses.values()])
    bounds = float(possible.min()), float(possible.max())
    return Comparison(_with_intervals(losses, bounds), task_error, summaries)


def _held_out(
    method: str,
    beliefs: Float[Array, "n classes"],
    labels: Int[np.ndarray, " n"],
    folds: Int[np.ndarray, " n"],
) -> Float[Array, "n classes"]:
    logits, calibrated = jnp.log(beliefs), beliefs
    for fold in range(_FOLDS):
        fitting = folds != fold
        calibrator = calibrators.fit(method, logits[fitting], labels=jnp.asarray(labels[fitting]))
        own = jnp.exp(calibrators.apply(calibrator, logits))
        calibrated = jnp.where(fitting[:, None], calibrated, own)
    return calibrated


def _with_intervals(losses: dict[str, np.ndarray], bounds: Bounds) -> dict[str, Summary]:
    """`bounds` are those of one question's loss."""
    others = [name for name in ("constant", "greedy", "mbr") if name in losses]

    def means(rows: dict[str, Array]) -> dict[str, Summary]:
        mean = {name: values.mean() for name, values in rows.items()}
        return {
            name: {"loss": value} | {f"against_{other}": value - mean[other] for other in others}
            for name, value in mean.items()
        }

    rows = {name: jnp.asarray(values) for name, values in losses.items()}
    ends = metrics.bootstrap_interval(jax.random.key(0), means, rows, resamples=_RESAMPLES)
    span = bounds[1] - bounds[0]
    for name, own in ends.items():
        own["loss"] = np.array(mean_interval(own["loss"].tolist(), losses[name], bounds))
        for other in set(others) - {name}:
            key, excess = f"against_{other}", losses[name] - losses[other]
            own[key] = np.array(mean_interval(own[key].tolist(), excess, (-span, span)))
    found = {name: each | {"intervals": ends[name]} for name, each in means(rows).items()}
    return {name: _plain(found[name]) for name in losses}


def _plain(summary: Summary) -> Summary:
    return {
        name: _plain(value) if isinstance(value, dict) else (value.round(12) + 0).tolist()
        for name, value in summary.items()
    }
