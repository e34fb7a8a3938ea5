"""The figures of one model on one set, flat, as a row of a comparison holds them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from catto_jax import decisions
from catto_jax.data.readers.storage import Source
from catto_jax.metrics.small_samples import mean_interval
from catto_jax.predictions.arrays import Predictions, match, outcomes_of
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.columns import OTHER_PICKS
from catto_jax.reports.evaluate import evaluate
from catto_jax.reports.summary import Figures, Summary, flat, summarize
from catto_jax.runtime.doubles import in_double_precision

# Without these an option's logit is one token's log-probability, over the whole vocabulary.
_NOT_ONE_TOKEN = {"answer_by", "cape"}

_most_confident_of = jax.jit(decisions.most_confident_of, static_argnums=1)


class Measured(NamedTuple):
    figures: Figures
    even: Mapping[str, float]  # What even guessing would score.
    reliability: Mapping[str, Sequence[float]] | None


def measure(
    predictions: Source,
    baseline: Source = "",
    ks: Sequence[int] = (1, 4, 8),
    *,
    bins: int = 10,
    resamples: int = 0,
    seed: int = 0,
) -> Measured:
    """Each figure of `evaluate`, and Confidence@k for each of the `ks`.

    With a `baseline`, also each NAME_difference, on the `n_paired` questions that both answered.
    """
    how: dict[str, Any] = {"bins": bins, "resamples": resamples, "seed": seed}
    rows, found = read_predictions(predictions, ""), evaluate(predictions, **how)
    figures: Figures = {"skipped": 0, **flat(found), **_other_picks(found, bool(resamples))}
    figures |= flat(_means(confidence_at(rows, ks), 0, bool(resamples)))
    figures |= _over_vocabulary(rows, bins)
    if baseline and set(rows.ids) & set((theirs := read_predictions(baseline, "")).ids):
        paired = evaluate(predictions, compare_to=baseline, **how)
        own, others = (confidence_at(each, ks) for each in match(rows, theirs))
        gains = {key: own[key] - others[key] for key in own if key in others}
        figures |= flat(paired["difference"], "_difference") | {"n_paired": paired["n"]}
        figures |= flat(_means(gains, -1, bool(resamples)), "_difference")
    return Measured(figures, even_guessing(rows, ks), found.reliability)


def even_guessing(predictions: Predictions, ks: Iterable[int]) -> dict[str, float]:
    """The figures of a model that draws an option at random, and says so. None without options."""
    if predictions.form == "confidence":
        return {}
    chance = float(np.mean(1 / predictions.classes))
    figures = {"accuracy": chance, "mean_confidence": chance, "ece": 0.0, "brier": 1 - chance}
    figures["nll"] = float(np.log(predictions.classes).mean())
    return figures | {f"confidence_at_{k}": chance for k in ks}


@in_double_precision()
def confidence_at(
    predictions: Predictions, ks: Iterable[int]
) -> dict[str, Float[np.ndarray, " n"]]:
    """As `confidence_at_K`, each row's chance that the surest of K sampled answers is right.

    With options it is exact. For generated answers it is the mean over every K of the row's
    samples, so it is given only where they are several, at least K, and all graded.
    """
    if predictions.form != "confidence":
        probs, right = np.exp(predictions.log_probs()), predictions.labels
        picks = {k: np.asarray(_most_confident_of(probs, k)) for k in ks}
        return {f"confidence_at_{k}": p[np.arange(len(right)), right] for k, p in picks.items()}
    lines = [row.raw for row in predictions.rows()]
    samples = [lines[number].get("samples", ()) for number in predictions.numbers]
    if any(sample.get("correct") is None for each in samples for sample in each):
        return {}
    return {
        f"confidence_at_{k}": np.array([_chance_of_right_pick(each, k) for each in samples])
        for k in ks
        if k <= min(map(len, samples))
    }


def _chance_of_right_pick(samples: Sequence[Mapping[str, Any]], k: int) -> float:
    """A sample is picked when it is drawn with k - 1 of those that rank below it."""
    ranked = sorted(
        samples, key=lambda s: (s["answer"] is not None, s["confidence"] or 0), reverse=True
    )
    places = enumerate(ranked, 1)
    wins = sum(math.comb(len(ranked) - place, k - 1) for place, each in places if each["correct"])
    return wins / math.comb(len(ranked), k)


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
