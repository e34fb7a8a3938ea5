"""`calibrate`: predictions to a calibrator."""

import logging
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax import calibrators
from catto_jax.calibrators.solvers import MAX_TEMPERATURE
from catto_jax.data.readers.python_rows import Data, as_source, second_source
from catto_jax.data.readers.storage import Source
from catto_jax.options import CalibrateOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.predictions.arrays import NO_LABEL, Predictions, match
from catto_jax.predictions.calibrator_files import FittedCalibrator, description_of, inputs
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports import chance
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError

MAX_MATRIX_CLASSES = 100

_FEW_ROWS = 100

_log = logging.getLogger(__name__)


@in_double_precision()
def calibrate(predictions: Data, **keywords: Any) -> FittedCalibrator:
    """Fits a calibrator to the labels, or without them to a base model's predictions.

    Args:
        predictions: What `score` or `generate` returned, other rows of that form, or a file.
        **keywords: The other flags of `catto calibrate`. `reference` may be rows too.

    Returns:
        A calibrator, to `.apply` to other predictions, to `.save`, or to give to `evaluate`.
    """
    source, reference = as_source(predictions, "predictions"), second_source(keywords, "reference")
    options = from_keywords(CalibrateOptions, {"predictions": str(source), **keywords})
    output = files.output_file(options.output, source, reference) if options.output else None
    given = read_predictions(source, options.columns)
    rows = given.with_confidence()
    counts = {"no_confidence": len(given) - len(rows), "ungraded": int(rows.ungraded.sum())}
    method, labelled = options.method, rows.labels != NO_LABEL
    if method == "auto" and options.reference and not labelled.any():
        method = "label_free"
    try:
        if method != "auto" and calibrators.METHODS[method].needs != "labels":
            calibrator, rows, notes = _fit_to_reference(method, rows, reference, options.columns)
        else:
            calibrator, rows, notes = _fit_to_labels(method, rows, options)
    except ValueError as error:
        raise UserError(
            f"{options.predictions}: {error}. Give more rows, or choose another --method."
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
    result |= {"n": len(rows)} | {name: value for name, value in (counts | notes).items() if value}
    name = options.output or "The calibrator"
    fitted = FittedCalibrator(name, calibrator, description_of(rows), notes, result)
    if output:
        fitted.save(output)
    return fitted


Fitted = tuple[calibrators.Calibrator, Predictions, dict[str, Any]]  # With the rows that it used.


def _fit_to_labels(method: str, given: Predictions, options: CalibrateOptions) -> Fitted:
    rows = given.take(given.labels != NO_LABEL)
    if not len(rows):
        raise UserError(
            f"{given.source} has no labels, which {method} needs. Add 'label' (or 'correct'), or "
            "give a base model's predictions with --reference and --method=label_free."
        )
    if options.reference:
        _log.warning("--reference is not used: %s fits the labels. few_labels uses both.", method)
    notes: dict[str, Any] = {"unlabelled": len(given) - len(rows) - int(given.ungraded.sum())}
    values, labels = inputs(rows), jnp.asarray(rows.labels)
    _refuse_masked_labels(rows, values)
    if method == "auto":
        methods = [name for name, kind in calibrators.METHODS.items() if kind.needs == "labels"]
        methods = [name for name in methods if name != "decision" and _can_fit(name, rows)]
        scores = calibrators.cross_validate(methods, values, labels, bins=options.bins)
        method, notes["held_out_brier"] = min(scores, key=scores.__getitem__), scores
    _check_size(method, rows)
    return calibrators.fit(method, values, labels=labels, bins=options.bins), rows, notes


def _fit_to_reference(method: str, rows: Predictions, source: Source, columns: str) -> Fitted:
    if not source:
        raise UserError(f"--method={method} needs --reference, the base model's predictions.")
    _check_size(method, rows)
    rows, reference = match(rows, read_predictions(source, columns, strict=False))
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
    notes = {"agreeing": agreeing, "warnings": calibrators.reference_warnings(logits, targets)}
    if calibrators.METHODS[method].needs == "reference":
        return calibrators.fit(method, logits, reference=targets), rows, notes

    if not (labelled := rows.labels != NO_LABEL).any():
        raise UserError(
            f"{rows.source} has no labels. Add 'label' to some 30 rows that you draw at random, or "
            "use --method=label_free."
        )
    _refuse_masked_labels(rows.take(labelled), logits[labelled])
    calibrator = calibrators.fit(method, logits, labels=jnp.asarray(rows.labels), reference=targets)
    return calibrator, rows, notes | {"labelled": int(labelled.sum())}


def _refuse_masked_labels(rows: Predictions, values: Float[Array, "n ..."]) -> None:
    if values.ndim == 2:
        rows.refuse(
            np.isneginf(np.asarray(values)[np.arange(len(rows)), rows.labels]),
            lambda _: "the label's logit masks it out. Correct the label, or score the row again.",
        )


def _can_fit(method: str, rows: Predictions) -> bool:
    squared = calibrators.METHODS[method].form in ("matrix", "dirichlet", "decision")
    return not squared or rows.classes.max() <= MAX_MATRIX_CLASSES


def _check_size(method: str, rows: Predictions) -> None:
    if not _can_fit(method, rows):
        raise UserError(
            f"{rows.source} has {rows.classes.max()} classes, over {method}'s limit of "
            f"{MAX_MATRIX_CLASSES}. Use --method=vector or temperature."
        )


def _warnings(calibrator: calibrators.Calibrator, rows: Predictions) -> list[str]:
    found = []
    temperature = float(calibrator.params.get("temperature", 1))
    if temperature > 0.99 * MAX_TEMPERATURE:
        found.append("The temperature is at its upper limit: every answer becomes a guess.")
    if temperature < 1.01 / MAX_TEMPERATURE:
        found.append("The temperature is at its lower limit: every answer becomes certain.")
    if len(rows) < _FEW_ROWS:
        found.append(f"{len(rows)} rows are few: the fit may not hold on others.")
    labelled = rows.take(rows.labels != NO_LABEL)
    if rows.form == "confidence":
        return [*found, *chance.of_answers(labelled.labels)]
    return [*found, *chance.of_choices(labelled.values.argmax(axis=1), labelled.labels)]
