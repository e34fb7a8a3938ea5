"""The figures of one model on one set, flat, as a row of a comparison holds them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from catto_jax.data.readers.storage import Source
from catto_jax.metrics.small_samples import mean_interval
from catto_jax.predictions.arrays import Predictions, match, outcomes_of
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports import expected
from catto_jax.reports.evaluate import evaluate
from catto_jax.reports.summary import Summary, summarize

Figures = dict[str, float | None]  # An interval's ends are NAME_low and NAME_high.

OTHER_PICKS = {
    "accuracy_of_greedy": "Accuracy of the greedy answer",
    "accuracy_of_majority_vote": "Accuracy of the samples' majority vote",
}
USUAL_KS = (1, 4, 8)  # Of Confidence@k.

# Without these an option's logit is one token's log-probability, over the whole vocabulary.
_NOT_ONE_TOKEN = {"answer_by", "cape"}


class Measured(NamedTuple):
    figures: Figures
    even: Mapping[str, float]  # What even guessing would score.
    reliability: Mapping[str, Sequence[float]] | None


def measure(
    predictions: Source,
    baseline: Source = "",
    ks: Sequence[int] = USUAL_KS,
    *,
    bins: int = 10,
    resamples: int = 0,
    seed: int = 0,
) -> Measured:
    """Each figure of `evaluate`, and Confidence@k.

    With a `baseline`, also each NAME_difference, on the `n_paired` questions that both answered.
    """
    how: dict[str, Any] = {"bins": bins, "resamples": resamples, "seed": seed}
    rows, found = read_predictions(predictions, ""), evaluate(predictions, **how)
    figures: Figures = {"skipped": 0, **flat(found), **_other_picks(found, bool(resamples))}
    figures |= flat(_means(expected.confidence_at(rows, ks), 0, bool(resamples)))
    figures |= _over_vocabulary(rows, bins)
    if baseline and set(rows.ids) & set((theirs := read_predictions(baseline, "")).ids):
        paired = evaluate(predictions, compare_to=baseline, **how)
        own, others = (expected.confidence_at(each, ks) for each in match(rows, theirs))
        gains = {key: own[key] - others[key] for key in own if key in others}
        figures |= flat(paired["difference"], "_difference") | {"n_paired": paired["n"]}
        figures |= flat(_means(gains, -1, bool(resamples)), "_difference")
    return Measured(figures, expected.even_guessing(rows, ks), found.reliability)


def flat(summary: Summary, suffix: str = "") -> Figures:
    """Each number, followed by its interval if it has one. An undefined one is None."""
    figures: Figures = {}
    for key, value in summary.items():
        if value is None or isinstance(value, int | float):
            figures[key + suffix] = value
            ends = summary.get("intervals", {}).get(key, ())
            figures |= zip((f"{key}{suffix}_low", f"{key}{suffix}_high"), ends, strict=False)
    return figures


def _means(by_row: Mapping[str, np.ndarray], least: float, with_intervals: bool) -> Summary:
    """Of values that lie from `least` to 1."""
    summary: Summary = {key: float(values.mean()) for key, values in by_row.items()}
    if with_intervals:
        summary["intervals"] = {k: mean_interval(v, (least, 1)) for k, v in by_row.items()}
    return summary


def _other_picks(summary: Summary, with_intervals: bool) -> Figures:
    """Where answers were sampled, `evaluate` nests the accuracy of other ways to pick one."""

    def renamed(nested: str) -> Summary:
        found = {f"accuracy_of_{way}": value for way, value in summary.get(nested, {}).items()}
        return {key: value for key, value in found.items() if key in OTHER_PICKS}

    ends = renamed("accuracy_of_intervals") if with_intervals else {}
    return flat(renamed("accuracy_of") | {"intervals": ends})


def _over_vocabulary(rows: Predictions, bins: int) -> Figures:
    """With a letter's own probability as the confidence, not its share among the letters."""
    if rows.form != "logits" or rows.origins.get("asked", {}).keys() & _NOT_ONE_TOKEN:
        return {}
    whole = summarize(outcomes_of(rows.values, rows.labels), bins)
    return {f"vocabulary_{key}": whole[key] for key in ("mean_confidence", "ece")}
