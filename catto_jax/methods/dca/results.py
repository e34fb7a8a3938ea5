"""What `dca` returns, and the files and the report that it leaves."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.dca import alignment
from catto_jax.methods.dca.pairs import Aligning
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.reports import page, sections
from catto_jax.reports.summary import figures
from catto_jax.runtime import files, flag_files
from catto_jax.runtime.errors import UserError
from catto_jax.training.run import Run

_LOSSES = {"dpo": "DPO", "soft_targets": "Soft targets"}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class DcaResult:
    """What `catto.dca` returns.

    Attributes:
        model: The trained model.
        before: The held-out answers before the aligning, and after any training on the format.
            A row's `verbalized` is the stated confidence, and its `confidence` the internal one.
        after: Likewise, of the trained model.
        train_answers: Likewise, the samples that the pairs were made from.
        calibrator: With `align_to='calibrated'`, the map from internal confidence to the target.
        history: A dict for each update of the aligning.
        summary: What `catto dca` prints.
    """

    model: LanguageModel
    before: list[Line]
    after: list[Line]
    train_answers: list[Line]
    calibrator: FittedCalibrator | None
    history: list[dict[str, Any]]
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"DcaResult(model={self.model.name!r}, pairs={self.summary['pairs']['used']})"

    def plot(self) -> Figure:
        """Stated against internal confidence on the held-out questions, before and after."""
        return alignment.before_and_after(self.before, self.after)


def conclude(
    run: Run,
    predictions: Mapping[str, list[Line]],
    aligning: Aligning,
    warnings: Sequence[str],
    folder: Path | None,
    settings: DcaSettings,
) -> DcaResult:
    """`predictions` are by the name of their file, and of their attribute."""
    held_out = {when: predictions[when] for when in ("before", "after")}
    summaries = {when: alignment.summarize_stated(lines) for when, lines in held_out.items()}
    of_stated = [text for each in held_out.items() for text in alignment.warnings(*each)]
    for warning in of_stated:
        _log.warning("Warning: %s", warning)
    warnings = [*warnings, *of_stated]
    if folder:
        for name, lines in predictions.items():
            files.write_jsonl(folder / f"{name}.jsonl", lines)
        files.remove(folder / "calibrator.json")
        if aligning.calibrator:
            aligning.calibrator.save(folder / "calibrator.json")
        page.write_report(
            folder / "report.html",
            title="Stated and internal confidence (DCA)",
            notes=[describe(settings, aligning.counts), *warnings],
            evaluations={},
            runs={},
            more=[
                *alignment.sections_of(held_out, summaries),
                sections.training_section({_LOSSES[settings.loss]: run.history}),
            ],
            flags=flag_files.render(settings),
        )
    summary = {
        "model": run.summary["model"],
        "report": folder and str(folder / "report.html"),
        "pairs": aligning.counts,
        **{when: figures(each) for when, each in summaries.items()},
        "warnings": warnings,
    }
    return DcaResult(
        run.model,
        **predictions,
        calibrator=aligning.calibrator,
        history=run.history,
        summary=summary,
    )


def describe(settings: DcaSettings, counts: Mapping[str, int]) -> str:
    steps = settings.format_steps
    taught = f", after {steps} updates on the format" if steps else ""
    return (
        f"{settings.model}{taught}: {counts['used']:,} pairs align its stated confidence to its "
        f"{settings.align_to} one. Left out: {counts['unread']:,} response(s) that could not be "
        f"read, {counts['already_equal']:,} whose number was right already, and "
        f"{counts['skipped']:,} question(s) that pass the model's context."
    )


def nothing_to_train_on(
    answers: Sequence[Line], counts: Mapping[str, int], folder: Path | None
) -> UserError:
    """The answers are left in the folder, for the user to read."""
    if folder:
        files.write_jsonl(folder / "train_answers.jsonl", answers)
    example = next(line["text"] for line in answers if "text" in line)
    return UserError(
        f"Nothing is left to train on: {counts['unread']} response(s) do not give an answer "
        f"and then 'Probability: X%', and {counts['already_equal']} state their own confidence "
        f"already. One reads {example[:100]!r}. Teach the format first with `format_steps=50`, "
        "or raise `max_new_tokens`."
    )
