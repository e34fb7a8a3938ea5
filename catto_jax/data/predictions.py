"""Predictions, from any model, reduced to what the metrics need."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from catto_jax.data.rows import Row, parse_columns, read_rows
from catto_jax.errors import UserError

_FIELDS = ("id", "logits", "probs", "label", "confidence", "correct")
_TRUTH = {
    "true": 1.0,
    "yes": 1.0,
    "1": 1.0,
    "1.0": 1.0,
    "false": 0.0,
    "no": 0.0,
    "0": 0.0,
    "0.0": 0.0,
}
_SUM_TOLERANCE = 0.011  # Admits probabilities that were rounded for display.


class Outcomes(NamedTuple):
    """One entry for each prediction; NaN where the prediction does not say."""

    confidence: Float[np.ndarray, " n"]
    correct: Float[np.ndarray, " n"]
    target_logp: Float[np.ndarray, " n"]
    sum_squared_probs: Float[np.ndarray, " n"]


Outcome = tuple[float, float, float, float]


def stack(outcomes: Sequence[Outcome]) -> Outcomes:
    return Outcomes(*np.array(outcomes, np.float64).T)


def from_logits(logits: Sequence[float], label: int | None) -> Outcome:
    """Of tied classes, the first is the prediction."""
    top = max(logits)
    log_total = math.log(math.fsum(math.exp(logit - top) for logit in logits))
    squares = math.fsum(math.exp(2 * (logit - top - log_total)) for logit in logits)
    if label is None:
        return math.exp(-log_total), math.nan, math.nan, squares
    return (
        math.exp(-log_total),
        logits.index(top) == label,
        logits[label] - top - log_total,
        squares,
    )


def read_predictions(source: str, columns: str) -> tuple[Outcomes, int]:
    """The outcomes, and the number of rows that `catto score` had marked as skipped."""
    rows = read_rows(source, _FIELDS, parse_columns(columns))
    scored = [row for row in rows if not _was_skipped(row)]
    if not scored:
        raise UserError(f"{source}: every row was skipped. Score with a larger --max_length.")
    return stack([_outcome(row) for row in scored]), len(rows) - len(scored)


def _was_skipped(row: Row) -> bool:
    return bool(row.first("skipped")) and not row.first("logits", "probs", "confidence")


def _outcome(row: Row) -> Outcome:
    if row.first("logits"):
        logits = [_number(row, "logits", x) for x in row.items("logits", row.fields["logits"])]
        if not logits or not math.isfinite(max(logits)):
            raise row.fault("'logits' needs a finite largest value. Score that row again.")
        return from_logits(logits, _label(row, len(logits)))
    if row.first("probs"):
        probs = [_fraction(row, "probs", x) for x in row.items("probs", row.fields["probs"])]
        if abs(sum(probs) - 1) > _SUM_TOLERANCE:
            raise row.fault(f"'probs' sum to {sum(probs):.4g}, not 1. Normalise them.")
        label, top, squares = _label(row, len(probs)), max(probs), sum(p * p for p in probs)
        if label is None:
            return top, math.nan, math.nan, squares
        logp = math.log(probs[label]) if probs[label] else -math.inf
        return top, probs.index(top) == label, logp, squares
    if "confidence" not in row.fields:
        raise row.fault(
            f"no 'logits', 'probs' or 'confidence' (the row has: {', '.join(row.fields)[:300]}). "
            "Score questions, not pairs, or name your fields with --columns."
        )
    given = str(row.fields.get("correct", "")).strip().lower()
    if given and given not in _TRUTH:
        raise row.fault(f"'correct' is {given[:40]!r}. Write true or false, or 1 or 0.")
    confidence = _fraction(row, "confidence", row.fields["confidence"])
    return confidence, _TRUTH.get(given, math.nan), math.nan, math.nan


def _label(row: Row, classes: int) -> int | None:
    if not str(row.fields.get("label", "")).strip():
        return None
    label = _number(row, "label", row.fields["label"])
    if label not in range(classes):
        raise row.fault(f"'label' is {label:g}, with {classes} classes. Count classes from 0.")
    return int(label)


def _fraction(row: Row, name: str, value: Any) -> float:
    if not 0 <= (number := _number(row, name, value)) <= 1:
        raise row.fault(f"{name!r} holds {number:g}. Give fractions from 0 to 1, not percentages.")
    return number


def _number(row: Row, name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise row.fault(f"{name!r} holds {str(value)[:40]!r}. Write a plain number, such as 0.75.")
    return number
