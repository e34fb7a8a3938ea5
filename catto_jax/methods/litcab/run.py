"""LitCab: sample, grade, fit one layer on the frozen model, and set it beside its baselines."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from catto_jax.data.readers.open_questions import as_asked, require_answers
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.judge import grader_for
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.settings import GenerateSettings, ModelSettings
from catto_jax.methods.litcab import baselines, results
from catto_jax.methods.litcab.answerer import Answerer
from catto_jax.methods.litcab.best_epoch import fit_layer
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Splits, States
from catto_jax.methods.litcab.levels import mapped, platt_map
from catto_jax.methods.litcab.results import Fit, LitcabResult
from catto_jax.methods.litcab.settings import FitSettings, LitcabSettings
from catto_jax.methods.questions import chance_warnings, train_and_held_out
from catto_jax.methods.stages import output_folder
from catto_jax.models.litcab import FILE, Layer
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_VALIDATION = 5  # One training question in so many is held out for validation.


@takes(LitcabSettings)
def litcab(settings: LitcabSettings) -> LitcabResult:
    """Fits a layer that gives a frozen model's right answers more confidence than its wrong ones.

    It takes values as `generate` does, and `reference_model` may be loaded too. With `output_dir`
    each stage is stored there, and the same call resumes. Without, nothing is written.

    Returns:
        The `.layer`, and the held-out predictions `.before`, `.after` and of the `.baselines`.
    """
    to_fit, to_validate, held_out = _questions(settings)
    questions = [*to_fit, *to_validate, *held_out]
    grader, model = grader_for(questions, settings), local_model(settings).open()
    require_answers([each for each in questions if not grader.can_grade(each)], "grading")
    _reference_model(model, settings)  # A wrong name is refused before the long work.
    with output_folder(settings.output_dir, "litcab") as folder:
        store = Store(folder)
        answerer = Answerer(
            model, grader, store, settings.max_new_tokens, settings.one_line, settings.seed
        )
        states = States(Rescorer(model), grader, store / "states")
        sampled = answerer.answer(to_fit, settings.num_samples, settings.temperature)
        training, groups, counts = states.for_fitting(sampled, settings.greedy_right_only)
        warnings = chance_warnings(to_fit, training.every_line)
        validation, test = (states.greedy(answerer.answer(x)) for x in (to_validate, held_out))
        splits = Splits(training, validation, test)

        platt = _platt(answerer, splits, settings) if settings.platt else None
        fitting = settings.part(FitSettings)
        layer, scores = fit_layer(
            model, groups, validation, platt, fitting, settings.seed, store / "layer"
        )
        fit = Fit(layer, platt, scores, counts)
        if folder:
            fit.save(folder)

        head = Head.of(model)
        after = test.with_confidence(mapped(platt, head.confidences(layer.weights, test.answers)))
        others, left_out = _baselines(answerer, head, layer.weights, splits, folder, settings)
        predictions = {"before": test.every_line, "after": after} | others
        notes = [*answerer.notes, *left_out]
        return results.conclude(fit, held_out, predictions, notes, warnings, folder, settings)


def _questions(
    settings: LitcabSettings,
) -> tuple[list[OpenQuestion], list[OpenQuestion], list[OpenQuestion]]:
    """Those to fit to, those that pick the epoch, and the held-out ones, as they are asked."""
    both = train_and_held_out(settings)
    training, held_out = (as_asked(each, settings, settings.shot_data) for each in both)
    if len(training) == 1:
        raise UserError(f"{settings.train_data} has one question. Give some hundreds.")
    order = np.random.RandomState(settings.seed).permutation(len(training))
    parts = np.split(order, [math.ceil(len(training) / _VALIDATION)])
    to_validate, to_fit = ([training[i] for i in sorted(part)] for part in parts)
    return to_fit, to_validate, held_out


def _platt(answerer: Answerer, splits: Splits, settings: LitcabSettings) -> FittedCalibrator:
    """It says that it is for `generate`'s greedy answers with the layer, asked in the same way."""
    use = settings.part(GenerateSettings, num_samples=1, temperature=0.0, litcab=FILE)
    questions = [*splits.training.questions, *splits.validation.questions]
    asked = zip(
        origins.of_questions(answerer.model.identity, use, questions), questions, strict=True
    )
    made_by = [origin | answerer.grader.origin(question) for origin, question in asked]
    return platt_map(splits.training, splits.validation, made_by=made_by)


def _baselines(
    answerer: Answerer,
    head: Head,
    layer: Layer,
    splits: Splits,
    folder: Path | None,
    settings: LitcabSettings,
) -> tuple[baselines.ByName, list[str]]:
    model, store = answerer.model, Store(folder) / "baselines"
    table: dict[str, Callable[[], baselines.ByName]] = {
        "temperature": lambda: baselines.temperature(head, layer, splits),
        "platt": lambda: baselines.platt(splits),
        "p_ik": lambda: baselines.p_ik(splits),
        "self_consistency": lambda: baselines.self_consistency(answerer, splits.test),
        "elicitation": lambda: baselines.elicitation(
            model, splits.test, store, one_line=settings.one_line, seed=settings.seed
        ),
        "daca": lambda: baselines.daca(model, _reference_model(model, settings), splits, store),
        "label_smoothing": lambda: baselines.label_smoothing(
            answerer, splits, folder, batch_size=settings.batch_size
        ),
    }
    return baselines.run({name: each for name, each in table.items() if settings.wants(name)})


def _reference_model(model: LanguageModel, settings: LitcabSettings) -> LanguageModel | None:
    """Computed as `model` is. Weights that it reads from files are freed with it."""
    if not (settings.reference_model and settings.wants("daca")):
        return None
    own = model.settings.part(ModelSettings, model=settings.reference_model, tokenizer="")
    return local_model(own).open()
