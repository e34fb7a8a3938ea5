"""Predictions as the lines of a file again."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from catto_jax.data.readers.cells import field_name
from catto_jax.data.readers.rows import parse_columns, read_id
from catto_jax.predictions.arrays import NO_LABEL, Predictions, Seen
from catto_jax.predictions.reading import SEEN_FIELD, value_fields, why_no_confidence


def prediction_lines(
    calibrated: Predictions, form: str, columns: str, with_seen: bool = False
) -> Iterator[dict[str, Any]]:
    """A line for each row of the source, which had the given form."""
    confidence, correct, *_ = calibrated.outcomes()
    probs, mapping = np.exp(calibrated.log_probs()), parse_columns(columns)
    places = {number: i for i, number in enumerate(calibrated.numbers.tolist())}
    for number, row in enumerate(calibrated.rows()):
        line: dict[str, Any] = {} if (row_id := read_id(row)) is None else {"id": row_id}
        if (i := places.get(number)) is not None:
            if form != "confidence":
                line["probs"] = probs[i, : calibrated.classes[i]].tolist()
            line["confidence"] = float(confidence[i])
            if np.isnan(confidence[i]):
                line |= {"confidence": None, "no_confidence": why_no_confidence(row, False)}
            if (label := int(calibrated.labels[i])) != NO_LABEL:
                line |= {"correct": bool(label)} if form == "confidence" else {"label": label}
                if "correct" in row.fields:  # The answer may have changed.
                    line["correct"] = bool(correct[i])
            if with_seen:
                line[SEEN_FIELD] = Seen(calibrated.seen[i]).name.lower()
        replaced = value_fields(row, form, mapping) | line.keys()
        yield line | {k: value for k, value in row.raw.items() if field_name(k) not in replaced}
