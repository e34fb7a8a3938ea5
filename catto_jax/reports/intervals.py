"""The 95% intervals of `evaluate`."""

from collections.abc import Sequence

import jax
import numpy as np

from catto_jax import losses, metrics
from catto_jax.metrics.small_samples import Column, auroc_interval, mean_interval, rounded
from catto_jax.predictions.arrays import NO_LABEL, Outcomes, Predictions
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.reports.summary import Summary
from catto_jax.runtime.doubles import in_double_precision

# The most that one row adds to each mean. The least is 0, and NLL has no most.
_MOST = {"accuracy": 1.0, "mean_confidence": 1.0, "brier": 2.0, "top_brier": 1.0}

_brier = jax.jit(losses.brier_loss)


@in_double_precision()
def intervals(sets: Sequence[Predictions], settings: EvaluateSettings) -> list[Summary]:
    """For each set; and of two sets with the same rows, for first less second.

    A figure that the rows do not define gets none.
    """
    labelled = sets[0].labels != NO_LABEL
    outcomes = [each.outcomes(settings.positive_class).take(labelled) for each in sets]
    order = np.lexsort([column for each in outcomes for column in each[:3]])
    rows = [each.take(order) for each in outcomes]  # So that row order cannot matter.
    surprises = [_loss_when_surprised(each) for each in sets]
    compared = [([each], most) for each, most in zip(rows, surprises, strict=True)]
    if len(rows) == 2:
        compared.append((rows, sum(surprises)))
    return [_of_sets(*each, settings) for each in compared]


def _of_sets(sets: Sequence[Outcomes], surprise: float, settings: EvaluateSettings) -> Summary:
    """Of one set, or of the difference of two."""
    own, *others = map(_per_row, sets)
    found: Summary = {}
    for name, values in own.items():
        if len(values) and all(np.isfinite(each[name]).all() for each in (own, *others)):
            values = values - others[0][name] if others else values
            if most := _MOST.get(name) or np.abs(values).max() + surprise:
                found[name] = mean_interval(values, (-most if others else 0.0, most))
    if not (stated := ~np.isnan(sets[0].confidence)).any():
        return found
    models = [(each.confidence[stated], each.correct[stated]) for each in sets]
    if ends := auroc_interval(models):
        found["auroc"] = ends
    kinds = {"ece": {"midpoints": settings.bin_midpoints}, "adaptive_ece": {"adaptive": True}}
    for name, kind in kinds.items():
        drawn = metrics.calibration_error_interval(
            jax.random.key(settings.seed),
            confidence=models[0][0],
            correct=models[0][1],
            baseline=models[1] if others else None,
            bins=settings.bins,
            resamples=settings.resamples,
            **kind,
        )
        found[name] = rounded(np.asarray(drawn))
    return found


def _per_row(outcomes: Outcomes) -> dict[str, Column]:
    confidence, correct, logp, squares = outcomes.take(~np.isnan(outcomes.confidence))
    return {
        "accuracy": outcomes.correct,
        "mean_confidence": confidence,
        "brier": np.asarray(_brier(target_prob=np.exp(logp), sum_squared_probs=squares)),
        "top_brier": np.square(confidence - correct),
        "nll": -logp,
    }


def _loss_when_surprised(predictions: Predictions) -> float:
    """The mean NLL, were each label the second likeliest class: the size of a rare large loss."""
    if predictions.form == "confidence":
        return 0.0
    second = np.partition(predictions.log_probs(), -2, axis=1)[:, -2]
    finite = second[np.isfinite(second)]
    return float(-finite.mean()) if len(finite) else 0.0
