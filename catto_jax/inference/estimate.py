"""`estimate`: a confidence for answers that another system wrote."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from catto_jax.data.readers.answered import AnsweredRow, read_answered
from catto_jax.data.readers.cells import by_field_name, field_name
from catto_jax.data.readers.open_questions import as_asked
from catto_jax.data.records import OpenQuestion
from catto_jax.grading.grader import Grader
from catto_jax.inference.answering import count_noted
from catto_jax.inference.estimation import Estimation, as_the_calibrator_asks
from catto_jax.inference.judge import grader_for
from catto_jax.inference.predict import calibrated
from catto_jax.inference.settings import EstimateSettings
from catto_jax.inference.supplies import Supplies
from catto_jax.predictions import calibrator_files, origins
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.reading import SEEN_FIELD
from catto_jax.predictions.returned import Line, Lines
from catto_jax.reports.summary import figures, summarize
from catto_jax.reports.tables import as_csv
from catto_jax.runtime import files
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_CSV = ".csv"
_NO_MODEL = "none"  # In an origin.
_NOTES = {"no_confidence": "have no confidence", "ungraded": "could not be graded"}
_WRITTEN = {"text", "answer", "confidence", "scores", "skipped", "abstain", *_NOTES}
_WRITTEN |= {origins.FIELD, SEEN_FIELD}

_log = logging.getLogger(__name__)


@takes(EstimateSettings)
def estimate(settings: EstimateSettings) -> Lines:
    """A confidence for each answer that another system wrote.

    A row has the answer's `text`. It may have the `question`, other `samples` of the same system,
    the tokens' `logprobs`, and right `answers` or a verdict, `correct`. `estimator` may be a
    `catto.Estimator` or a list, and `similarity` a function of a question and two answers.

    Returns:
        A dict for each row, in order, which `evaluate` and `calibrate` take. With a `calibrator`
        that was given a target accuracy, each says whether to `abstain`.
    """
    inputs = settings.data, settings.shot_data, settings.calibrator
    calibrator = calibrator_files.load(settings.calibrator) if settings.calibrator else None
    output = files.output_file(settings.output, *inputs, table=_CSV) if settings.output else None
    settings = as_the_calibrator_asks(settings, calibrator)
    rows = read_answered(settings.data, settings, bool(settings.model))
    questions = as_asked([row.question for row in rows], settings, settings.shot_data)
    grader, store = grader_for(questions, settings), Store.beside(output)

    fitted = calibrator.asked if calibrator else {}
    supplies = Supplies.of(settings, rows, fitted)
    estimation = Estimation.of(settings, grader, fitted, supplies.at_hand)
    supplies = supplies.checked(estimation)
    model, earlier = supplies.model, _origin(rows[0].others)
    shared = origins.asked_by(settings) | supplies.origin(estimation)
    shared["model"] = model.identity if model else earlier.get("model", _NO_MODEL)
    made_by = [shared | grader.origin(question) for question in questions]
    if calibrator:
        calibrator.check_rows("confidence", np.ones(1, int), lambda _: questions[0].where)
        calibrator.check_model(model.name if model else "the rows' own", made_by[0])
    estimated = estimation.with_model(model, store)

    lines, cases = _lines(rows, questions, grader, store), {}
    for i, case in enumerate(supplies.cases(questions, estimation, store)):
        if isinstance(case, str):
            lines[i].setdefault("no_confidence", case)
        elif "no_confidence" not in lines[i]:
            cases[i] = case
    for i, fields in zip(cases, estimated([*cases.values()]), strict=True):
        lines[i] |= fields
    lines = origins.stamped(lines, map(calibrator.marked, made_by) if calibrator else made_by)
    lines = calibrated(lines, calibrator, "confidence") if calibrator else lines
    if output and output.suffix.lower() == _CSV:
        files.write_text(output, "\ufeff" + as_csv(lines))  # The mark tells Excel of UTF-8.
    elif output:
        files.write_jsonl(output, lines)

    summary = {"output": output and str(output), "rows": len(lines)}
    summary["estimator"] = shared[origins.ESTIMATOR]
    if any("correct" in line for line in lines):
        summary |= figures(summarize(outcomes_of_answers(lines)))
    elif not calibrator:
        _log.info("No row is graded. If a field has verdicts, name it: `columns='correct=NAME'`.")
    for note, what in _NOTES.items():
        summary[note] = count_noted(questions, lines, note, f"row(s) {what}")
    if "abstain" in lines[0]:
        summary["abstained"] = sum(line["abstain"] for line in lines)
    if not summary["ungraded"] and not (settings.base_url and summary["no_confidence"]):
        store.clear()  # Else a second try need ask only for those.
    return Lines(lines, summary)


def _origin(fields: dict[str, Any]) -> origins.Origin:
    return origins.parse(by_field_name(fields).get(origins.FIELD))


def _lines(
    rows: Sequence[AnsweredRow], questions: Sequence[OpenQuestion], grader: Grader, store: Store
) -> list[Line]:
    """Each row's line, with no confidence yet. A row's own verdict stands."""
    replies = [(q, row.answer.unscored()) for q, row in zip(questions, rows, strict=True)]
    grader.prepare((x for x, row in zip(replies, rows, strict=True) if row.correct is None), store)
    lines = []
    for row, (question, sample) in zip(rows, replies, strict=True):
        grade = grader.grade if row.correct is None else grader.by_rule
        line = {"id": question.id, "text": sample.text} | grade(question, sample).fields()
        line |= {"confidence": None} | (
            {} if row.correct is None else {"correct": bool(row.correct)}
        )
        lines.append(line | _carried(row.others))
    return lines


def _carried(fields: dict[str, Any]) -> Line:
    """One whose name a line may use becomes given_NAME, unless an earlier call wrote it."""
    dropped = {"id", "correct", *(_WRITTEN if _origin(fields) else ())}
    return {
        f"given_{plain}" if plain in _WRITTEN else name: value
        for name, value in fields.items()
        if (plain := field_name(name)) not in dropped
    }
