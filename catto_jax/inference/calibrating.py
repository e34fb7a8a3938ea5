"""The `calibrator` of `score` and `generate`: checked before the long work, and applied after."""

from collections.abc import Sequence

import numpy as np

from catto_jax.inference.answering import QuestionsToAnswer
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.scoring import RowsToScore
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.reading import SEEN_FIELD
from catto_jax.predictions.returned import Line


def check_calibrator(
    calibrator: FittedCalibrator,
    model: LanguageModel | HostedModel,
    rows: RowsToScore | QuestionsToAnswer,
) -> None:
    """Refuses one that was fitted on another model, or cannot map these rows."""
    form, counts = "confidence", [1] * len(rows.records)
    if isinstance(rows, RowsToScore):
        form, counts = "logits", [len(question.replies) for question in rows.questions]
    calibrator.check_rows(form, np.array(counts), lambda i: rows.records[i].where)
    calibrator.check_model(model.name, rows.origins(model.identity)[0])


def calibrated(lines: Sequence[Line], calibrator: FittedCalibrator) -> list[Line]:
    """As `catto apply` would write them."""
    made_by = (calibrator.marked(line[origins.FIELD]) for line in lines)
    lines = origins.stamped(lines, made_by)
    field = "logits" if "logits" in lines[0] else "confidence"
    if all("skipped" in line for line in lines):
        return lines
    read = ("id", field, "skipped", "no_confidence")
    values = [{name: line.get(name) for name in read} for line in lines]
    return [
        {"id": line["id"]}
        | {name: new[name] for name in ("probs", "confidence", SEEN_FIELD) if name in new}
        | {name: value for name, value in line.items() if name != field}
        for line, new in zip(lines, calibrator.mapped(values), strict=True)
    ]
