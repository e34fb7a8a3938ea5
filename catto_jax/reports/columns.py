"""What each figure is called and what it means, and the one kind of table that shows figures."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from catto_jax.reports.tables import Cell, Table

PREFERENCE = "rewards/accuracies"
AGREED, DISAGREED = "agreed", "rewards/disagreed_accuracies"
COUNTS = {
    "pairs": "Pairs",
    "n": "n",
    "skipped": "Skipped",
    "unlabelled": "No label",
    "ungraded": "Ungraded",
    "no_confidence": "No confidence",
    "missing_options": "Options missing",
    "replies": "Replies",
    "unread": "Unread",
    "cut": "Cut",
    "mean_words": "Words a reply",
}
MAIN = {
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "ece_noise_floor": "ECE's noise floor",
    "brier": "Brier score",
    "top_brier": "Top Brier",
    "nll": "NLL",
    "bas": "BAS",
    PREFERENCE: "Preference accuracy",
}
OF_PAIRS = {
    "entropy": "Entropy",
    AGREED: "Agreed pairs",
    DISAGREED: "Preference accuracy on the others",
}
FURTHER = {
    "rms_ce": "RMS calibration error",
    "mce": "MCE",
    "adaptive_ece": "Adaptive ECE",
    "smooth_ece": "Smooth ECE",
    "classwise_ece": "Class-wise ECE",
    "auroc": "AUROC",
    "aurc": "AURC",
    "prr": "PRR",
    "set_coverage": "Sets that hold the right option",
    "mean_set_size": "Options in a set",
    "answered": "Answered",
    "answered_accuracy": "Accuracy of those",
}
OTHER_PICKS = {
    "accuracy_of_greedy": "Accuracy of the greedy answer",
    "accuracy_of_majority_vote": "Accuracy of the majority vote",
}
SCALED = {"scaled_ece": "ECE after scaling", "scaled_brier": "Brier after scaling"}

_OTHERS = {
    "abstention": "The abstention threshold",
    "loss": "Loss",
    "dpo_loss": "DPO loss",
    "ipo_loss": "IPO loss",
    "hinge_loss": "Hinge loss",
    "robust_loss": "Robust DPO loss",
    "sigmoid_norm_loss": "DPO loss per token",
    "apo_zero_loss": "APO-zero loss",
    "simpo_loss": "SimPO loss",
    "calibration_loss": "Calibration term",
    "sft_loss": "SFT term",
    "kl_loss": "KL term",
    "exact_kl_loss": "Exact KL",
    "held_entropy_loss": "Entropy term",
    "router_balance_loss": "Router balance term",
    "rcft_loss": "RCFT term",
    "rewards/margins": "Reward margin",
    "logps/chosen": "Log-probability of the chosen response",
    "grad_norm": "Gradient norm",
}
_HEADINGS = COUNTS | MAIN | OF_PAIRS | FURTHER | OTHER_PICKS | SCALED | _OTHERS
# Each goes under any table that shows its figure.
_NOTES = {
    "pairs": "This set holds pairs. Accuracy, confidence, ECE, Brier and NLL are those of the "
    "next-token predictions on the chosen responses, and n counts their tokens.",
    "skipped": "Skipped rows were never scored, and are left out.",
    "unlabelled": "Rows with no label are left out.",
    "ungraded": "Rows that could not be graded are left out.",
    "no_confidence": "A reply has no confidence if it is empty, or if no true value could be read "
    "for it. It counts in n and in accuracy, and in no other figure.",
    "missing_options": "Rows that lack an option's probability hold an upper bound in its place.",
    "unread": "In an unread reply no answer was found, and it counts as wrong.",
    "cut": "A cut reply met the limit on new tokens, and was graded as it stood.",
    "ece": "Lower is better for ECE, Brier and NLL.",
    "ece_noise_floor": "The noise floor is the ECE that a perfectly calibrated model would score "
    "on this many rows.",
    "top_brier": "Top Brier is the mean squared gap between an answer's confidence and whether it "
    "is right.",
    "prr": "PRR, the prediction-rejection ratio, is what rejecting up to half of the answers gains "
    "in accuracy: 0 for a random order, and 1 for the best.",
    "scaled_ece": "Scaling is by a temperature, fitted for each model on another set.",
    PREFERENCE: "Preference accuracy is the share of pairs with a positive reward margin; while "
    "the model equals its reference, every margin is zero.",
    AGREED: "A pair is agreed if the reference gives its chosen response the higher mean "
    "log-probability. Sharpening alone wins those.",
    DISAGREED: "The others are the pairs whose rejected response the reference prefers.",
    "accuracy_low": "Ranges are 95% intervals.",
    "ece_low": "ECE is biased upwards, so its interval reaches lower.",
}


class Row(NamedTuple):
    labels: Sequence[str | Cell]
    figures: Mapping[str, Any]  # Each NAME may have NAME_low and NAME_high, or NAME_sd.
    signed: bool = False  # Whether they are differences.


def heading(key: str) -> str:
    if key.endswith("_loss") and key not in _HEADINGS:
        return f"Term “{key.removesuffix('_loss')}”"
    return _HEADINGS.get(key, key.replace("confidence_at_", "Confidence@"))


def terms(keys: Iterable[str]) -> list[str]:
    """Those of the keys that are a term's. The calibration term's two sides count as one."""
    sides = ("calibration_chosen_loss", "calibration_rejected_loss")
    return [key for key in dict.fromkeys(keys) if key.endswith("_loss") and key not in sides]


def table(
    labels: Sequence[str],
    groups: Sequence[Sequence[Row]],
    keys: Iterable[str],
    notes: Iterable[str] = (),
) -> Table:
    """A column for each of the `labels`, and for each key with a value in any row.

    Where `keys` is a mapping, it gives the headings. A rule parts the groups of rows.
    """
    rows = [row for group in groups for row in group]
    known = {key for row in rows for key, value in row.figures.items() if pd.notna(value)}
    shown = [key for key in keys if key in known]
    meanings = (_NOTES[k] for k in _NOTES if k in known and k.removesuffix("_low") in shown)
    return Table(
        [*labels, *(keys[key] if isinstance(keys, Mapping) else heading(key) for key in shown)],
        [[*row.labels, *(_cell(row, key) for key in shown)] for row in rows],
        len(labels),
        " ".join(filter(None, [*notes, *meanings])),
        rules=list(itertools.accumulate(map(len, filter(None, groups))))[:-1],
    )


def _cell(row: Row, key: str) -> str | Cell:
    def number(value: float) -> str:
        """With a true minus sign. What rounds to zero is not negative."""
        return f"{value:{'+' if row.signed else ''}z.3f}".replace("-", "−")

    value, low, high, sd = (
        row.figures.get(key + end, None) for end in ("", "_low", "_high", "_sd")
    )
    if pd.isna(value):
        return "–"
    if key in COUNTS:
        return f"{value:,.0f}"
    if pd.notna(low):
        return Cell(number(value), f"{number(low)} to {number(high)}")
    return f"{number(value)} ± {sd:.3f}" if pd.notna(sd) else number(value)
