"""A predictions file to a calibrated one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from catto_jax.data.readers.rows import Columns, parse_columns, read_id
from catto_jax.data.readers.tables import field_name
from catto_jax.options import ApplyOptions
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.reading import read_predictions, value_fields
from catto_jax.runtime import files


def apply(options: ApplyOptions) -> dict[str, Any]:
    """Writes one line for each input row, in input order, with the row's other fields."""
    output = files.output_file(options.output, options.predictions, options.calibrator)
    stored = calibrator_files.load(options.calibrator)
    given = read_predictions(options.predictions, options.columns)
    lines = prediction_lines(stored.apply(given), given.form, parse_columns(options.columns))
    files.write_jsonl(output, lines)
    skipped = len(given.skipped)
    return {"output": str(output), "rows": len(given) + skipped, "skipped": skipped}


def prediction_lines(
    calibrated: Predictions, form: str, columns: Columns
) -> Iterator[dict[str, Any]]:
    """A line for each row of the source, which had the given form."""
    confidence, correct, *_ = calibrated.outcomes()
    probs = np.exp(calibrated.log_probs())
    places = {number: i for i, number in enumerate(calibrated.numbers.tolist())}
    for number, row in enumerate(calibrated.rows()):
        line: dict[str, Any] = {} if (row_id := read_id(row)) is None else {"id": row_id}
        if (i := places.get(number)) is not None:
            if form != "confidence":
                line["probs"] = probs[i, : calibrated.classes[i]].tolist()
            line["confidence"] = float(confidence[i])
            if (label := int(calibrated.labels[i])) != NO_LABEL:
                line |= {"correct": bool(label)} if form == "confidence" else {"label": label}
                if "correct" in row.fields:  # The answer may have changed.
                    line["correct"] = bool(correct[i])
        replaced = value_fields(row, form, columns) | line.keys()
        yield line | {k: value for k, value in row.raw.items() if field_name(k) not in replaced}
