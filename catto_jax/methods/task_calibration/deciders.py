"""The loss of each way to decide, on given beliefs."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import calibrators, decisions
from catto_jax.methods.task_calibration.beliefs import Beliefs, with_task_error
from catto_jax.metrics.small_samples import TAIL, Bounds, mean_interval
from catto_jax.predictions.arrays import outcomes_of
from catto_jax.reports.summary import Summary, summarize
from catto_jax.runtime.doubles import in_double_precision

_FOLDS = 5


@in_double_precision()
def compare_deciders(given: Beliefs, costs: np.ndarray, *, with_bas: bool) -> Summary:
    """Each of the "methods" with its mean loss of a question, TCE, and the "beliefs" summarised.

    A calibrator is never fitted on the question that it decides.
    """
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
    found = {"methods": _with_intervals(losses, costs, np.bincount(owners).max())}
    return with_task_error(found, jnp.log(raw), labels, matrix, True, owners) | {
        "beliefs": summaries
    }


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


def _with_intervals(
    losses: dict[str, Float[np.ndarray, " questions"]],
    costs: Float[np.ndarray, "classes actions"],
    decisions_each: int,
) -> dict[str, Summary]:
    """`decisions_each` is the most that one question takes."""
    step = float(np.ptp(costs))
    possible = np.concatenate([np.outer([1, decisions_each], costs).ravel(), *losses.values()])
    least, most = float(possible.min()), float(possible.max())

    def interval(values: np.ndarray, bounds: Bounds, constant: int) -> list[float]:
        """`constant` is the best constant's sign in the values, or 0."""
        # An unseen question is taken to lie at most one decision beyond those that were seen.
        bounds = max(bounds[0], values.min() - step), min(bounds[1], values.max() + step)
        ends = mean_interval(values, bounds)
        if constant:  # Picked in hindsight, it looks too good: the actions share that end's tail.
            ends[constant > 0] = mean_interval(values, bounds, TAIL / costs.shape[1])[constant > 0]
        return ends

    found = {}
    for name, own in losses.items():
        values, is_constant = {"loss": own}, int(name == "constant")
        ends = {"loss": interval(own, (least, most), is_constant)}
        for other in filter(losses.__contains__, ("constant", "greedy", "mbr")):
            key, span = f"against_{other}", 0 if other == name else most - least
            values[key] = own - losses[other]
            ends[key] = interval(values[key], (-span, span), is_constant - (other == "constant"))
        means = {key: round(float(each.mean()), 12) + 0 for key, each in values.items()}
        found[name] = means | {"intervals": ends}
    return found
