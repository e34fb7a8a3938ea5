"""Estimators side by side: how well each one's score ranks right answers above wrong ones."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from catto_jax import metrics
from catto_jax.metrics.small_samples import auroc_interval, rounded
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.reports.summary import Summary
from catto_jax.runtime.doubles import in_double_precision

CALIBRATED = "calibrated"
_FEWEST = 4  # Rows, for a prediction-rejection ratio.
_USUAL = "mean_token"  # What the others are compared with, if it is there. If not, the first.


@in_double_precision()
def compare_estimators(
    rows: Predictions, settings: EvaluateSettings, with_confidence: bool
) -> dict[str, Summary]:
    """Empty unless there are several, and both outcomes. The confidence may count as one more."""
    rows = rows.take(rows.has_confidence & (rows.labels != NO_LABEL))
    named = zip(rows.score_names, rows.scores.T, strict=True)
    columns = {name: scores for name, scores in named if np.isfinite(scores).all()}
    if columns and with_confidence:
        columns[CALIBRATED] = rows.outcomes().confidence
    if len(columns) < 2 or len(rows) < _FEWEST or len(np.unique(rows.labels)) < 2:
        return {}
    order = np.lexsort([rows.labels, *columns.values()])  # So that row order cannot matter.
    columns, correct = {name: x[order] for name, x in columns.items()}, 1.0 * rows.labels[order]
    baseline = _USUAL if _USUAL in columns else next(iter(columns))
    costs = rows.origins.get("asked", {}).get("costs")
    found = {}
    for name, scores in columns.items():
        found[name] = _summary((scores, columns[baseline], correct), name == baseline, settings)
        if isinstance(costs, dict) and name in costs:
            found[name]["cost"] = str(costs[name])
    return found


def _summary(rows: tuple[Any, Any, Any], is_baseline: bool, settings: EvaluateSettings) -> Summary:
    shown = {k: float(x) for k, x in _figures(rows).items() if not (is_baseline and "gain" in k)}
    if not settings.resamples:
        return shown
    drawn = _drawn(jax.random.key(settings.seed), rows, settings.resamples)
    models = [(scores, rows[2]) for scores in rows[:2]]
    ends = {
        "auroc": auroc_interval(models[:1]),
        "auroc_gain": auroc_interval(models),
        "prr": rounded(np.minimum(drawn["prr"], 1)),
        "prr_gain": rounded(np.asarray(drawn["prr_gain"])),
    }
    return shown | {"intervals": {name: ends[name] for name in shown}}


@jax.jit
def _figures(rows: tuple[Array, Array, Array]) -> dict[str, Array]:
    """`rows` are the scores, the baseline's, and the outcomes."""
    found: dict[str, Array] = {}
    for name, metric in (("auroc", metrics.auroc), ("prr", metrics.prediction_rejection_ratio)):
        own, other = (metric(confidence=each, correct=rows[2]) for each in rows[:2])
        found |= {name: own, f"{name}_gain": own - other}
    return found


@functools.partial(jax.jit, static_argnums=2)
def _drawn(key: PRNGKeyArray, rows: tuple[Array, Array, Array], resamples: int) -> dict[str, Array]:
    def of_rejection(rows: tuple[Array, Array, Array]) -> dict[str, Array]:
        return {k: x for k, x in _figures(rows).items() if k.startswith("prr")}

    return metrics.bootstrap_interval(key, of_rejection, rows, resamples=resamples)
