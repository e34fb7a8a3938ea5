"""The last step of `score` and `generate`: each line says what made it, and is calibrated."""

from collections.abc import Sequence

import numpy as np

from catto_jax.inference.answering import ToAnswer
from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.inference.scoring import ToScore
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.reading import SEEN_FIELD
from catto_jax.predictions.returned import Line


class Stamp:
    """Made before the long work, since it refuses a calibrator that does not suit."""

    def __init__(
        self,
        model: LanguageModel | HostedModel,
        content: ToScore | ToAnswer,
        calibrator: FittedCalibrator | None,
    ) -> None:
        self._calibrator, self._origins = calibrator, content.origins(model.identity)
        if not calibrator:
            return
        form, counts = "confidence", [1] * len(content.records)
        if isinstance(content, ToScore):
            form, counts = "logits", [len(question.replies) for question in content.questions]
        calibrator.check_rows(form, np.array(counts), lambda i: content.records[i].where)
        calibrator.check_model(model.name, self._origins[0])

    def __call__(self, lines: Sequence[Line]) -> list[Line]:
        """Takes a line for each question."""
        if not self._calibrator:
            return origins.stamped(lines, self._origins)
        marked = map(self._calibrator.marked, self._origins)
        return origins.stamped(_calibrated(lines, self._calibrator), marked)


def _calibrated(lines: Sequence[Line], calibrator: FittedCalibrator) -> list[Line]:
    """As `catto apply` would write them."""
    field = "logits" if "logits" in lines[0] else "confidence"
    if all("skipped" in line for line in lines):
        return list(lines)
    read = ("id", field, "skipped", "no_confidence")
    values = [{name: line.get(name) for name in read} for line in lines]
    return [
        {"id": line["id"]}
        | {name: new[name] for name in ("probs", "confidence", SEEN_FIELD) if name in new}
        | {name: value for name, value in line.items() if name != field}
        for line, new in zip(lines, calibrator.mapped(values), strict=True)
    ]
