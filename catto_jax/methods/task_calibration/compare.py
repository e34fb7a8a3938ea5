"""One task, sampled once, and decided in every way that task calibration is compared against."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.api.models import local_or_hosted
from catto_jax.data.readers.open_questions import read_open_questions, require_answers, some_of
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.methods.task_calibration.deciders import Comparison, compare_deciders
from catto_jax.methods.task_calibration.task_error import LEAST_ROWS
from catto_jax.options import CompareOptions, QuestionOptions, flagfile
from catto_jax.predictions.grading import own_part
from catto_jax.reports import page, plots, sections
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.tasks.catalogue import find_task
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Sets, Task, Votes

_NAMES = {
    "constant": "Best constant decision",
    "greedy": "Greedy",
    "beam": "Beam search",
    "contrastive": "Contrastive decoding",
    "mbr": "MBR on raw beliefs",
    "most_probable": "Most probable calibrated class",
    "temperature": "MBR after temperature scaling",
    "decision": "MBR after decision calibration",
    "task_calibrated": "Task-calibrated MBR",
}
_SHOWN = 5  # Responses that could not be read.

_log = logging.getLogger(__name__)


def compare(options: CompareOptions) -> dict[str, Any]:
    task = find_task(options.task)
    if not options.temperature:
        raise UserError("Beliefs come from samples, so --temperature must be above 0.")
    options = dataclasses.replace(
        options, max_new_tokens=options.max_new_tokens or task.max_new_tokens
    )
    questions = _questions(task, options)
    with folders.claimed(options.output_dir, "compare") as folder:
        model, amateur = local_or_hosted(options.model, options, {}), None
        if options.amateur_model and isinstance(model, LanguageModel):
            amateur = model.partner(options.amateur_model, "amateur_model")
        responses = respond(
            model,
            questions,
            _decodings(options),
            Journal(folder / "samples.journal"),
            seed=options.seed,
            one_line=options.one_line,
            batch_size=options.batch_size,
            amateur=amateur,
        )
        answered, skipped = without_skipped(questions, responses)
        votes = [_vote(task, question, _texts(each)) for question, each in answered]
        _require_rows(sum(bool(each.labels) for each in votes), options)
        abstains = isinstance(task, AnswerOrAbstain)
        found = compare_deciders(votes, task.costs(), with_bas=abstains)
        unread = {
            name: [
                text
                for _, each in answered
                for text in _texts(each)[name]
                if not task.can_read(text)
            ]
            for name in answered[0][1].samples
        }
        result = {
            "report": str(folder / "report.html"),
            "n": len(votes),
            "skipped": len(questions) - len(answered),
            "unread": {name: len(texts) for name, texts in unread.items()},
            "unread_charge": _charge(task),
            **found.result(),
        }
        _write_rows(folder, answered, votes, found, abstains)
        files.write_json(folder / "results.json", {"format_version": 1} | result)
        notes = _notes(options, task, len(votes), skipped, unread)
        samples = [each for _, own in answered for each in own.samples["samples"]]
        if cut := sum(sample.cut for sample in samples):
            notes.append(
                f"{cut:,} samples were cut at {options.max_new_tokens} tokens, and read so."
            )
        for note in notes[1:]:
            _log.warning("%s", note)
        _write_report(folder / "report.html", options, found, notes)
    return result


def _questions(task: Task, options: CompareOptions) -> list[OpenQuestion]:
    wording = QuestionOptions(
        columns=options.columns or task.columns, question_template=task.prompt
    )
    questions = read_open_questions(options.data, wording)
    require_answers(questions, "a comparison")
    for question in questions:
        _vote(task, question, {"samples": []})  # So that a bad answer costs no sampling.
    questions = some_of(questions, options.max_rows, options.seed)
    _require_rows(len(questions), options)
    return questions


def _require_rows(count: int, options: CompareOptions) -> None:
    if count < LEAST_ROWS:
        raise UserError(
            f"{options.data} gives {count} usable row(s), too few to fit a calibrator on folds. "
            f"Give at least {LEAST_ROWS}; a few hundred are better."
        )


def _decodings(options: CompareOptions) -> dict[str, Decoding]:
    new = options.max_new_tokens
    local = {
        "beam": Decoding(new, beams=options.num_beams),
        "contrastive": Decoding(new, contrastive=True),
    }
    samples = sampling(new, options.num_samples, options.temperature, options.top_k, options.top_p)
    return {"samples": samples, "greedy": Decoding(new)} | ({} if options.base_url else local)


def _texts(responses: Responses) -> dict[str, list[str]]:
    return {
        name: [own_part(each.text) for each in samples]
        for name, samples in responses.samples.items()
    }


def _vote(task: Task, question: OpenQuestion, texts: Mapping[str, list[str]]) -> Votes:
    single = {name: each[0] for name, each in texts.items() if name != "samples"}
    try:
        return task.vote(question.answers, texts["samples"], single)
    except Exception as error:  # A user's map may raise anything.
        raise UserError(
            f"{question.where}: {first_line(error)}. Correct the row or the task, or name your "
            "fields with --columns."
        ) from None


def _write_rows(
    folder: Path,
    answered: Sequence[tuple[OpenQuestion, Responses]],
    votes: Sequence[Votes],
    found: Comparison,
    abstains: bool,
) -> None:
    ids = [question.id for question, _ in answered]
    files.write_jsonl(folder / "responses.jsonl", ({"id": q.id, **_texts(r)} for q, r in answered))
    decided = [
        (id_ if len(each.labels) == 1 else f"{id_}/{n}", label)
        for id_, each in zip(ids, votes, strict=True)
        for n, label in enumerate(each.labels)
    ]
    lines = (
        {"id": id_, "confidence": probs[1], "correct": bool(label)}
        if abstains
        else {"id": id_, "probs": probs, "label": label}
        for (id_, label), probs in zip(decided, found.beliefs.tolist(), strict=True)
    )
    files.write_jsonl(folder / "beliefs.jsonl", lines)


def _charge(task: Task) -> str:
    """What a greedy, beam or contrastive response loses if it cannot be read."""
    if isinstance(task, Classification):
        return f"the loss of the worst decision on its question, at most {task.costs().max():g}"
    if isinstance(task, AnswerOrAbstain):
        return f"the loss of a wrong answer, {task.costs()[0, 1]:g}"
    if isinstance(task, Sets):
        return "the loss of an empty set, 1 for each right item that another response lists"
    return "the loss that the task's `vote` gives it"


def _notes(
    options: CompareOptions,
    task: Task,
    count: int,
    skipped: Sequence[str],
    unread: Mapping[str, list[str]],
) -> list[str]:
    notes = [
        f"{options.model} on {count:,} questions of {options.data}, with {options.num_samples} "
        "samples each. Every calibrator is fitted on four folds of the questions and judged on "
        "the fifth. The constant decision is the best one in hindsight."
    ]
    if options.base_url:
        notes.append("An endpoint offers no beam search and no contrastive decoding.")
    notes += skipped
    for name, texts in unread.items():
        total = count * (options.num_samples if name == "samples" else 1)
        fate = f"each is charged {_charge(task)}"
        if name == "samples":
            fate = "they cast no vote and are charged nothing"
        shown = ", ".join(repr(text[:60]) for text in list(dict.fromkeys(texts))[:_SHOWN])
        if texts:
            notes.append(
                f"{name}: {len(texts):,} of {total:,} responses cannot be read, "
                f"so {fate}. They include {shown}."
            )
    return notes


def _write_report(path: Path, options: CompareOptions, found: Comparison, notes: list[str]) -> None:
    losses = {_NAMES[name]: summary for name, summary in found.losses.items()}
    headings = {
        "loss": "Mean loss",
        "against_constant": "Loss minus the best constant's",
        "against_mbr": "Loss minus raw MBR's",
    }
    blocks: list[sections.Block] = [
        sections.table(losses, headings),
        "Lower is better. Small figures are 95% intervals over questions; those of the "
        "differences are paired.",
        {"Mean loss": plots.intervals(losses, "loss")},
        sections.table({"raw beliefs": found.task_error}, {"tce": "Task calibration error"}),
        "TCE estimates how much loss calibration can save. The last row's difference from raw MBR "
        "is what it did save.",
    ]
    page.write_report(
        path,
        title=f"Deciding on {options.task}",
        notes=notes,
        evaluations={},
        runs={},
        more=[("Decisions", blocks), sections.evaluation_section("beliefs", found.summaries)],
        flags=flagfile.render(dataclasses.replace(options, base_url="")),
    )
