"""LitCab: sample, grade, fit one layer on the frozen model, and set it beside its baselines."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from catto_jax.data.readers.open_questions import as_asked, require_answers
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.judge import grader_for
from catto_jax.inference.load import local_model
from catto_jax.inference.settings import GenerateSettings
from catto_jax.methods import output
from catto_jax.methods.litcab.answerer import Answerer
from catto_jax.methods.litcab.answers import Answered, mapped, platt_map
from catto_jax.methods.litcab.baselines import NAMES, Baselines, reference_model
from catto_jax.methods.litcab.fitting import Head, fit_layer
from catto_jax.methods.litcab.settings import FitSettings, LitcabSettings
from catto_jax.methods.questions import chance_warnings, train_and_held_out
from catto_jax.models.litcab import FILE, FittedLayer
from catto_jax.predictions import origins
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.reports import sections
from catto_jax.reports.evaluate import evaluate
from catto_jax.reports.summary import Summary, figures, summarize, with_auroc
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_TITLE = "LitCab and its baselines"
_COLUMNS = ("n", "accuracy", "mean_confidence", "ece", "ece_noise_floor", "top_brier", "auroc")
_METHODS = {"before": "The model's own", "after": "LitCab"} | NAMES
_VALIDATION = 5  # One training question in so many is held out for validation.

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
    reference_model(model, settings)  # A wrong name is refused before the long work.
    with output.output_folder(settings.output_dir, "litcab") as folder:
        answerer = Answerer(model, grader, Store(folder), settings)
        training, groups, counts = answerer.for_fitting(to_fit)
        warnings = chance_warnings(to_fit, training.every_line)
        validation, test = answerer.greedy(to_validate), answerer.greedy(held_out)

        platt = _platt(answerer, training, validation) if settings.platt else None
        # Only these settings are in the layer's key, so another baseline does not fit it again.
        fitting, store = settings.part(FitSettings), Store(folder) / "layer"
        layer, scores = fit_layer(model, groups, validation, platt, fitting, settings.seed, store)
        # Saved before the baselines, which take longer. No result of another layer stays beside it.
        stale = dict.fromkeys(["report.html", "calibrator.json", *(f"{x}.jsonl" for x in _METHODS)])
        output.save(folder, stale)
        epochs = {"validation_brier": scores}
        output.save(folder, {"epochs.json": epochs, FILE: layer, "calibrator.json": platt})

        head, weights = Head.of(model), layer.weights
        after = test.with_confidence(mapped(platt, head.confidences(weights, test.answers)))
        baselines = Baselines(answerer, head, weights, training, validation, test, folder)
        others, left_out = baselines.run()
        predictions = {"before": test.every_line, "after": after} | others

        summaries = {name: _summary(each) for name, each in predictions.items()}
        lines = {name: _in_order(held_out, each) for name, each in predictions.items()}
        output.save(folder, {f"{name}.jsonl": each for name, each in lines.items()})
        notes = [_describe(settings, counts, scores), *answerer.notes, *left_out]
        for note in notes:
            _log.info("%s", note)
        shown = _sections(str(settings.eval_data), summaries)
        summary = {
            "layer": folder and str(folder / FILE),
            "report": output.report(folder, settings, _TITLE, [*notes, *warnings], shown),
            "questions": counts,
            **epochs,
            **{when: figures(summaries[when]) for when in ("before", "after")},
            "baselines": {name: figures(summaries[name]) for name in others},
            "warnings": warnings,
        }
    return LitcabResult(layer, platt, lines.pop("before"), lines.pop("after"), lines, summary)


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


def _platt(answerer: Answerer, *answered: Answered) -> FittedCalibrator:
    """It says that it is for `generate`'s greedy answers with the layer, asked in the same way."""
    use = answerer.settings.part(GenerateSettings, num_samples=1, temperature=0.0, litcab=FILE)
    questions = [question for each in answered for question in each.questions]
    asked = origins.of_questions(answerer.model.identity, use, questions)
    made_by = [own | answerer.grader.origin(q) for own, q in zip(asked, questions, strict=True)]
    return platt_map(*answered, made_by=made_by)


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


def _describe(settings: LitcabSettings, counts: dict[str, int], epochs: list[float]) -> str:
    best = int(np.argmin(epochs))
    kept = f"Epoch {best} of {len(epochs) - 1} was best on validation questions"
    if not best:
        kept += ", so the layer changes nothing: try another `learning_rate`"
    if settings.platt:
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


def _sections(name: str, summaries: dict[str, Summary]) -> Iterator[sections.Section]:
    yield sections.evaluation_section(name, {x: summaries[x] for x in ("before", "after")})
    table = sections.table({_METHODS[method]: each for method, each in summaries.items()}, _COLUMNS)
    note = (
        "Every method but label smoothing, which trains the model, rates the same greedy answers. "
        "An empty answer, or one whose stated confidence cannot be read, counts in accuracy only."
    )
    yield "Beside the baselines", [table, note]
