"""All that `evaluate` says of a set of predictions."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array

from catto_jax import metrics
from catto_jax.metrics.small_samples import wilson_interval
from catto_jax.predictions import abstention, samples
from catto_jax.predictions.arrays import NO_LABEL, Predictions, Seen
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.reports.summary import (
    NO_LABELS,
    ONE_OUTCOME,
    Summary,
    figures,
    summarize,
    with_undefined,
)
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError

MAX_GROUPS = 1000

_CURVE_POINTS = 400
_HISTOGRAM_BINS = 20
_GROUP_DRAWS = 200_000
_ALL_SEEN = (
    "the calibrator was fitted on these rows, so no guarantee would hold. Choose the threshold on "
    "other rows"
)
_MAY_BE_SEEN = (
    "the calibrator may have been fitted on some of these rows: it does not record its rows, or "
    "they have no ids and their confidences repeat. Fit and apply it again, on rows with ids"
)

_classwise = jax.jit(metrics.classwise_calibration_error, static_argnames="bins")


@in_double_precision()
def assess(predictions: Predictions, settings: EvaluateSettings) -> Summary:
    """Every metric, without intervals."""
    summary = _with_abstention(_metrics(predictions, settings), predictions, settings)
    if ungraded := int(predictions.ungraded.sum()):
        unlabelled = summary.pop("unlabelled", ungraded) - ungraded
        summary |= {"ungraded": ungraded} | ({"unlabelled": unlabelled} if unlabelled else {})
    return summary


def _metrics(predictions: Predictions, settings: EvaluateSettings) -> Summary:
    outcomes = predictions.outcomes(settings.positive_class)
    summary = summarize(outcomes, settings.bins, settings.bin_midpoints, settings.seed)
    counts = {"skipped": len(predictions.skipped), "missing_options": predictions.bounded.sum()}
    summary |= {name: int(count) for name, count in counts.items() if count}
    summary |= _of_replies(predictions)
    coverages = {f"acc@{q:g}": q / 100 for q in settings.percentages("acc_at")}
    accuracies = {f"cov@{p:g}": p / 100 for p in settings.percentages("cov_at")}
    labelled = (predictions.labels != NO_LABEL) & predictions.has_confidence
    if not labelled.any():
        names = ["rms_ce", "mce", "adaptive_ece", "smooth_ece", "classwise_ece", "auroc", "aurc"]
        names += ["prr", *coverages, *accuracies]
        if summary["mean_confidence"] is not None:
            stated = outcomes.confidence[predictions.has_confidence]
            summary["histogram"] = {"no label": _histogram(stated)}
        return with_undefined(summary, dict.fromkeys(names, summary["undefined"]["ece"]))

    confidence, correct, *_ = outcomes.take(labelled)
    values, risk = jax.device_get(_ranked_and_binned(confidence, correct, settings.bins))
    values |= {name: metrics.accuracy_at_coverage(risk, q) for name, q in coverages.items()}
    values |= {name: metrics.coverage_at_accuracy(risk, p) for name, p in accuracies.items()}
    reasons = dict.fromkeys(coverages, "that share of the rows is less than one")
    reasons["auroc"] = ONE_OUTCOME
    reasons["prr"] = f"{ONE_OUTCOME}, and four rows"
    reasons["classwise_ece"] = "it needs the probability of every class"
    values["classwise_ece"] = np.nan
    if predictions.form != "confidence":
        known = predictions.take(labelled)
        values["classwise_ece"] = _classwise(
            probs=np.exp(known.log_probs()),
            labels=known.labels,
            bins=settings.bins,
            where=known.present(),
        )
    summary |= {name: float(value) for name, value in values.items()}
    summary = with_undefined(summary, {k: why for k, why in reasons.items() if np.isnan(values[k])})

    shown = np.unique(np.linspace(0, len(risk) - 1, _CURVE_POINTS).astype(int))
    summary["risk_coverage"] = {"coverage": (shown + 1) / len(risk), "risk": risk[shown]}
    summary["histogram"] = {
        name: _histogram(confidence[correct == outcome])
        for name, outcome in (("right", 1), ("wrong", 0))
    }
    return summary


def breakdown(predictions: Predictions, settings: EvaluateSettings) -> dict[str, Summary]:
    """The main figures for each value of the `by` field."""
    members: dict[str, list[int]] = {}
    for row, name in enumerate(predictions.groups):
        members.setdefault(name, []).append(row)
    if len(members) > MAX_GROUPS:
        raise UserError(
            f"`by={settings.by!r}` has {len(members):,} values, over the limit of {MAX_GROUPS:,}. "
            "Name a field with fewer."
        )
    outcomes = predictions.outcomes(settings.positive_class)
    arguments = (settings.bins, settings.bin_midpoints, settings.seed, _GROUP_DRAWS)
    return {
        name: figures(summarize(outcomes.take(np.array(members[name])), *arguments))
        for name in sorted(members, key=lambda name: (name.isdigit() and len(name), name))
    }


def _with_abstention(
    summary: Summary, predictions: Predictions, settings: EvaluateSettings
) -> Summary:
    """A row with no confidence is never answered, so it lowers the coverage."""
    if not (target := settings.target_accuracy):
        return summary
    if not len(rows := predictions.take(predictions.labels != NO_LABEL)):
        return with_undefined(summary, {"abstention": NO_LABELS})
    labelled = len(rows)
    if not len(rows := rows.take(rows.seen != Seen.YES)):
        return with_undefined(summary, {"abstention": _ALL_SEEN})
    if not (rule := abstention.rule_for(rows, settings, settings.positive_class)):
        which = "these rows"
        if len(rows) < labelled:
            which = f"the {len(rows):,} row(s) that the calibrator was not fitted on"
        reason = f"{which} cannot show an accuracy of {target:g} above any threshold"
        return with_undefined(summary, {"abstention": reason})
    if len(rows) < labelled:
        rule["fitted_rows_left_out"] = labelled - len(rows)
    if (rows.seen == Seen.UNKNOWN).any():
        return summary | {"abstention": rule | {"no_guarantee": _MAY_BE_SEEN}}
    return summary | {"abstention": rule | {"failure_rate": settings.failure_rate}}


def of_decisions(rows: Predictions, decided: Mapping[str, np.ndarray]) -> Summary:
    """What a calibrator's sets and its threshold do on these rows."""
    labelled, found = rows.labels != NO_LABEL, {}
    if "set" in decided:
        found["mean_set_size"] = decided["set"].sum(axis=1)
        found["set_coverage"] = decided["set"][labelled, rows.labels[labelled]]
    if "abstain" in decided:
        found["answered"] = answered = ~decided["abstain"]
        found["answered_accuracy"] = rows.outcomes().correct[answered & labelled]
    return {name: float(values.mean()) for name, values in found.items() if len(values)}


def _of_replies(predictions: Predictions) -> Summary:
    """Of generated answers: the faulty replies, and the accuracy of each way to pick a sample."""
    if not (lines := samples.generated_lines(predictions)):
        return {}
    summary: Summary = dict(samples.count_replies(lines))
    is_ours = "grade" in predictions.origins.get("asked", {})
    if not (is_ours or summary["unread"] or summary["cut"] or "samples" in lines[0]):
        return {}  # Another tool's replies may well be cut, and not say so.
    graded = [line for line in lines if line["correct"] is not None]
    if not graded or not all("greedy" in line for line in graded):
        return summary
    accuracy = samples.accuracy_of_picks(graded)
    # Wilson's interval is for a share of questions, and a question has several samples.
    ends = {
        name: [float(end) for end in wilson_interval(np.array(share), np.array(len(graded)))]
        for name, share in accuracy.items()
        if name != "one_sample"
    }
    summary["num_samples"] = max(len(line["samples"]) for line in graded)
    return summary | {"accuracy_of": accuracy, "accuracy_of_intervals": ends}


@functools.partial(jax.jit, static_argnums=2)
def _ranked_and_binned(confidence: Array, correct: Array, bins: int) -> tuple[Summary, Array]:
    rows = {"confidence": confidence, "correct": correct}
    risk = metrics.risk_coverage(**rows)
    values = {
        "rms_ce": metrics.rms_calibration_error(**rows, bins=bins),
        "mce": metrics.maximum_calibration_error(**rows, bins=bins),
        "adaptive_ece": metrics.adaptive_calibration_error(**rows, bins=bins),
        "smooth_ece": metrics.smooth_calibration_error(**rows),
        "auroc": metrics.auroc(**rows),
        "aurc": risk.mean(),
        "prr": metrics.prediction_rejection_ratio(confidence=confidence, correct=correct),
    }
    return values, risk


def _histogram(confidence: np.ndarray) -> np.ndarray:
    """Closed on the right, like the bins of the metrics."""
    edges = np.arange(1, _HISTOGRAM_BINS) / _HISTOGRAM_BINS
    return np.bincount(np.searchsorted(edges, confidence), minlength=_HISTOGRAM_BINS)
