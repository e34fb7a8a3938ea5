"""A calibrator's file, which also says what it was fitted on, and its use on a predictions file."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from catto_jax import calibrators
from catto_jax.calibrators.confidence import LOG_OF_ZERO
from catto_jax.data.readers.storage import Data, as_source
from catto_jax.predictions import fitted_rows, origins
from catto_jax.predictions.arrays import NO_LABEL, Predictions, Seen
from catto_jax.predictions.lines import prediction_lines
from catto_jax.predictions.reading import SEEN_FIELD, read_predictions
from catto_jax.predictions.returned import Line, Lines
from catto_jax.predictions.settings import PredictionSettings
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import BadKeyword, UserError

_MASKED = 5000  # Below the largest logit. The usual masks are -9999, -1e9 and -inf.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class FittedCalibrator:
    """What `catto.calibrate` returns, and what a calibrator's file holds."""

    name: str
    calibrator: calibrators.Calibrator
    fitted_on: dict[str, Any]  # Empty in a file that was written by hand.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # On the fit.
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)  # What the command prints.

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        scalars = {name: round(x, 4) for name, x in self.calibrator.scalars.items()}
        return f"FittedCalibrator({self.method!r}{f', {scalars}' if scalars else ''})"

    @property
    def method(self) -> str:
        return self.calibrator.method

    @property
    def params(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self.calibrator.params.items()}

    @property
    def asked(self) -> origins.Origin:
        """How the rows that it was fitted on were made, if they said."""
        return self.fitted_on.get("asked", {})

    @property
    def scores(self) -> tuple[str, ...]:
        """Those that it maps, if it maps no confidence."""
        return tuple(self.fitted_on.get("scores", ()))

    @property
    def estimators(self) -> list[str]:
        """Those that it reads."""
        names = origins.estimators(self.asked)
        return [name for name in self.scores if name in names] if self.scores else names[:1]

    @property
    def abstention(self) -> dict[str, Any]:
        """Its `threshold`, and how that was found. Empty if it has none."""
        return self.notes.get("abstention", {})

    def apply(self, predictions: Data, columns: str | Mapping[str, Any] = "") -> Lines:
        """A calibrated line for each row, in order, with the row's other fields."""
        read = PredictionSettings(as_source(predictions, "predictions"), columns=columns)
        return Lines(*self.streamed(read))

    def streamed(self, read: PredictionSettings) -> tuple[Iterator[Line], dict[str, Any]]:
        """The lines of `apply`, which are made one by one, and their summary."""
        given = read_predictions(read.predictions, read.columns, scores=self.scores)
        summary = {"rows": len(given) + len(given.skipped), "skipped": len(given.skipped)}
        if lacking := int((~given.has_confidence).sum()):
            summary["no_confidence"] = lacking
        return self.lines(self.calibrated(given), given.form, read.columns), summary

    def mapped(self, rows: Data) -> Iterator[Line]:
        """`apply`, for rows whose form and numbers of classes have passed `check_rows`."""
        given = read_predictions(as_source(rows, "predictions"), "", scores=self.scores)
        return self.lines(self._mapped(given), given.form, "")

    def lines(self, calibrated: Predictions, form: str, columns: str) -> Iterator[Line]:
        """Of what it has calibrated, which had the given form."""
        decided = self.decisions(calibrated)
        places = {number: i for i, number in enumerate(calibrated.numbers.tolist())}
        for number, line in enumerate(prediction_lines(calibrated, form, columns, with_seen=True)):
            i = places.get(number)
            if "set" in decided and i is not None:
                line["set"] = np.flatnonzero(decided["set"][i]).tolist()
            if "abstain" in decided:
                line["abstain"] = i is None or bool(decided["abstain"][i])
            # A file that was written by hand tells of no fit, so its lines do not either.
            if "form" not in self.fitted_on and line.get(SEEN_FIELD) == "unknown":
                del line[SEEN_FIELD]
            if origin := origins.parse(line.get(origins.FIELD)):
                line[origins.FIELD] = self.marked(origin)
            yield line

    @in_double_precision()
    def decisions(self, calibrated: Predictions) -> dict[str, np.ndarray]:
        """Whether each option is in its row's `set`, and whether to `abstain`, if it says."""
        found = {}
        if self.calibrator.kind.makes_sets:
            found["set"] = np.asarray(
                calibrators.prediction_sets(self.calibrator, calibrated.values)
            )
        if self.abstention:
            found["abstain"] = ~(calibrated.outcomes().confidence > self.abstention["threshold"])
        return found

    def marked(self, origin: origins.Origin) -> origins.Origin:
        """The origin of a line, once it is calibrated."""
        if self.calibrator.kind.is_identity:
            return origin
        earlier = f"{origin['calibrator']}, " if "calibrator" in origin else ""
        return origin | {"calibrator": earlier + self.method}

    @in_double_precision()
    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes the file that `calibrator` takes."""
        stored = calibrators.to_dict(self.calibrator) | {"fitted_on": self.fitted_on} | self.notes
        files.write_json(files.output_file(os.fspath(output)), stored)

    def calibrated(self, predictions: Predictions, warn_if_fitted_on: bool = False) -> Predictions:
        self.check_rows(predictions.form, predictions.classes, lambda i: predictions.row(i).where)
        if predictions.origins:
            self._check_estimator(predictions.origins["asked"], predictions.source)
        if warning := self.mismatch(predictions):
            _log.warning("%s", warning)
        calibrated = self._mapped(predictions)
        if warn_if_fitted_on and (count := np.sum(calibrated.seen == Seen.YES)):
            _log.warning(
                "%s was fitted on %d of these same rows, which flatters it.", self.name, count
            )
        return calibrated

    def _seen(self, predictions: Predictions) -> Int[np.ndarray, " n"]:
        """The fingerprint knows the rows only if they are all there, and no others."""
        rows = predictions.take(predictions.has_confidence)
        for some in (rows, rows.take(rows.labels != NO_LABEL)):
            if len(some) and some.fingerprint() == self.fitted_on.get("fingerprint"):
                return np.where(np.isin(predictions.numbers, some.numbers), Seen.YES, Seen.NO)
        if marks := self.fitted_on.get("row_marks"):
            return fitted_rows.recognize(marks, predictions)
        return np.full(len(predictions), Seen.UNKNOWN)

    @in_double_precision()
    def _mapped(self, predictions: Predictions) -> Predictions:
        seen = np.maximum(predictions.seen, self._seen(predictions))
        predictions = dataclasses.replace(predictions, seen=seen)
        if self.calibrator.kind.is_identity:  # Even a probability of 0 stays as it is.
            return predictions
        values, classes = inputs(predictions, bool(self.scores)), self.calibrator.classes
        if classes and values.ndim == 2:
            lacking = classes - values.shape[1]
            values = jnp.pad(values, [(0, 0), (0, lacking)], constant_values=-np.inf)
        calibrated = np.asarray(calibrators.apply(self.calibrator, values))
        usable = predictions.has_confidence
        predictions.refuse(
            np.isnan(calibrated.reshape(len(values), -1)).any(axis=1) & usable,
            lambda _: f"{self.name} gives no number for values this large. Score that row again.",
        )
        if predictions.form == "confidence":
            return dataclasses.replace(predictions, values=np.where(usable, calibrated, np.nan))
        return dataclasses.replace(predictions, form="probs", values=calibrated)

    def check_model(self, name: str, origin: origins.Origin) -> None:
        """Refuses a model that it was not fitted on, and warns of another way of asking."""
        self._check_estimator(origin, "This call")
        if not (models := self.fitted_on.get("models")):
            _log.warning(
                "%s does not say which model it was fitted on. Make sure that it is %s.",
                *(self.name, name),
            )
        elif origin["model"] not in models:
            raise UserError(
                f"{self.name} was fitted on the predictions of another model than {name}. Use that "
                "model, or fit a calibrator on this one's with `catto calibrate`."
            )
        elif earlier := self.asked.get("calibrator"):
            raise UserError(
                f"{self.name} was fitted on predictions that were already calibrated ({earlier}). "
                "Fit one on the model's own."
            )
        elif changed := origins.differences(self.asked, origin):
            _log.warning("%s", self._asked_otherwise(changed))

    def _check_estimator(self, origin: origins.Origin, source: str) -> None:
        if not self.fitted_on.get("models"):
            return
        own, theirs = self.estimators, origins.estimators(origin)
        theirs = theirs if self.scores else theirs[:1]
        if not {*own} <= {*theirs}:
            raise UserError(
                f"{source} has the estimator {','.join(theirs)}, but {self.name} was fitted on "
                f"{','.join(own)}. Use `estimator={','.join(own)!r}`, or fit another calibrator."
            )
        own_way, way = self.asked.get("similarity"), origin.get("similarity")
        if own_way and way and own_way != way:
            raise UserError(
                f"{source} compares answers by {way}, but {self.name} was fitted on {own_way}. "
                "Use that `similarity`, or fit a calibrator for this one."
            )

    def mismatch(self, predictions: Predictions) -> str:
        """How the predictions differ in origin from those that it was fitted on, if both say."""
        models, theirs = self.fitted_on.get("models"), predictions.origins
        if not models or not theirs:
            return ""
        if not {*theirs["models"]} <= {*models}:
            return (
                f"{self.name} was fitted on another model than the one that made "
                f"{predictions.source}. Unless you mean to test that, fit one for this model."
            )
        if (applied := theirs["asked"].get("calibrator")) != self.asked.get("calibrator"):
            state = f"is already calibrated ({applied})" if applied else "is not calibrated"
            return f"{predictions.source} {state}, unlike the rows that {self.name} was fitted on."
        changed = origins.differences(self.asked, theirs["asked"])
        return self._asked_otherwise(changed) if changed else ""

    def _asked_otherwise(self, changed: list[str]) -> str:
        return (
            f"{self.name} was fitted on predictions made with another {', '.join(changed)}, "
            "and may not hold for these."
        )

    def check_rows(
        self, form: str, counts: Int[np.ndarray, " n"], where: Callable[[int], str]
    ) -> None:
        """Refuses a form, or a number of classes, that it cannot map. `where` names a row."""
        if self.calibrator.kind.is_identity:
            return
        kind, positive = self.calibrator.kind, self.calibrator.positive_class
        fitted = self.fitted_on.get("form") or form
        maps_answer = kind.takes == "probability" and positive is None
        minds = kind.sees_offset or ("confidence" in (fitted, form) and not maps_answer)
        if minds and fitted != form:
            raise UserError(
                f"{where(0)}: the row has {form!r}, but {self.name} was fitted on {fitted!r}. "
                "Fit it on predictions of this form."
            )
        classes, seen = self.calibrator.classes, self.fitted_on.get("classes")
        if form == "confidence":
            counts, seen = np.full(len(counts), 2), None
        if positive is not None:
            if (faulty := (counts <= positive) | (form == "confidence")).any():
                raise UserError(
                    f"{where(int(faulty.argmax()))}: {self.name} calibrates the probability of "
                    f"class {positive}, which the row lacks. Fit it on rows like this one."
                )
            classes = max(seen) if seen else None
        if classes is None:
            if seen and (unseen := ~np.isin(counts, seen)).any():
                _log.warning(
                    "%s was fitted on rows of %s options, unlike %d of these (first: %s, with %d).",
                    *(self.name, " or ".join(map(str, seen)), unseen.sum()),
                    *(where(int(unseen.argmax())), counts[unseen.argmax()]),
                )
            return
        allowed = seen if seen and max(seen) == classes else [classes]
        if (faulty := ~np.isin(counts, allowed)).any():
            first, others = int(faulty.argmax()), faulty.sum() - 1
            raise UserError(
                f"{where(first)}: {counts[first]} classes, but {self.name} is for "
                f"{' or '.join(map(str, allowed))}. Fit it on rows like this one, or use "
                "`method='temperature'`, which serves any number."
                + (f" ({others:,} more row(s) are like it.)" if others else "")
            )


def inputs(predictions: Predictions, by_scores: bool = False) -> Array:
    """What a calibrator takes.

    A logit far below the rest masks an option that the row lacks. A probability of 0 may be
    rounded, so it becomes a tiny one, which scaling can move.
    """
    if by_scores:
        return jnp.asarray(predictions.scores)
    if predictions.form == "confidence":
        return jnp.asarray(predictions.outcomes().confidence)
    values = predictions.values
    if predictions.form == "logits":
        masked = values < values.max(axis=1, keepdims=True) - _MASKED
        return jnp.asarray(np.where(masked, -np.inf, values))
    floor = values.max(axis=1, keepdims=True) + LOG_OF_ZERO
    # Nor may it pass a probability that is tinier still.
    floor = np.minimum(floor, np.where(np.isneginf(values), np.inf, values).min(1, keepdims=True))
    return jnp.asarray(np.where(np.isneginf(values) & predictions.present(), floor, values))


def description_of(rows: Predictions) -> dict[str, Any]:
    """For `fitted_on`."""
    found = {"form": rows.form, "rows": len(rows), "fingerprint": rows.fingerprint()}
    if rows.form != "confidence":
        found["classes"] = np.unique(rows.classes).tolist()
    return found | dict(rows.origins) | {"row_marks": fitted_rows.encode(rows)}


@in_double_precision()
def load(given: str | os.PathLike[str] | FittedCalibrator) -> FittedCalibrator:
    if isinstance(given, FittedCalibrator):
        return given
    if not isinstance(given, str | os.PathLike):
        raise BadKeyword(
            f"`calibrator={given!r:.80}`: give what `calibrate` returned, or its file."
        )
    name = os.fspath(given)
    stored = files.read_json(files.local_path(name))
    fitted_on = stored.get("fitted_on") or {}
    try:
        calibrator = calibrators.from_dict(stored)
        fitted_on = fitted_on | {"classes": list(map(int, fitted_on.get("classes", ())))}
        if "models" in fitted_on:
            fitted_on["models"] = list(map(str, fitted_on["models"]))
        if "row_marks" in fitted_on:
            fitted_rows.decode(fitted_on["row_marks"])
        fitted_on["asked"] = dict(fitted_on.get("asked", {}))
        if "scores" in fitted_on or calibrator.kind.takes == "scores":
            fitted_on["scores"] = list(map(str, fitted_on.get("scores", ())))
            if len(fitted_on["scores"]) != len(calibrator.params.get("weights", ())):
                raise ValueError("its fitted_on does not name a score for each weight")
        notes = {"abstention": dict(stored["abstention"])} if "abstention" in stored else {}
        if notes and not 0 <= notes["abstention"].get("threshold", -1) <= 1:
            raise ValueError("its abstention has no threshold from 0 to 1")
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{name} is no calibrator that can be used: {error}. Fit one with `catto calibrate`."
        ) from None
    return FittedCalibrator(name, calibrator, fitted_on, notes)
