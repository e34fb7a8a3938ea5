"""The 95% intervals of `catto evaluate`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from catto_jax import losses, metrics
from catto_jax.metrics import small_samples
from catto_jax.options import EvaluateOptions
from catto_jax.predictions.arrays import NO_LABEL, Outcomes, Predictions
from catto_jax.reports.summary import Summary
from catto_jax.runtime.doubles import in_double_precision

# The most that one row adds to each mean. The least is 0, and NLL has no most.
_MOST = {"accuracy": 1.0, "mean_confidence": 1.0, "brier": 2.0, "top_brier": 1.0}

_ece_interval = jax.jit(
    metrics.calibration_error_interval,
    static_argnames=("bins", "adaptive", "midpoints", "resamples"),
)


@in_double_precision()
def intervals(sets: Sequence[Predictions], options: EvaluateOptions) -> list[Summary]:
    """For each set; and of two sets with the same rows, for first less second.

    A figure gets none where the rows cannot give one, as with the NLL of equal rows.
    """
    labelled = (sets[0].labels != NO_LABEL) & sets[0].has_confidence
    outcomes = [each.outcomes(options.positive_class).take(labelled) for each in sets]
    order = np.lexsort([column for each in outcomes for column in each[:3]])
    rows = tuple(each.take(order) for each in outcomes)  # So that row order cannot matter.
    key = jax.random.key(options.seed)
    resampled = jax.device_get(_bootstrap(key, rows, options.resamples))
    compared: list[Sequence[Outcomes]] = [(each,) for each in rows]
    if len(rows) == 2:
        compared.append(rows)
    found = [
        _of_means(ends, some) | _of_auroc(ends["auroc"], some) | _of_ece(key, some, options)
        for ends, some in zip(resampled, compared, strict=True)
    ]
    return [
        {
            name: (np.round(ends, 12) + 0).tolist()
            for name, ends in each.items()
            if np.isfinite(ends).all() and not small_samples.is_point(ends)
        }
        for each in found
    ]


def _per_row(outcomes: Outcomes) -> dict[str, Array]:
    confidence, correct, logp, squares = map(jnp.asarray, outcomes)
    return {
        "accuracy": correct,
        "mean_confidence": confidence,
        "brier": losses.brier_loss(target_prob=jnp.exp(logp), sum_squared_probs=squares),
        "top_brier": metrics.top_brier_score(confidence=confidence, correct=correct),
        "nll": -logp,
    }


def _auroc(outcomes: Outcomes) -> Array:
    confidence, correct, *_ = map(jnp.asarray, outcomes)
    return metrics.auroc(confidence=confidence, correct=correct)


_row_values, _whole_auroc = jax.jit(_per_row), jax.jit(_auroc)


@functools.partial(jax.jit, static_argnums=2)
def _bootstrap(key: Array, sets: tuple[Outcomes, ...], resamples: int) -> list[Summary]:
    def of_one(outcomes: Outcomes) -> Summary:
        return jax.tree.map(jnp.mean, _per_row(outcomes)) | {"auroc": _auroc(outcomes)}

    def of_all(sets: tuple[Outcomes, ...]) -> list[Summary]:
        each = list(map(of_one, sets))
        return [*each, jax.tree.map(jnp.subtract, *each)] if len(each) == 2 else each

    return metrics.bootstrap_interval(key, of_all, sets, resamples=resamples)


# Each of the next three takes one set, or the two of a difference.


def _of_means(resampled: Summary, sets: Sequence[Outcomes]) -> Summary:
    own, *others = jax.device_get([_row_values(each) for each in sets])
    found = {"nll": resampled["nll"]}
    for name, most in _MOST.items():
        values = own[name] - others[0][name] if others else own[name]
        if np.isfinite(values).all():
            bounds = (-most if others else 0.0, most)
            found[name] = small_samples.mean_interval(resampled[name], values, bounds)
    return found


def _of_auroc(resampled: Sequence[float], sets: Sequence[Outcomes]) -> Summary:
    counts = [(int(each.correct.sum()), int((1 - each.correct).sum())) for each in sets]
    if not (fewest := min(map(min, counts))):
        return {}
    own, *others = (float(_whole_auroc(each)) for each in sets)
    if not others:
        return {"auroc": small_samples.auroc_interval(resampled, own, *counts[0])}
    few = any(small_samples.is_nearly_constant(each.correct) for each in sets)
    if few or small_samples.is_point(resampled):
        share = small_samples.unseen_share(fewest)
        resampled = small_samples.widened(resampled, own - others[0], share, (-1, 1))
    return {"auroc": resampled}


def _of_ece(key: Array, sets: Sequence[Outcomes], options: EvaluateOptions) -> Summary:
    own, *others = sets
    rows = {"confidence": own.confidence, "correct": own.correct}
    rows["baseline"] = others[0][:2] if others else None  # type: ignore[assignment]
    few = any(small_samples.is_nearly_constant(each.correct) for each in sets)
    kinds = {"ece": {"midpoints": options.bin_midpoints}, "adaptive_ece": {"adaptive": True}}
    found = {}
    for name, kind in kinds.items():
        ends = _ece_interval(key, **rows, **kind, bins=options.bins, resamples=options.resamples)
        ends = ends.tolist()
        if few or small_samples.is_point(ends):
            # Another outcome in some share of the rows moves ECE by at most that share.
            share = small_samples.unseen_share(len(own.correct))
            ends = [max(ends[0] - share, -1 if others else 0), min(ends[1] + share, 1)]
        found[name] = ends
    return found
