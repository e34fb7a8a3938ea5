"""Direct confidence alignment: ask, parse, build pairs, train, and ask again."""

import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from catto_jax.data.readers.open_questions import require_answers, some_of
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.methods.dca import asking, results
from catto_jax.methods.dca.pairs import Aligning, aligning_pairs, format_examples
from catto_jax.methods.dca.results import DcaResult
from catto_jax.methods.dca.resuming import Stages, resume
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.dca.soft_targets import SoftTargets
from catto_jax.methods.questions import chance_warnings, train_and_held_out
from catto_jax.methods.stages import SFT_ALONE, output_folder
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store
from catto_jax.training.run import Run
from catto_jax.training.settings import TuningSettings

_LETTERED = "{question}\n{choices}"

_log = logging.getLogger(__name__)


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
    ask = functools.partial(
        asking.ask,
        max_new_tokens=settings.max_new_tokens,
        over_options=settings.over_options,
        seed=settings.seed,
    )
    with output_folder(settings.output_dir, "dca") as folder:
        stages, model, settings = resume(folder, model, training, settings)
        if settings.format_steps:
            model = _teach_format(model, training, stages, settings)
        answers = ask(
            model,
            training,
            _store(folder, "train_answers"),
            num_samples=settings.num_samples,
            temperature=settings.temperature,
        )
        aligning = aligning_pairs(training, answers, align_to=settings.align_to, loss=settings.loss)
        if not aligning.pairs:
            raise results.nothing_to_train_on(answers, aligning.counts, folder)
        _log.info("%s", results.describe(settings, aligning.counts))
        warnings = chance_warnings(training, answers)

        before = ask(model, held_out, _store(folder, "before"))
        run = _align(model, aligning, stages, settings)
        del model  # Its weights make room.
        after = ask(run.model, held_out, _store(folder, "after"))

        predictions = {"train_answers": answers, "before": before, "after": after}
        return results.conclude(run, predictions, aligning, warnings, folder, settings)


def _questions(settings: DcaSettings) -> tuple[list[OpenQuestion], list[OpenQuestion]]:
    training, held_out = train_and_held_out(settings, _LETTERED)
    for question in (*training, *held_out):
        if settings.over_options and not question.options:
            raise UserError(f"{question.where}: `over_options` needs 'choices'. Add them.")
    if settings.align_to == "calibrated":
        require_answers(training, "`align_to='calibrated'`")
    return [*map(asking.with_format, training)], [*map(asking.with_format, held_out)]


def _teach_format(
    model: LanguageModel, questions: Sequence[OpenQuestion], stages: Stages, settings: DcaSettings
) -> LanguageModel:
    asked = some_of(questions, settings.format_steps * settings.batch_size, settings.seed)
    examples = format_examples(model, asked, Store(stages.folder) / "format", settings.seed)
    course = {
        "max_steps": settings.format_steps,
        "warmup_steps": settings.format_steps // 10,
        "learning_rate": settings.format_learning_rate,
        "optimizer": None,  # One from Python brings its own rate, and is for the aligning.
    }
    keywords = settings.keywords(TuningSettings) | SFT_ALONE | course
    return stages.train("format", model, examples, **keywords).model


def _align(model: LanguageModel, aligning: Aligning, stages: Stages, settings: DcaSettings) -> Run:
    keywords = settings.keywords(TuningSettings)
    if settings.loss == "soft_targets":
        of_epochs = math.ceil(settings.num_train_epochs * len(aligning.pairs) / settings.batch_size)
        steps = settings.max_steps or of_epochs
        stage = SoftTargets(aligning.targets, settings.target_spread, steps)
        keywords |= {"max_steps": steps, "dpo_weight": 0.0, "stages": [stage]}
    return stages.train(settings.loss, model, aligning.pairs, **keywords)


def _store(folder: Path | None, name: str) -> Store:
    return Store.beside(folder and folder / f"{name}.jsonl")
