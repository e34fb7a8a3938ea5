"""`calibrate`: predictions to a calibrator. `apply`: one file through it."""

import dataclasses
import logging
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax import calibrators
from catto_jax.calibrators.calibrator import UNCALIBRATED
from catto_jax.calibrators.choosing import better_with_reference
from catto_jax.calibrators.fitting import brier_scores
from catto_jax.calibrators.label_free import mean_confidence
from catto_jax.data.readers.cells import field_name
from catto_jax.predictions import abstention, chance, origins
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.calibrator_files import FittedCalibrator, description_of, inputs, load
from catto_jax.predictions.reading import read_matched, read_predictions
from catto_jax.predictions.settings import AUTO, SCORES, ApplySettings, CalibrateSettings
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes

_FEW_ROWS = 100

_log = logging.getLogger(__name__)


@takes(CalibrateSettings)
@in_double_precision()
def calibrate(settings: CalibrateSettings) -> FittedCalibrator:
    """Fits a calibrator to the labels or, by a method that you name, to a base model.

    `predictions` and `reference` are what `score` or `generate` returned, other rows of that form,
    or files.

    Returns:
        A calibrator, to `.apply` to other predictions, to `.save`, or to give to `evaluate`.
    """
    source, reference = settings.predictions, settings.reference
    output = files.output_file(settings.output, source, reference) if settings.output else None
    scores = [*dict.fromkeys(map(field_name, settings.scores))]
    if reference:
        given, base = read_matched(source, reference, settings.columns)
    else:
        given, base = read_predictions(source, settings.columns, scores=scores), None
    if origins.ESTIMATOR in (asked := given.origins.get("asked", {})):
        first = origins.estimators(asked)[0]
        if "confidence" in scores:
            raise UserError(f"In `scores`, name the estimator, {first}, in place of confidence.")
        if settings.method == AUTO and not (scores or reference or "calibrator" in asked):
            # An estimator's confidence is no probability, so `auto` has nothing to leave as it is.
            if others := origins.estimators(asked)[1:]:
                _log.info("It reads %s. `scores=%r` adds more.", first, f"{first},{others[0]}")
            settings = dataclasses.replace(settings, scores=(scores := [first]))
            given = read_predictions(source, settings.columns, scores=scores)
    rows = given.with_confidence()
    counts = {"no_confidence": len(given) - len(rows), "ungraded": int(rows.ungraded.sum())}
    try:
        fit = _fit_with_threshold if settings.target_accuracy else _fit
        calibrator, rows, notes = fit(rows, base, settings)
    except ValueError as error:
        raise UserError(
            f"{settings.predictions}: {error}. Give more rows, or choose another `method`."
        ) from None

    notes["warnings"] = [*notes.get("warnings", ()), *_warnings(calibrator, rows)]
    for warning in notes["warnings"]:
        _log.warning("Warning: %s", warning)
    counts |= {"skipped": len(rows.skipped), "missing_options": int(rows.bounded.sum())}
    result: dict[str, Any] = {
        "output": output and str(output),
        "method": calibrator.method,
        "params": calibrator.scalars,
    }
    if scores:
        result["weights"] = dict(zip(scores, calibrator.params["weights"].tolist(), strict=True))
    if calibrator.positive_class is not None:
        result["positive_class"] = calibrator.positive_class
    result |= {"n": len(rows)} | {name: value for name, value in (counts | notes).items() if value}
    name = settings.output or "The calibrator"
    fitted_on = description_of(rows) | ({"scores": scores} if scores else {})
    fitted = FittedCalibrator(name, calibrator, fitted_on, notes, result)
    if output:
        fitted.save(output)
    return fitted


def apply(settings: ApplySettings) -> dict[str, Any]:
    output = files.output_file(settings.output, settings.predictions, settings.calibrator)
    lines, summary = load(settings.calibrator).streamed(settings)
    files.write_jsonl(output, lines)
    return {"output": str(output)} | summary


Fitted = tuple[calibrators.Calibrator, Predictions, dict[str, Any]]  # With the rows that it used.


def _fit_with_threshold(
    rows: Predictions, reference: Predictions | None, settings: CalibrateSettings
) -> Fitted:
    """A fit that can reorder the rows would void the guarantee on them, so it gets only half."""
    calibrator, used, notes = _fit(rows, reference, settings)
    held, kind = rows.labels != NO_LABEL, calibrator.kind
    has_one_value = rows.form == "confidence" and len(settings.scores) < 2
    if kind.needs_labels and not kind.makes_sets and not (kind.keeps_order and has_one_value):
        held[np.random.RandomState(0).permutation(np.flatnonzero(held))[::2]] = False
        rest = dataclasses.replace(rows, labels=np.where(held, NO_LABEL, rows.labels))
        calibrator, _, again = _fit(rest, reference, settings)
        notes |= {name: value for name, value in again.items() if name != "unlabelled"}
    fitted = FittedCalibrator("", calibrator, description_of(rows) | {"scores": settings.scores})
    calibrated = fitted.calibrated(rows.take(held)) if held.any() else None
    if not calibrated or not (rule := abstention.rule_for(calibrated, settings, NO_LABEL)):
        best = calibrated and abstention.highest_target(calibrated, settings)
        half = "" if held.sum() == np.sum(rows.labels != NO_LABEL) else " that the fit left unseen"
        raise UserError(
            f"{rows.source}: {held.sum():,} labelled row(s){half} cannot show an accuracy of "
            f"{settings.target_accuracy:g} above any threshold, with "
            f"{1 - settings.failure_rate:.0%} confidence. "
            + (f"They show `target_accuracy={best:g}`. " if best else "")
            + "For more, label more rows, or use a confidence that ranks them better."
        )
    return calibrator, used, notes | {"abstention": rule | {"failure_rate": settings.failure_rate}}


def _fit(rows: Predictions, reference: Predictions | None, settings: CalibrateSettings) -> Fitted:
    method = SCORES if settings.scores else settings.method
    kind = calibrators.METHODS.get(method)
    if settings.positive_class != NO_LABEL:
        rows.check_class(settings.positive_class)
        if kind and kind.takes != "probability":
            _log.warning("`positive_class` is not used: %s treats all classes alike.", method)
    if kind and rows.classes.max() > kind.max_classes:
        raise UserError(
            f"{rows.source} has {rows.classes.max()} classes, over {method}'s limit of "
            f"{kind.max_classes}. Use `method='vector'` or temperature."
        )
    if kind and kind.needs_reference:
        if reference is None:
            raise UserError(f"`method={method!r}` needs `reference`, the base model's predictions.")
        return _fit_to_reference(method, rows, reference, settings)
    calibrator, labelled, notes = _fit_to_labels(method, rows, settings)
    if reference is None:
        return calibrator, labelled, notes
    can_improve = method == AUTO and "confidence" not in (rows.form, reference.form)
    if can_improve and (better := better_with_reference(calibrator, len(labelled), len(rows))):
        return _fit_to_reference(better, rows, reference, settings)
    _log.warning("`reference` is not used: the labels alone give %s.", calibrator.method)
    return calibrator, labelled, notes


def _keywords(settings: CalibrateSettings) -> dict[str, Any]:
    """Those that `calibrators.fit` and `choose` share."""
    positive = None if settings.positive_class == NO_LABEL else settings.positive_class
    return {"bins": settings.bins, "positive_class": positive}


def _fit_to_labels(method: str, given: Predictions, settings: CalibrateSettings) -> Fitted:
    needs_labels = method == AUTO or calibrators.METHODS[method].needs_labels
    rows = given.take(given.labels != NO_LABEL) if needs_labels else given
    if not len(rows) and given.form == "confidence":
        raise UserError(
            f"{given.source} has no labels. Say of some random rows whether they are 'correct', or "
            "name the field that does, as in `columns='correct=verdict'`."
        )
    if not len(rows):
        raise UserError(
            f"{given.source} has no labels, which {method} needs. Add 'label' to "
            "some 30 rows that you draw at random. Or ask for `method='label_free'` or daca, with "
            "a base model's predictions as `reference`: those can make a calibrated model worse."
        )
    notes: dict[str, Any] = {
        "unlabelled": int(np.sum((given.labels == NO_LABEL) & ~given.ungraded))
    }
    values, labels = inputs(rows, bool(settings.scores)), jnp.asarray(rows.labels)
    _refuse_masked_labels(rows, values)
    if method != AUTO:
        keywords: dict[str, Any] = _keywords(settings) | {"coverage": settings.coverage}
        return calibrators.fit(method, values, labels=labels, **keywords), rows, notes
    calibrator, notes["held_out_brier"] = calibrators.choose(values, labels, **_keywords(settings))
    if calibrator.kind.is_identity:
        _log.info("These labels show no fault in the confidence, so it is left as it is.")
    return calibrator, rows, notes


def _fit_to_reference(
    method: str, rows: Predictions, reference: Predictions, settings: CalibrateSettings
) -> Fitted:
    kind = calibrators.METHODS[method]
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
    if not agreeing and kind.needs_agreement:
        raise rows.row(0).fault(
            f"neither here nor in any other row does {reference.source} pick the same option, and "
            f"{method} needs rows that agree. Check that both list the options in one order."
        )
    warnings = calibrators.reference_warnings(logits, targets)
    notes: dict[str, Any] = {"agreeing": agreeing, "warnings": warnings}
    if kind.needs_labels:
        if not (labelled := int(np.sum(rows.labels != NO_LABEL))):
            raise UserError(
                f"{rows.source} has no labels. Add 'label' to some 30 rows that you draw at random."
            )
        _refuse_masked_labels(rows, logits)
        notes["labelled"] = labelled
    labels, keywords = jnp.asarray(rows.labels), _keywords(settings)
    calibrator = calibrators.fit(method, logits, labels=labels, reference=targets, **keywords)
    if not kind.needs_labels:
        warnings += _signs_of_harm(calibrator, logits, rows.labels)
    return calibrator, rows, notes


def _signs_of_harm(
    calibrator: calibrators.Calibrator, logits: Float[Array, "n classes"], labels: np.ndarray
) -> list[str]:
    """Of a fit that used no labels. Any that the rows do have can check it."""
    both = UNCALIBRATED, calibrator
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
    if rows.form != "confidence":
        masked = np.isneginf(np.asarray(values)[np.arange(len(rows)), rows.labels])
        rows.refuse(
            masked & (rows.labels != NO_LABEL),
            lambda _: "the label's logit masks it out. Correct the label, or score the row again.",
        )


def _warnings(calibrator: calibrators.Calibrator, rows: Predictions) -> list[str]:
    found = calibrator.kind.warnings(calibrator.params)
    if len(rows) < _FEW_ROWS:
        doubt = "the fit may not hold on others"
        if calibrator.kind.is_identity:
            doubt = "they can show only a large fault"
        found = [*found, f"{len(rows)} rows are few: {doubt}."]
    labelled = rows.take(rows.labels != NO_LABEL)
    if rows.form == "confidence":
        return [*found, *chance.of_answers(labelled.labels)]
    return [*found, *chance.of_choices(labelled.values.argmax(axis=1), labelled.labels)]
