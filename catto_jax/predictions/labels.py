"""A prediction's label, as people write it: a number from 0 or 1, a letter, a name or a word."""

import functools
import logging
import re
from typing import Any

from catto_jax.data.readers.cells import field_name, plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import LETTERS
from catto_jax.predictions.arrays import NO_LABEL, Predictions

_OUTCOME_FIELDS = ("result", "outcome", "correctness")
_OUTCOMES = {"correct": 1, "wrong": 0, "right": 1, "incorrect": 0}

_log = logging.getLogger(__name__)


def read_outcome(row: Row) -> int:
    """From `correct`, or else from a field with another usual name that says so in words."""
    truth = row.truth("correct")
    if "correct" not in row.fields:
        words = (plain_label(row.fields[name]) for name in _OUTCOME_FIELDS if name in row.fields)
        truth = next((_OUTCOMES[word] for word in words if word in _OUTCOMES), None)
    return NO_LABEL if truth is None else truth


def read_label(row: Row, classes: int, names: tuple[str, ...], is_mapped: bool) -> tuple[int, bool]:
    """With whether it may count from 1, as a letter or a name does not."""
    given = row.fields.get("label")
    # Beside `correct`, an `answer` is likely the model's own.
    if given is None and not (is_mapped or "label" in row.raw or "correct" in row.fields):
        given = row.fields.get("answer")
    label = given if type(given) is int else _parse_label(str(given), names)
    if given is None or label == "":
        return NO_LABEL, True
    is_number = type(given) is int or plain_label(given).isdigit()
    if not isinstance(label, int) or not 0 <= label < classes + is_number:
        raise row.fault(_no_class(given))
    return label, is_number


def _no_class(label: Any) -> str:
    return (
        f"the label {str(label)[:40]!r} is none of the row's classes. Count classes from 0, or "
        "write a letter or the name of the class's column."
    )


def count_from_zero(predictions: Predictions, names: tuple[str, ...], numeric: bool) -> None:
    """The labels show which way they count: by a 0, or by the number of classes."""
    labels, past = predictions.labels, predictions.labels == predictions.classes
    known = labels != NO_LABEL
    numbered = [re.fullmatch(rf"\D+{n}", name) for n, name in enumerate(names, 1)]
    columns_from_one = len(names) > 1 and all(numbered)
    # A lone number past the last class is as likely a slip.
    from_zero = not numeric or (labels == 0).any() or predictions.origins  # Ours count from 0.
    if from_zero or known.sum() < (1 if columns_from_one else 2):
        predictions.refuse(past, lambda i: _no_class(labels[i]))
    elif past.any():
        labels[known] -= 1
        _log.warning(
            "%s: the labels are read as counting from 1, since none is 0 and some equal the "
            "number of classes.",
            predictions.source,
        )
    elif columns_from_one:
        raise predictions.row(0).fault(
            "the columns count from 1, and no label shows whether the labels do. Number the "
            "columns from 0, or write the labels as letters."
        )
    else:
        _log.warning(
            "%s: no label is 0, but they are read as counting from 0. If they count from 1, write "
            "them as letters.",
            predictions.source,
        )


@functools.lru_cache(maxsize=10_000)
def _parse_label(given: str, names: tuple[str, ...]) -> int | str:
    """An index, from a number, a column's name or a letter. Any other text stays text."""
    text = field_name(plain_label(given))
    if re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    named = [i for i, name in enumerate(names) if name == text or name.endswith(f"_{text}")]
    if len(names) > 1 and len(named) == 1:
        return named[0]
    return LETTERS.index(text.upper()) if re.fullmatch("[a-z]", text) else text
