"""A calibrator's file, which also says what it was fitted on, and its use on a predictions file."""

import dataclasses
import logging
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from catto_jax import calibrators
from catto_jax.calibrators.calibrator import CONFIDENCE_MAPS, METHODS
from catto_jax.calibrators.confidence import LOG_OF_ZERO
from catto_jax.data.readers.python_rows import Data, as_source
from catto_jax.data.readers.rows import parse_columns
from catto_jax.predictions.arrays import Predictions
from catto_jax.predictions.lines import prediction_lines
from catto_jax.predictions.reading import read_predictions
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

    def __repr__(self) -> str:
        scalars = {name: round(float(x), 4) for name, x in self.params.items() if not x.ndim}
        return f"FittedCalibrator({self.method!r}{f', {scalars}' if scalars else ''})"

    @property
    def method(self) -> str:
        return self.calibrator.method

    @property
    def params(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self.calibrator.params.items()}

    def apply(self, predictions: Data, columns: str = "") -> list[dict[str, Any]]:
        """The calibrated predictions, as `catto apply` writes them."""
        given = read_predictions(as_source(predictions, "predictions"), columns)
        return list(prediction_lines(self.calibrated(given), given.form, parse_columns(columns)))

    @in_double_precision()
    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes the file that `--calibrator` takes."""
        stored = calibrators.to_dict(self.calibrator) | {"fitted_on": self.fitted_on} | self.notes
        files.write_json(files.output_file(os.fspath(output)), stored)

    @in_double_precision()
    def calibrated(self, predictions: Predictions, warn_if_fitted_on: bool = False) -> Predictions:
        self._check_form(predictions)
        values = self._fit_classes(predictions, inputs(predictions))
        if warn_if_fitted_on and self.fitted_on.get("fingerprint") == predictions.fingerprint():
            _log.warning("%s was fitted on these same rows, which flatters it.", self.name)
        calibrated = np.asarray(calibrators.apply(self.calibrator, values))
        predictions.refuse(
            np.isnan(calibrated.reshape(len(values), -1)).any(axis=1),
            lambda _: f"{self.name} gives no number for values this large. Score that row again.",
        )
        form = "confidence" if predictions.form == "confidence" else "probs"
        return dataclasses.replace(predictions, form=form, values=calibrated)

    def _check_form(self, predictions: Predictions) -> None:
        """Vector and matrix scaling see an offset of the logits, which probabilities have lost."""
        form, fitted = METHODS[self.calibrator.method].form, self.fitted_on.get("form")
        forms = (fitted or predictions.form, predictions.form)
        minds = (
            form in ("vector", "matrix") or "confidence" in forms and form not in CONFIDENCE_MAPS
        )
        if minds and forms[0] != forms[1]:
            raise predictions.row(0).fault(
                f"the row has {predictions.form!r}, but {self.name} was fitted on {fitted!r}. "
                "Fit it on predictions of this form."
            )

    def _fit_classes(self, predictions: Predictions, values: Array) -> Array:
        """Refuses numbers of classes that a map of each class has not seen, and pads the rest."""
        classes, seen = self.calibrator.classes, self.fitted_on.get("classes")
        counts = np.full(len(values), 2) if values.ndim == 1 else predictions.classes
        if classes is None:
            if seen and values.ndim == 2 and not np.isin(counts, seen).any():
                _log.warning("%s was fitted on rows of %s classes, unlike these.", self.name, seen)
            return values
        allowed = seen if seen and values.ndim == 2 and max(seen) == classes else [classes]
        predictions.refuse(
            ~np.isin(counts, allowed),
            lambda i: (
                f"{counts[i]} classes, but {self.name} is for "
                f"{' or '.join(map(str, allowed))}. Fit it on rows like this one, or use "
                "--method=temperature, which serves any number."
            ),
        )
        if values.ndim == 1:
            return values
        return jnp.pad(values, [(0, 0), (0, classes - values.shape[1])], constant_values=-np.inf)


def inputs(predictions: Predictions) -> Array:
    """What a calibrator takes.

    A logit far below the rest masks an option that the row lacks. A probability of 0 may be
    rounded, so it becomes a tiny one, which scaling can move.
    """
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
    return found


@in_double_precision()
def load(given: str | os.PathLike[str] | FittedCalibrator) -> FittedCalibrator:
    if isinstance(given, FittedCalibrator):
        return given
    if not isinstance(given, str | os.PathLike):
        raise BadKeyword(f"calibrator={given!r:.80}: give what `calibrate` returned, or its file.")
    name = os.fspath(given)
    stored = files.read_json(files.local_path(name))
    fitted_on = stored.get("fitted_on") or {}
    try:
        calibrator = calibrators.from_dict(stored)
        fitted_on = fitted_on | {"classes": list(map(int, fitted_on.get("classes", ())))}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(
            f"{name} is no calibrator that can be used: {error}. Fit one with `catto calibrate`."
        ) from None
    return FittedCalibrator(name, calibrator, fitted_on)
