"""LitCab: sample, grade, fit one layer on the frozen model, and set it beside its baselines."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from catto_jax.calibrators import Calibrator
from catto_jax.data.readers.open_questions import as_asked, require_answers
from catto_jax.data.records import OpenQuestion
from catto_jax.grading.grader import Grader
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.judge import grader_for
from catto_jax.inference.loading import LanguageModel, open_model
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.inference.settings import GenerateSettings
from catto_jax.methods.litcab import baselines
from catto_jax.methods.litcab.fitting import Group, Head
from catto_jax.methods.litcab.graded_states import Answered, States
from catto_jax.methods.litcab.levels import mapped, platt_map
from catto_jax.methods.litcab.settings import LitcabSettings
from catto_jax.methods.questions import train_and_held_out
from catto_jax.models import litcab as layers
from catto_jax.models.decoder import Decoder
from catto_jax.predictions import chance, origins
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.reports import page, sections
from catto_jax.reports.summary import Summary, figures, summarize, with_auroc
from catto_jax.runtime import files, flag_files, folders
from catto_jax.runtime.errors import UserError

_VALIDATION = 5  # One training question in so many is held out for validation.
_COLUMNS = ("n", "accuracy", "mean_confidence", "ece", "ece_noise_floor", "top_brier", "auroc")
_METHODS = {"before": "The model's own", "after": "LitCab"} | baselines.NAMES
_RESULTS = ("report.html", "calibrator.json", *(f"{name}.jsonl" for name in _METHODS))

_log = logging.getLogger(__name__)


def litcab(options: LitcabSettings) -> dict[str, Any]:
    both = train_and_held_out(options, options)
    train, held_out = (as_asked(each, options, options.shot_data) for each in both)
    grader, model = grader_for(train + held_out, options), open_model(options)
    require_answers([each for each in train + held_out if not grader.can_grade(each)], "grading")
    if options.wants("daca") and options.reference_model:
        baselines.base_model(options)
    with folders.claimed(options.output_dir, "litcab") as folder:
        order = np.random.RandomState(options.seed).permutation(len(train))
        count = math.ceil(len(train) / _VALIDATION)
        checking, fitting = ([train[i] for i in sorted(part)] for part in np.split(order, [count]))
        if not fitting:
            raise UserError(f"{options.train_data} has one question. Give some hundreds.")
        sampled, notes = _sample(model, fitting, options, folder, with_samples=True)
        states = States(Rescorer(model), grader, folder / "states")
        states.prepare(sampled)
        right = np.array([states.is_right(*each) for each in sampled])
        warnings = chance.of_answers(right, np.array([len(q.options) for q, _ in sampled]))
        for warning in warnings:
            _log.warning("Warning: %s", warning)
        training, groups, counts = states.for_fitting(sampled, options.greedy_right_only)
        if counts.get("greedy_wrong") == len(sampled):
            raise UserError(
                f"Nothing is left to train on: none of the {len(sampled)} questions has a right "
                "greedy answer. Give easier ones, or pass `greedy_right_only=False`."
            )
        if not groups:
            raise UserError(
                f"Nothing is left to train on: none of the {counts['no_wrong_sample']} questions "
                "has a wrong sample. Give harder ones, or raise `num_samples` or `temperature`."
            )
        found = [_sample(model, each, options, folder) for each in (checking, held_out)]
        validation, test = (states.greedy(each) for each, _ in found)
        notes += [note for _, more in found for note in more]

        matrix = Decoder(model.spec).bind(model.weights).output_matrix()
        head = Head(model.spec, matrix.astype("float32"))
        platt = platt_map(training, validation) if options.platt else None
        for name in _RESULTS:  # An earlier command's must not stand beside another layer.
            files.remove(folder / name)
        layer, epochs = _layer(head, groups, platt, validation, options, model, folder)
        if platt:
            about = _fitted_on(model, options, grader, fitting)
            FittedCalibrator("platt", platt, about).save(folder / "calibrator.json")
        after = mapped(platt, head.confidences(layer, test.answers))
        methods = {"before": test.every_line, "after": baselines.with_confidence(test, after)}
        context = baselines.Context(
            model, options, folder, grader, head, layer, training, validation, test
        )
        others, left_out = baselines.run(context)
        methods |= others
        for name, lines in methods.items():
            files.write_jsonl(folder / f"{name}.jsonl", _in_order(held_out, lines))

        summaries = {name: _summary(lines) for name, lines in methods.items()}
        notes = [_describe(options, counts, epochs), *notes, *left_out]
        for note in notes:
            _log.info("%s", note)
        _write_report(folder / "report.html", options, [*notes, *warnings], summaries)
    shown = {name: figures(summary) for name, summary in summaries.items()}
    return {
        "layer": str(folder / layers.FILE),
        "report": str(folder / "report.html"),
        "questions": counts,
        "validation_brier": epochs,
        **{when: shown.pop(when) for when in ("before", "after")},
        "baselines": shown,
        "warnings": warnings,
    }


def _sample(
    model: LanguageModel,
    questions: Sequence[OpenQuestion],
    options: LitcabSettings,
    folder: Path,
    with_samples: bool = False,
) -> tuple[list[tuple[OpenQuestion, Responses]], list[str]]:
    """The questions that were answered, and a note of any others."""
    new, journal = options.max_new_tokens, Journal(folder / "samples.journal")
    decodings = {"greedy": Decoding(new)}
    if with_samples:
        decodings["samples"] = sampling(new, options.num_samples, options.temperature)
    responses = respond(
        model, questions, decodings, journal, seed=options.seed, one_line=options.one_line
    )
    return without_skipped(questions, responses)


def _layer(
    head: Head,
    groups: Sequence[Group],
    platt: Calibrator | None,
    validation: Answered,
    options: LitcabSettings,
    model: LanguageModel,
    folder: Path,
) -> tuple[layers.Layer, list[float]]:
    """The epoch with the least Brier score on validation, and each one's score, from epoch 0."""
    path, scores_path = folder / layers.FILE, folder / "epochs.json"
    answers = [*itertools.chain(*groups), *validation.answers]
    settings = ("rank", "loss", "learning_rate", "batch_size", "num_train_epochs", "seed")
    fit = files.digest(
        model.fingerprint,
        [getattr(options, name) for name in settings]
        + ["tied"] * options.tied
        + ([{name: float(x) for name, x in platt.params.items()}] if platt else []),
        [(answer.tokens.tolist(), float(answer.states[0, 0])) for answer in answers],
        validation.correct.tolist(),
    )
    if layers.describe(path).get("fit") == fit and scores_path.exists():
        return layers.load(str(path), model), files.read_json(scores_path)["validation_brier"]
    best = start = layers.new_layer(model.spec.architecture, options.rank, options.seed)
    scores: list[float] = []
    for layer, loss in itertools.chain([(start, 0.0)], head.epochs(start, groups, options)):
        if not math.isfinite(loss):
            raise UserError("The layer's loss is not finite. Lower `learning_rate`.")
        confidence = mapped(platt, head.confidences(layer, validation.answers))
        scores.append(validation.brier(confidence))
        _log.info("Epoch %d: Brier score %.4f on validation.", len(scores) - 1, scores[-1])
        best = layer if np.argmin(scores) == len(scores) - 1 else best
    files.write_json(scores_path, {"format_version": 1, "validation_brier": scores})
    layers.save(path, best, model, fit)
    return best, scores


def _fitted_on(
    model: LanguageModel, options: LitcabSettings, grader: Grader, questions: Sequence[OpenQuestion]
) -> dict[str, Any]:
    """What `generate` would say of greedy answers with the layer, which the map is for."""
    shared = options.recorded().keys() & {*origins.ASKING, *origins.DECODING, "shot_data"}
    flags = {name: getattr(options, name) for name in shared}
    flags |= {"num_samples": 1, "temperature": 0.0, "litcab": options.output_dir}
    tally = origins.Tally()
    found = origins.of_questions(model.identity, GenerateSettings(**flags), questions)
    for question, origin in zip(questions, found, strict=True):
        tally.add(origin | grader.origin(question))
    return tally.summary() | {"form": "confidence"}


def _in_order(questions: Sequence[OpenQuestion], lines: baselines.Lines) -> baselines.Lines:
    by_id = {line["id"]: line for line in lines}
    absent = {"confidence": None, "skipped": "it passes the model's context"}
    return [by_id.get(question.id, {"id": question.id, **absent}) for question in questions]


def _summary(lines: baselines.Lines) -> Summary:
    if not (scored := [line for line in lines if "skipped" not in line]):
        return {"n": 0}
    outcomes = outcomes_of_answers([line for line in scored if "ungraded" not in line])
    ungraded = sum("ungraded" in line for line in scored)
    return with_auroc(summarize(outcomes), outcomes) | ({"ungraded": ungraded} if ungraded else {})


def _describe(options: LitcabSettings, counts: dict[str, int], epochs: list[float]) -> str:
    best = int(np.argmin(epochs))
    kept = f"Epoch {best} of {len(epochs) - 1} was best on validation questions"
    if not best:
        kept += ", so the layer changes nothing: try another `learning_rate`"
    kept += ". Platt scaling follows it" * options.platt
    wrong = (
        f", as were {n:,} with a wrong greedy answer" if (n := counts.get("greedy_wrong")) else ""
    )
    return (
        f"A layer of {f'rank {options.rank}' if options.rank else 'full rank'} on {options.model}, "
        f"fitted to {counts['used']:,} questions; for {counts['with_gold_as_right']:,} of them no "
        f"sample was right, so the gold answer stood in. {counts['no_wrong_sample']:,} more had no "
        f"wrong sample, and were left out{wrong}. {kept}."
    )


def _write_report(
    path: Path, options: LitcabSettings, notes: list[str], summaries: dict[str, Summary]
) -> None:
    table = sections.table({_METHODS[name]: each for name, each in summaries.items()}, _COLUMNS)
    note = (
        "Every method but label smoothing, which trains the model, rates the same greedy answers. "
        "An empty answer, or one whose stated confidence cannot be read, counts in accuracy only."
    )
    page.write_report(
        path,
        title="LitCab and its baselines",
        notes=notes,
        evaluations={options.eval_data: {when: summaries[when] for when in ("before", "after")}},
        runs={},
        more=[("Beside the baselines", [table, note])],
        flags=flag_files.render(options),
    )
