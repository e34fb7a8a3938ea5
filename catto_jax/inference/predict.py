"""`score` and `generate`: the same steps round two ways of asking a model."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from catto_jax.data.readers.cells import field_name
from catto_jax.data.records import Pair
from catto_jax.inference.answering import QuestionsToAnswer, count_faults, count_noted
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.load import local_or_hosted
from catto_jax.inference.scoring import NOTES, RowsToScore
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.predictions import calibrator_files, origins
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.reading import SEEN_FIELD
from catto_jax.predictions.returned import Line, Lines
from catto_jax.predictions.samples import accuracy_of_picks
from catto_jax.reports import drift
from catto_jax.reports.columns import AGREED
from catto_jax.reports.summary import figures, summarize
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_Rows = TypeVar("_Rows", RowsToScore, QuestionsToAnswer)

_log = logging.getLogger(__name__)


@takes(ScoreSettings)
def score(settings: ScoreSettings) -> Lines:
    """The log-probability of each option of a question, or of each response of a pair.

    `model` may be what `load` returned or a run's `.model`; with `base_url`, it is the name of a
    hosted model. `data` may be a list of dicts or a `datasets.Dataset`, and `calibrator` what
    `calibrate` returned. With `output` the lines are also written there, and the same call resumes.

    Returns:
        A dict for each row, in order. Those of questions are what `evaluate` takes. For pairs,
        `.summary["agreed"]` is the share whose chosen response the model already prefers.
    """
    rows, lines = _predict(settings, lambda _: RowsToScore.read(settings).without_ties())
    for note, what in NOTES.items():
        lines.summary[note] = count_noted(rows.records, lines, note, f"of {len(lines)} rows {what}")
    count_noted(rows.records, lines, "empty", f"of {len(lines)} rows have an empty response")
    lines.summary |= {"ties": rows.ties} if rows.ties else {}
    if rows.holds_pairs and (leads := [*filter(None, map(_lead, lines))]):
        lines.summary[AGREED] = share = sum(lead > 0 for lead in leads) / len(leads)
        _log.info("%s", drift.agreement(share, "This model"))
    return lines


def _lead(line: Line) -> float:
    """Of the chosen response's mean log-probability; 0 where the two cannot be told apart."""
    if line["rejected_logp"] is None:
        return 0.0
    chosen, rejected = (line[f"{x}_logp"] / line[f"{x}_tokens"] for x in ("chosen", "rejected"))
    return float(chosen - rejected)


@takes(GenerateSettings)
def generate(settings: GenerateSettings) -> Lines:
    """The model's answer to each question, with its confidence; of several samples, the surest.

    It takes values as `score` does. A question may be a string, `judge_model` a loaded model, and
    `grade` a function of a question and a reply that returns True, False or None.

    Returns:
        A dict for each row, in order, which `evaluate` takes. Its `question` is what was asked.
        Its `prompt` is the text that the model read, with any shots and chat template; for a chat
        endpoint, the messages that were sent. With two samples' `text` it makes a pair to train on.
    """
    questions, lines = _predict(settings, lambda fitted: QuestionsToAnswer.read(settings, fitted))
    lines.summary |= count_faults(questions.records, lines)
    if graded := [line for line in lines if "correct" in line]:
        used = map(questions.grader.origin, questions.records)
        lines.summary["grade"] = ",".join(sorted({x.get("grader", x["grade"]) for x in used}))
        lines.summary |= figures(summarize(outcomes_of_answers(graded)))
        if picks := accuracy_of_picks(graded):
            lines.summary["accuracy_of"] = picks
    return lines


def _predict(
    settings: ScoreSettings | GenerateSettings, read: Callable[[FittedCalibrator | None], _Rows]
) -> tuple[_Rows, Lines]:
    """All that can be checked is checked before the long work."""
    inputs = settings.data, settings.shot_data, settings.calibrator
    with hosts.sharing_errors():
        calibrator = calibrator_files.load(settings.calibrator) if settings.calibrator else None
        output = files.output_file(settings.output, *inputs) if settings.output else None
        rows, model = read(calibrator), local_or_hosted(settings)
        _check_processes_agree(model, rows.records)
    if calibrator:
        form, counts = "confidence", [1] * len(rows.records)
        if isinstance(rows, RowsToScore):
            form, counts = "logits", [len(question.replies) for question in rows.questions]
        calibrator.check_rows(form, np.array(counts), lambda i: rows.records[i].where)
        calibrator.check_model(model.name, rows.origins(model.identity)[0])

    store = Store.beside(output)
    lines = rows.predict(model, store)
    if not isinstance(rows.records[0], Pair):
        made_by = rows.origins(model.identity)
        lines = origins.stamped(lines, map(calibrator.marked, made_by) if calibrator else made_by)
    if calibrator:
        lines = calibrated(lines, calibrator, form)

    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    was_refused = settings.base_url and any("skipped" in line for line in lines)
    lacks_verdicts = isinstance(rows, QuestionsToAnswer) and _lacks_verdicts(lines)
    if not was_refused and not lacks_verdicts:  # Else a second try need ask only for those.
        store.clear()
    return rows, Lines(lines, {"output": output and str(output), "rows": len(lines)})


def _check_processes_agree(model: LanguageModel | HostedModel, records: object) -> None:
    """Of several processes, each must find the model, and all must have the same rows."""
    if jax.process_count() == 1:
        return
    if isinstance(model, HostedModel):
        raise UserError("`base_url` is for one process. Raise `concurrency` for more at once.")
    model.open().check_weights()
    source = model.source
    described = source.architecture.identity(), source.end_tokens, model.encoder.fingerprint
    hosts.require_alike(
        {
            "The data's hash": files.digest(records),
            "The hash of the model's config and tokenizer": files.digest(described),
            "`dtype`": model.spec.dtype,
        }
    )


def calibrated(lines: Sequence[Line], calibrator: FittedCalibrator, field: str) -> list[Line]:
    """As `catto apply` would write them. `field` is the one that it maps."""
    read = {"id", field, "skipped", "no_confidence", "scores", *calibrator.scores}
    values = [{name: x for name, x in line.items() if field_name(name) in read} for line in lines]
    written = ("probs", "confidence", "set", "abstain", SEEN_FIELD)
    return [
        {"id": line["id"]}
        | {name: new[name] for name in written if name in new}
        | {
            name: value
            for name, value in line.items()
            if name != field and (name not in new or name not in written)
        }
        for line, new in zip(lines, calibrator.mapped(values), strict=True)
    ]


def _lacks_verdicts(lines: Sequence[Line]) -> bool:
    replies = (x for line in lines for x in (*line.get("samples", [line]), line.get("greedy", {})))
    return any("ungraded" in each for each in replies)
