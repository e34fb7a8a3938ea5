"""Direct confidence alignment: ask, parse, build pairs, train, and ask again."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from catto_jax.data.readers.open_questions import require_answers, some_of
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.methods import output
from catto_jax.methods.dca import alignment
from catto_jax.methods.dca.asking import ask, with_format
from catto_jax.methods.dca.pairs import aligning_pairs, format_examples
from catto_jax.methods.dca.resuming import resume, train_as_begun
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.dca.soft_targets import SoftTargets
from catto_jax.methods.questions import chance_warnings, train_and_held_out
from catto_jax.methods.stages import SFT_ALONE
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.reports.summary import figures
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store
from catto_jax.training.settings import TuningSettings

_LETTERED = "{question}\n{choices}"
_TITLE = "Stated and internal confidence (DCA)"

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


@takes(DcaSettings)
def dca(settings: DcaSettings) -> DcaResult:
    """Trains a copy of the model to state the probability that it gives its own answer.

    It takes values as `train` does. With `output_dir` each stage is stored there, and the same
    call resumes. Without, nothing is written.

    Returns:
        The trained `.model`, and the held-out predictions `.before` and `.after`.
    """
    training, held_out = _questions(settings)
    model = local_model(settings).open()
    with output.output_folder(settings.output_dir, "dca") as folder:
        store = Store(folder) / "answers"
        if folder:
            model, settings = resume(folder, model, training, settings)
        if settings.format_steps:
            model = _teach_format(model, training, folder, settings)
        answers = ask(model, training, store, settings, settings.temperature)
        pairs, targets, counts, platt = aligning_pairs(model, training, answers, settings)
        if not pairs:
            output.save(folder, {"train_answers.jsonl": answers})  # For the user to read.
            raise _nothing_to_train_on(answers, counts)
        _log.info("%s", note := _describe(settings, counts))
        warnings = chance_warnings(training, answers)

        before = ask(model, held_out, store, settings)
        run = train_as_begun(model, pairs, folder, settings.loss, **_aligning(targets, settings))
        del model  # Its weights make room.
        after = ask(run.model, held_out, store, settings)

        lines = {"before": before, "after": after}
        summaries = {when: alignment.summarize_stated(each) for when, each in lines.items()}
        warnings += output.warn(
            text for each in lines.items() for text in alignment.warnings(*each)
        )
        output.save(folder, {f"{when}.jsonl": each for when, each in lines.items()})
        output.save(folder, {"train_answers.jsonl": answers, "calibrator.json": platt})
        sections = alignment.sections_of(lines, summaries, run.history)
        summary = {
            "model": run.summary["model"],
            "report": output.report(folder, settings, _TITLE, [note, *warnings], sections),
            "pairs": counts,
            **{when: figures(each) for when, each in summaries.items()},
            "warnings": warnings,
        }
    return DcaResult(run.model, before, after, answers, platt, run.history, summary)


def _questions(settings: DcaSettings) -> tuple[list[OpenQuestion], list[OpenQuestion]]:
    training, held_out = train_and_held_out(settings, _LETTERED)
    for question in (*training, *held_out):
        if settings.over_options and not question.options:
            raise UserError(f"{question.where}: `over_options` needs 'choices'. Add them.")
    if settings.align_to == "calibrated":
        require_answers(training, "`align_to='calibrated'`")
    return [*map(with_format, training)], [*map(with_format, held_out)]


def _teach_format(
    model: LanguageModel, training: list[OpenQuestion], folder: Path | None, settings: DcaSettings
) -> LanguageModel:
    asked = some_of(training, settings.format_steps * settings.batch_size, settings.seed)
    examples = format_examples(model, asked, Store(folder) / "format", settings.seed)
    course = {
        "max_steps": settings.format_steps,
        "warmup_steps": settings.format_steps // 10,
        "learning_rate": settings.format_learning_rate,
        "optimizer": None,  # One from Python brings its own rate, and is for the aligning.
    }
    keywords = settings.keywords(TuningSettings) | SFT_ALONE | course
    return train_as_begun(model, examples, folder, "format", **keywords).model


def _aligning(targets: Sequence[float], settings: DcaSettings) -> dict[str, Any]:
    """The keywords of `train`, for pairs with those targets."""
    keywords = settings.keywords(TuningSettings)
    if settings.loss == "soft_targets":
        of_epochs = math.ceil(settings.num_train_epochs * len(targets) / settings.batch_size)
        stage = SoftTargets(targets, settings.target_spread, settings.max_steps or of_epochs)
        keywords |= {"max_steps": stage.steps, "dpo_weight": 0.0, "stages": [stage]}
    return keywords


def _describe(settings: DcaSettings, counts: dict[str, int]) -> str:
    steps = settings.format_steps
    taught = f", after {steps} updates on the format" if steps else ""
    return (
        f"{settings.model}{taught}: {counts['used']:,} pairs align its stated confidence to its "
        f"{settings.align_to} one, by the loss {settings.loss}. Left out: {counts['unread']:,} "
        f"response(s) that could not be read, {counts['already_equal']:,} whose number was right "
        f"already, and {counts['skipped']:,} question(s) that pass the model's context."
    )


def _nothing_to_train_on(answers: Sequence[Line], counts: dict[str, int]) -> UserError:
    example = next(line["text"] for line in answers if "text" in line)
    return UserError(
        f"Nothing is left to train on: {counts['unread']} response(s) do not give an answer "
        f"and then 'Probability: X%', and {counts['already_equal']} state their own confidence "
        f"already. One reads {example[:100]!r}. Teach the format first with `format_steps=50`, "
        "or raise `max_new_tokens`."
    )
