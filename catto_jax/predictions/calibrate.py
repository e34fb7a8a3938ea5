"""`calibrate`: predictions to a calibrator."""

import logging
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax import calibrators
from catto_jax.calibrators.calibrator import CONFIDENCE_MAPS
from catto_jax.calibrators.choosing import MAX_MATRIX_CLASSES
from catto_jax.calibrators.fitting import brier_scores
from catto_jax.calibrators.label_free import mean_confidence
from catto_jax.calibrators.solvers import MAX_TEMPERATURE
from catto_jax.predictions import chance
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.calibrator_files import FittedCalibrator, description_of, inputs
from catto_jax.predictions.reading import read_matched, read_predictions
from catto_jax.predictions.settings import CalibrateSettings
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes

_FEW_ROWS = 100

_log = logging.getLogger(__name__)


@takes(CalibrateSettings)
@in_double_precision()
def calibrate(options: CalibrateSettings) -> FittedCalibrator:
    """Fits a calibrator to the labels or, by a method that you name, to a base model.

    `predictions` and `reference` are what `score` or `generate` returned, other rows of that form,
    or files.

    Returns:
        A calibrator, to `.apply` to other predictions, to `.save`, or to give to `evaluate`.
    """
    source, reference = options.predictions, options.reference
    output = files.output_file(options.output, source, reference) if options.output else None
    if reference:
        given, base = read_matched(source, reference, options.columns)
    else:
        given, base = read_predictions(source, options.columns), None
    rows = given.with_confidence()
    counts = {"no_confidence": len(given) - len(rows), "ungraded": int(rows.ungraded.sum())}
    try:
        calibrator, rows, notes = _fit(rows, base, options)
    except ValueError as error:
        raise UserError(
            f"{options.predictions}: {error}. Give more rows, or choose another `method`."
        ) from None

    notes["warnings"] = [*notes.get("warnings", ()), *_warnings(calibrator, rows)]
    for warning in notes["warnings"]:
        _log.warning("Warning: %s", warning)
    counts |= {"skipped": len(rows.skipped), "missing_options": int(rows.bounded.sum())}
    scalars = {name: float(value) for name, value in calibrator.params.items() if not value.ndim}
    result: dict[str, Any] = {
        "output": output and str(output),
        "method": calibrator.method,
        "params": scalars,
    }
    if calibrator.positive_class is not None:
        result["positive_class"] = calibrator.positive_class
    result |= {"n": len(rows)} | {name: value for name, value in (counts | notes).items() if value}
    name = options.output or "The calibrator"
    fitted = FittedCalibrator(name, calibrator, description_of(rows), notes, result)
    if output:
        fitted.save(output)
    return fitted


Fitted = tuple[calibrators.Calibrator, Predictions, dict[str, Any]]  # With the rows that it used.


def _fit(rows: Predictions, reference: Predictions | None, options: CalibrateSettings) -> Fitted:
    method = options.method
    if options.positive_class != NO_LABEL:
        rows.check_class(options.positive_class)
        if method != "auto" and method not in CONFIDENCE_MAPS:
            _log.warning("`positive_class` is not used: %s treats all classes alike.", method)
    if method != "auto" and calibrators.METHODS[method].needs != "labels":
        if reference is None:
            raise UserError(f"`method={method!r}` needs `reference`, the base model's predictions.")
        return _fit_to_reference(method, rows, reference)
    calibrator, labelled, notes = _fit_to_labels(method, rows, options)
    if reference is None:
        return calibrator, labelled, notes
    # The labels have shown that a temperature is wanted. While they are few, the reference helps.
    has_options = "confidence" not in (rows.form, reference.form)
    wants_temperature = method == "auto" and calibrator.method == "temperature"
    if wants_temperature and has_options and len(labelled) < min(len(rows), _FEW_ROWS):
        return _fit_to_reference("few_labels", rows, reference)
    _log.warning("`reference` is not used: the labels alone give %s.", calibrator.method)
    return calibrator, labelled, notes


def _fit_to_labels(method: str, given: Predictions, options: CalibrateSettings) -> Fitted:
    rows = given if method == "none" else given.take(given.labels != NO_LABEL)
    if not len(rows):
        raise UserError(
            f"{given.source} has no labels, which {method} needs. Add 'label' (or 'correct') to "
            "some 30 rows that you draw at random. Or ask for `method='label_free'` or daca, with "
            "a base model's predictions as `reference`: those can make a calibrated model worse."
        )
    notes: dict[str, Any] = {
        "unlabelled": int(np.sum((given.labels == NO_LABEL) & ~given.ungraded))
    }
    values, labels = inputs(rows), jnp.asarray(rows.labels)
    _refuse_masked_labels(rows, values)
    positive = None if options.positive_class == NO_LABEL else options.positive_class
    settings: dict[str, Any] = {"bins": options.bins, "positive_class": positive}
    if method == "auto":
        calibrator, notes["held_out_brier"] = calibrators.choose(values, labels, **settings)
        if calibrator.method == "none":
            _log.info("These labels show no fault in the confidence, so it is left as it is.")
        return calibrator, rows, notes
    _check_size(method, rows)
    return calibrators.fit(method, values, labels=labels, **settings), rows, notes


def _fit_to_reference(method: str, rows: Predictions, reference: Predictions) -> Fitted:
    _check_size(method, rows)
    for each in (rows, reference):
        if each.form == "confidence":
            raise each.row(0).fault(f"{method} needs 'logits' or 'probs', not a confidence alone.")
    width = int(rows.classes.max())  # A skipped row may have been the widest of one file.
    logits, targets = inputs(rows)[:, :width], inputs(reference)[:, :width]
    rows.refuse(
        np.asarray(jnp.any(jnp.isneginf(logits) & ~jnp.isneginf(targets), axis=1)),
        lambda _: f"a logit masks out an option that {reference.source} has. Mask it in both.",
    )
    agreeing = int(jnp.sum(logits.argmax(axis=1) == targets.argmax(axis=1)))
    if not agreeing and not method.startswith("kl"):
        raise rows.row(0).fault(
            f"neither here nor in any other row does {reference.source} pick the same option, and "
            f"{method} needs rows that agree. Check that both list the options in one order."
        )
    warnings = calibrators.reference_warnings(logits, targets)
    notes = {"agreeing": agreeing, "warnings": warnings}
    if calibrators.METHODS[method].needs == "reference":
        calibrator = calibrators.fit(method, logits, reference=targets)
        warnings += _signs_of_harm(calibrator, logits, rows.labels)
        return calibrator, rows, notes

    if not (labelled := rows.labels != NO_LABEL).any():
        raise UserError(
            f"{rows.source} has no labels. Add 'label' to some 30 rows that you draw at random."
        )
    _refuse_masked_labels(rows, logits)
    calibrator = calibrators.fit(method, logits, labels=jnp.asarray(rows.labels), reference=targets)
    return calibrator, rows, notes | {"labelled": int(labelled.sum())}


def _signs_of_harm(
    calibrator: calibrators.Calibrator, logits: Float[Array, "n classes"], labels: np.ndarray
) -> list[str]:
    """Of a fit that used no labels. Any that the rows do have can check it."""
    both = calibrators.Calibrator("none", {}), calibrator
    method, known = calibrator.method, labels != NO_LABEL
    if known.any():
        before, after = (brier_scores(x, logits[known], labels[known]).mean() for x in both)
        if after > before:
            return [
                f"{method} makes the {known.sum():,} labelled row(s) worse: their Brier score "
                f"rises from {before:.3f} to {after:.3f}. Use `method='auto'`, which fits the "
                "labels."
            ]
    if known.sum() >= _FEW_ROWS:
        return []
    before, after = (mean_confidence(calibrators.apply(each, logits)) for each in both)
    return [
        f"{method} moves mean confidence from {before:.0%} to {after:.0%} on the reference's word "
        f"alone. If the model's accuracy is nearer {before:.0%}, that does harm. Label some 30 "
        "random rows, and use `method='auto'`."
    ]


def _refuse_masked_labels(rows: Predictions, values: Float[Array, "n ..."]) -> None:
    if values.ndim == 2:
        masked = np.isneginf(np.asarray(values)[np.arange(len(rows)), rows.labels])
        rows.refuse(
            masked & (rows.labels != NO_LABEL),
            lambda _: "the label's logit masks it out. Correct the label, or score the row again.",
        )


def _check_size(method: str, rows: Predictions) -> None:
    squared = calibrators.METHODS[method].form in ("matrix", "dirichlet", "decision")
    if squared and rows.classes.max() > MAX_MATRIX_CLASSES:
        raise UserError(
            f"{rows.source} has {rows.classes.max()} classes, over {method}'s limit of "
            f"{MAX_MATRIX_CLASSES}. Use `method='vector'` or temperature."
        )


def _warnings(calibrator: calibrators.Calibrator, rows: Predictions) -> list[str]:
    found = []
    temperature = float(calibrator.params.get("temperature", 1))
    if temperature > 0.99 * MAX_TEMPERATURE:
        found.append("The temperature is at its upper limit: every answer becomes a guess.")
    if temperature < 1.01 / MAX_TEMPERATURE:
        found.append("The temperature is at its lower limit: every answer becomes certain.")
    if len(rows) < _FEW_ROWS:
        doubt = "the fit may not hold on others"
        if calibrator.method == "none":
            doubt = "they can show only a large fault"
        found.append(f"{len(rows)} rows are few: {doubt}.")
    labelled = rows.take(rows.labels != NO_LABEL)
    if rows.form == "confidence":
        return [*found, *chance.of_answers(labelled.labels)]
    return [*found, *chance.of_choices(labelled.values.argmax(axis=1), labelled.labels)]
