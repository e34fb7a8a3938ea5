"""What `litcab` returns, and the files and the report that it leaves."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from catto_jax.data.records import OpenQuestion
from catto_jax.methods.litcab.baselines import NAMES
from catto_jax.methods.litcab.settings import LitcabSettings
from catto_jax.models.litcab import FILE, FittedLayer
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.reports import page, sections
from catto_jax.reports.evaluate import evaluate
from catto_jax.reports.summary import Summary, figures, summarize, with_auroc
from catto_jax.runtime import files, flag_files

_COLUMNS = ("n", "accuracy", "mean_confidence", "ece", "ece_noise_floor", "top_brier", "auroc")
_METHODS = {"before": "The model's own", "after": "LitCab"} | NAMES

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class LitcabResult:
    """What `catto.litcab` returns.

    Attributes:
        layer: For the `litcab` of `generate`, `score` and `claims`, or to `.save`.
        calibrator: With `platt`, the map that follows the layer: for `generate`'s `calibrator`.
        before: The greedy answer to each held-out question, with the model's own confidence.
        after: The same answers, with the confidence of the layer and the calibrator.
        baselines: By name, the predictions of each that ran.
        summary: What `catto litcab` prints.
    """

    layer: FittedLayer
    calibrator: FittedCalibrator | None
    before: list[Line]
    after: list[Line]
    baselines: dict[str, list[Line]]
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"LitcabResult(model={self.layer.model!r}, baselines={[*self.baselines]})"

    def plot(self) -> Figure:
        """Accuracy against confidence with the layer. The model's own is the baseline."""
        return evaluate(self.after, compare_to=self.before, resamples=0).plot()


class Fit(NamedTuple):
    layer: FittedLayer
    platt: FittedCalibrator | None
    validation_brier: list[float]  # From epoch 0.
    counts: dict[str, int]  # Of the training questions, by their use.

    def save(self, folder: Path) -> None:
        """Before the baselines, which take longer. No result of another layer stays beside it."""
        for name in ("report.html", "calibrator.json", *(f"{each}.jsonl" for each in _METHODS)):
            files.remove(folder / name)
        epochs = {"format_version": 1, "validation_brier": self.validation_brier}
        files.write_json(folder / "epochs.json", epochs)
        self.layer.save(folder / FILE)
        if self.platt:
            self.platt.save(folder / "calibrator.json")


def conclude(
    fit: Fit,
    held_out: Sequence[OpenQuestion],
    predictions: Mapping[str, list[Line]],
    notes: Sequence[str],
    warnings: list[str],
    folder: Path | None,
    settings: LitcabSettings,
) -> LitcabResult:
    """`predictions` are by the name of their file: "before", "after" or a baseline's."""
    lines = {name: _in_order(held_out, each) for name, each in predictions.items()}
    summaries = {name: _summary(each) for name, each in predictions.items()}
    notes = [_describe(fit, settings), *notes]
    for note in notes:
        _log.info("%s", note)
    if folder:
        for name, each in lines.items():
            files.write_jsonl(folder / f"{name}.jsonl", each)
        _write_report(folder / "report.html", settings, [*notes, *warnings], summaries)
    shown = {name: figures(each) for name, each in summaries.items()}
    summary = {
        "layer": folder and str(folder / FILE),
        "report": folder and str(folder / "report.html"),
        "questions": fit.counts,
        "validation_brier": fit.validation_brier,
        **{when: shown.pop(when) for when in ("before", "after")},
        "baselines": shown,
        "warnings": warnings,
    }
    before, after = lines.pop("before"), lines.pop("after")
    return LitcabResult(fit.layer, fit.platt, before, after, lines, summary)


def _in_order(questions: Sequence[OpenQuestion], lines: list[Line]) -> list[Line]:
    by_id = {line["id"]: line for line in lines}
    absent = {"confidence": None, "skipped": "it passes the model's context"}
    return [by_id.get(question.id, {"id": question.id, **absent}) for question in questions]


def _summary(lines: list[Line]) -> Summary:
    if not (scored := [line for line in lines if "skipped" not in line]):
        return {"n": 0}
    outcomes = outcomes_of_answers([line for line in scored if "ungraded" not in line])
    ungraded = sum("ungraded" in line for line in scored)
    return with_auroc(summarize(outcomes), outcomes) | ({"ungraded": ungraded} if ungraded else {})


def _describe(fit: Fit, settings: LitcabSettings) -> str:
    counts, epochs = fit.counts, fit.validation_brier
    best = int(np.argmin(epochs))
    kept = f"Epoch {best} of {len(epochs) - 1} was best on validation questions"
    if not best:
        kept += ", so the layer changes nothing: try another `learning_rate`"
    if fit.platt:
        kept += ". Platt scaling follows it"
    left_out = counts.get("greedy_wrong")
    wrong = f", as were {left_out:,} with a wrong greedy answer" if left_out else ""
    rank = f"rank {settings.rank}" if settings.rank else "full rank"
    return (
        f"A layer of {rank} on {settings.model}, "
        f"fitted to {counts['used']:,} questions; for {counts['with_gold_as_right']:,} of them no "
        f"sample was right, so the gold answer stood in. {counts['no_wrong_sample']:,} more had no "
        f"wrong sample, and were left out{wrong}. {kept}."
    )


def _write_report(
    path: Path, settings: LitcabSettings, notes: list[str], summaries: dict[str, Summary]
) -> None:
    table = sections.table({_METHODS[name]: each for name, each in summaries.items()}, _COLUMNS)
    note = (
        "Every method but label smoothing, which trains the model, rates the same greedy answers. "
        "An empty answer, or one whose stated confidence cannot be read, counts in accuracy only."
    )
    compared = {when: summaries[when] for when in ("before", "after")}
    page.write_report(
        path,
        title="LitCab and its baselines",
        notes=notes,
        evaluations={str(settings.eval_data): compared},
        runs={},
        more=[("Beside the baselines", [table, note])],
        flags=flag_files.render(settings),
    )
