"""The few figures that every table shows: of a training run's held-out set, or of one group."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from catto_jax import losses, metrics
from catto_jax.predictions.arrays import Outcomes
from catto_jax.runtime.doubles import in_double_precision

Summary = dict[str, Any]
Figures = dict[str, float | None]  # An interval's ends are NAME_low and NAME_high.

PLOTTED = ("reliability", "histogram", "risk_coverage")  # Entries that only the figures use.
NO_LABELS = "no row has a 'label' beside its logits or probs, or a 'correct' beside its confidence"
NO_CONFIDENCE = "no row has a confidence"
ONE_OUTCOME = "it needs both right and wrong answers"

_MAIN = ("accuracy", "mean_confidence", "ece", "ece_noise_floor", "brier", "top_brier", "nll")
_DRAWS = 20_000_000  # Of outcomes for a noise floor, over all its trials.
_STATIC = ("bins", "midpoints")
_brier = jax.jit(losses.brier_loss)
_ece = jax.jit(metrics.expected_calibration_error, static_argnames=_STATIC)
_noise_floor = jax.jit(metrics.noise_floor, static_argnames=(*_STATIC, "trials"))
_reliability = jax.jit(metrics.reliability, static_argnames="bins")


@in_double_precision()
def summarize(
    outcomes: Outcomes, bins: int = 10, midpoints: bool = False, seed: int = 0, draws: int = _DRAWS
) -> Summary:
    """The metrics of the labelled rows. One that is undefined is None, with its reason.

    A row without a confidence counts in `n` and in accuracy, and in no other figure.
    """
    labelled, stated = ~np.isnan(outcomes.correct), ~np.isnan(outcomes.confidence)
    counted = labelled if labelled.any() else ~labelled
    counts = {"no_confidence": (counted & ~stated).sum(), "unlabelled": (~counted).sum()}
    summary: Summary = {"n": int(counted.sum())}
    reasons = dict.fromkeys(_MAIN, NO_CONFIDENCE if labelled.any() else NO_LABELS)
    reasons["mean_confidence"] = NO_CONFIDENCE
    if labelled.any():
        summary["accuracy"] = float(outcomes.correct[labelled].mean())
    if (counted & stated).any():
        summary["mean_confidence"] = float(outcomes.confidence[counted & stated].mean())
    if (labelled & stated).any():
        summary |= _calibration(outcomes.take(labelled & stated), bins, midpoints, seed, draws)
    summary |= {name: int(count) for name, count in counts.items() if count}
    return with_undefined(summary, {k: why for k, why in reasons.items() if k not in summary})


def _calibration(outcomes: Outcomes, bins: int, midpoints: bool, seed: int, draws: int) -> Summary:
    confidence, correct, logp, squares = outcomes
    # Padded to one of a few sizes, so that many groups share a compiled function.
    size = max(64, 2 ** (len(correct) - 1).bit_length())
    rows = {"confidence": np.resize(confidence, size), "where": np.arange(size) < len(correct)}
    table = _reliability(**rows, correct=np.resize(correct, size), bins=bins)
    ece = _ece(**rows, correct=np.resize(correct, size), bins=bins, midpoints=midpoints)
    rows["confidence"] = np.resize(np.sort(confidence), size)  # Row order must not matter.
    trials = min(max(draws // size, 20), 1000)
    floor = _noise_floor(
        jax.random.key(seed), **rows, bins=bins, midpoints=midpoints, trials=trials
    )
    brier = _brier(target_prob=np.exp(logp), sum_squared_probs=squares)
    summary: Summary = {
        "ece": float(ece),
        "ece_noise_floor": float(floor),
        "brier": float(np.mean(brier)),
        "top_brier": float(np.square(confidence - correct).mean()),
        "nll": float(0 - logp.mean()),
        "reliability": {name: column.tolist() for name, column in table._asdict().items()},
    }
    if np.isnan(logp).any():
        reason = "it needs the probability of every class"
        return with_undefined(summary, {"brier": reason, "nll": reason})
    if np.isinf(summary["nll"]):
        return with_undefined(summary, {"nll": "a row gives its label probability 0"})
    return summary


@in_double_precision()
def with_auroc(summary: Summary, outcomes: Outcomes) -> Summary:
    known = outcomes.take(~np.isnan(outcomes.confidence + outcomes.correct))
    confidence, correct, *_ = map(jnp.asarray, known)
    value = float(metrics.auroc(confidence=confidence, correct=correct)) if len(correct) else np.nan
    return with_undefined(
        summary | {"auroc": value}, {"auroc": ONE_OUTCOME} if np.isnan(value) else {}
    )


def with_undefined(summary: Summary, reasons: dict[str, str]) -> Summary:
    """The summary with each of these metrics as None."""
    reasons = summary.get("undefined", {}) | reasons
    return summary | dict.fromkeys(reasons) | ({"undefined": reasons} if reasons else {})


def figures(summary: Summary) -> Summary:
    """A summary without the data of its plots."""
    return {name: value for name, value in summary.items() if name not in PLOTTED}


def flat(summary: Summary, suffix: str = "") -> Figures:
    """Each number, followed by its interval if it has one. An undefined one is None."""
    figures: Figures = {}
    for key, value in summary.items():
        if value is None or isinstance(value, int | float):
            figures[key + suffix] = value
            ends = summary.get("intervals", {}).get(key, ())
            figures |= zip((f"{key}{suffix}_low", f"{key}{suffix}_high"), ends, strict=False)
    return figures
