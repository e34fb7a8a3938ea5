"""`evaluate`: predictions to metrics and a report."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from catto_jax.predictions import calibrator_files
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.reading import read_matched, read_predictions
from catto_jax.reports.assessment import assess, breakdown, of_decisions
from catto_jax.reports.estimators import compare_estimators
from catto_jax.reports.intervals import intervals
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Bins = dict[str, list[float]]

_log = logging.getLogger(__name__)


class Evaluation(dict[str, Any]):
    """The metrics by name. `reliability` has each bin's `counts`, `confidence` and `accuracy`."""

    reliability: Bins | None = None  # None without labels.
    _by_label: dict[str, Bins]  # Also any baseline's.

    def plot(self) -> "Figure":
        """Accuracy against confidence, bin by bin, beside any baseline's."""
        from catto_jax.reports import overlays  # Matplotlib is slow to import.

        if not self.reliability:
            raise UserError("These predictions have no labels, so there is no accuracy to plot.")
        return overlays.reliability({"": self._by_label})


@takes(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Evaluation:
    """Accuracy, ECE, the Brier score and the other metrics, with their intervals.

    `predictions` and `compare_to` are what `score` or `generate` returned, other rows of that
    form, or files. `calibrator` may be what `calibrate` returned.

    Returns:
        What the command prints. The figures before a calibrator, or those of `compare_to`, are
        under "baseline", and the paired differences under "difference".
    """
    fitted = calibrator_files.load(settings.calibrator) if settings.calibrator else None
    if settings.report:
        inputs = settings.predictions, settings.compare_to, settings.calibrator
        files.output_file(settings.report, *inputs)
    sets = _read(fitted, settings)
    *_, last = sets.values()
    warnings = _warnings(fitted, last, settings) if fitted else []
    groups = {label: breakdown(each, settings) for label, each in sets.items() if settings.by}
    resampled = settings.resamples and (last.labels != NO_LABEL).any()
    with ThreadPoolExecutor(1) as beside:  # Each half is mostly compiling, which takes one core.
        found = beside.submit(intervals, [*sets.values()][::-1], settings) if resampled else None
        summaries = {label: assess(each, settings) for label, each in sets.items()}

    *baselines, main = summaries.values()
    difference = _difference(main, baselines[0]) if baselines else {}
    for summary, ends in zip(
        [main, *baselines, difference], found.result() if found else (), strict=False
    ):
        summary["intervals"] = {key: ends[key] for key in summary if key in ends}

    main |= of_decisions(last, fitted.decisions(last)) if fitted else {}
    estimators = compare_estimators(last, settings, bool(fitted and fitted.scores))

    if settings.report or settings.figures:
        _draw(settings, summaries, difference, groups, estimators, warnings)
    *others, result = (
        figures(summary) | ({"groups": groups[label]} if groups else {})
        for label, summary in summaries.items()
    )
    if others:
        result |= {"baseline": others[0], "difference": difference}
    if estimators:
        result["estimators"] = estimators
    if warnings:
        result["warnings"] = warnings
    evaluation = Evaluation(result)
    evaluation.reliability = main.get("reliability")
    evaluation._by_label = {k: each.get("reliability", {}) for k, each in summaries.items()}
    return evaluation


def _read(fitted: FittedCalibrator | None, settings: EvaluateSettings) -> dict[str, Predictions]:
    """By label, with any baseline first."""
    source, compare_to = settings.predictions, settings.compare_to
    scores = fitted.scores if fitted else ()  # They are no confidence, so they have no "before".
    if compare_to:
        given, other = read_matched(
            source, compare_to, settings.columns, by=settings.by, scores=scores
        )
        given, other = _aligned(given, other), _aligned(other, given)
        sets = {"baseline": other, "predictions": given}
    else:
        given = read_predictions(source, settings.columns, by=settings.by, scores=scores)
        sets = (
            {"before": given, "after": given} if fitted and not scores else {"predictions": given}
        )
    if fitted:
        sets[list(sets)[-1]] = fitted.calibrated(given, warn_if_fitted_on=True)
    for each in sets.values() if settings.positive_class != NO_LABEL else ():
        each.check_class(settings.positive_class)
    return sets


def _aligned(own: Predictions, other: Predictions) -> Predictions:
    """So that each figure is of the same rows in both: what one leaves out, the other does too.

    A class is right for both models. Whether an answer is right, each must say for itself.
    """
    ungraded = own.ungraded | other.ungraded
    lacking = (own.labels == NO_LABEL) & (other.labels != NO_LABEL) & ~ungraded
    if "confidence" in (own.form, other.form):
        own.refuse(
            lacking, lambda _: f"no label, though {other.source} has one for this id. Add it."
        )
    labels = np.where(ungraded, NO_LABEL, np.where(lacking, other.labels, own.labels))
    in_both = own.has_confidence & other.has_confidence
    return dataclasses.replace(own, labels=labels, has_confidence=in_both, ungraded=ungraded)


def _warnings(fitted: FittedCalibrator, rows: Predictions, settings: EvaluateSettings) -> list[str]:
    found = [mismatch] if (mismatch := fitted.mismatch(rows)) else []  # Logged as it was applied.
    if fitted.calibrator.kind.takes == "probability" and rows.form != "confidence":
        mapped, judged = fitted.calibrator.positive_class, settings.positive_class
        is_binary = mapped is not None and rows.classes.max() == 2
        if not is_binary and judged != (NO_LABEL if mapped is None else mapped):
            what = "the top class" if mapped is None else f"class {mapped}"
            found.append(
                f"{fitted.name} calibrates the probability of {what}, which is not the one judged "
                f"here. Fit it with `positive_class={judged}`."
            )
            _log.warning("%s", found[-1])
    return found


def _difference(main: Summary, baseline: Summary) -> Summary:
    both = [key for key in main if all(isinstance(s.get(key), float) for s in (main, baseline))]
    return {key: main[key] - baseline[key] for key in both if key != "ece_noise_floor"}


def _draw(
    settings: EvaluateSettings,
    summaries: Mapping[str, Summary],
    difference: Summary,
    groups: Mapping[str, Mapping[str, Summary]],
    estimators: Mapping[str, Summary],
    warnings: list[str],
) -> None:
    from catto_jax.reports import page, plots, sections  # Matplotlib is slow to import.

    for kind, by_label in sections.all_figures(summaries).items() if settings.figures else ():
        for label, figure in by_label.items():
            plots.save(figure, files.local_path(settings.figures) / f"{kind}_{label}".rstrip("_"))
    if settings.report:
        shown = [sections.evaluation_section(str(settings.predictions), summaries)]
        if difference:
            shown.append(sections.difference_section(" − ".join([*summaries][::-1]), difference))
        if estimators:
            shown.append(sections.estimators_section(estimators))
        if groups:
            shown.append(sections.breakdown_section(settings.by, groups))
        path, notes = files.local_path(settings.report), _notes(settings, [*summaries][-1])
        page.write_report(
            path, title="Calibration report", notes=[*warnings, *notes], sections=shown
        )


def _notes(settings: EvaluateSettings, label: str) -> Iterator[str]:
    if settings.calibrator:
        yield f"“{label}” is calibrated by {settings.calibrator}."
    if settings.compare_to:
        yield f"“baseline” is {settings.compare_to}, matched by id."
    if settings.positive_class != NO_LABEL:
        yield (
            f"Confidence is the probability of class {settings.positive_class}, and accuracy the "
            "share of rows with that label."
        )
    if settings.bin_midpoints:
        yield "ECE takes each bin's middle as its confidence."
