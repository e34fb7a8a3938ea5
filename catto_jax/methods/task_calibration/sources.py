"""Where `compare` gets its beliefs. Each source checks its input before any folder is made."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from catto_jax.data.readers.open_questions import read_open_questions, require_answers, some_of
from catto_jax.data.records import OpenQuestion, Question
from catto_jax.data.settings import QuestionSettings
from catto_jax.grading.statements import final_part
from catto_jax.inference.choosing import local_model, local_or_hosted
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.methods.task_calibration import beliefs
from catto_jax.methods.task_calibration.beliefs import Gathered
from catto_jax.methods.task_calibration.settings import CompareSettings
from catto_jax.methods.task_calibration.task_error import LEAST_ROWS
from catto_jax.predictions.arrays import NO_LABEL, log_softmax
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Sets, Task, Votes

Source = Callable[[Path], Gathered]  # Keeps its work in the folder, and takes it up from there.

_SHOWN = 5  # Responses that could not be read.
_LEAST_MASS = 0.5  # Of the classes' replies together, below which the model would write another.


def sampled(task: Task, options: CompareSettings) -> Source:
    if not options.temperature:
        raise UserError("Beliefs come from samples, so `temperature` must be above 0.")
    questions = _questions(task, options)

    def gather(folder: Path) -> Gathered:
        model, amateur = local_or_hosted(options), None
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
        ids, texts = [q.id for q, _ in answered], [_texts(each) for _, each in answered]
        votes = [_vote(task, q, each) for (q, _), each in zip(answered, texts, strict=True)]
        _require_rows(sum(bool(each.labels) for each in votes), options.data)
        found = beliefs.from_votes(ids, votes)
        lines = ({"id": id_, **each} for id_, each in zip(ids, texts, strict=True))
        files.write_jsonl(folder / "responses.jsonl", lines)

        unread = {
            name: [text for each in texts for text in each[name] if not task.can_read(text)]
            for name in texts[0]
        }
        notes = [*skipped, *_of_unread(task, options, len(ids), unread)]
        if options.base_url:
            notes.insert(0, "An endpoint offers no beam search and no contrastive decoding.")
        if cut := sum(sample.cut for _, own in answered for sample in own.samples["samples"]):
            notes.append(
                f"{cut:,} samples were cut at {options.max_new_tokens} tokens, and read so."
            )
        origin = f"{_asked(options, len(ids))}, with {options.num_samples} samples each."
        counts = {name: len(each) for name, each in unread.items()}
        return Gathered(found, origin, len(questions) - len(ids), notes, counts)

    return gather


def exact(task: Task, options: CompareSettings) -> Source:
    """Each class's probability is that of its reply, as a share of all the classes' replies."""
    if not isinstance(task, Classification) or options.base_url:
        raise UserError(
            "`beliefs='exact'` needs a local model and a task with fixed classes. Leave it out or, "
            "for an endpoint, give the output of `catto score` as `predictions`."
        )
    replies = tuple(task.replies or task.classes)
    questions = _questions(task, options)

    def gather(folder: Path) -> Gathered:
        scorer = Scorer(local_model(options), Journal(folder / "exact.journal"))
        scores = scorer.replies(
            [Question(q.id, q.where, q.prompt, replies, None) for q in questions]
        )
        both = list(zip(questions, scores, strict=True))
        kept = [question for question, each in both if each.logits]
        _require_rows(len(kept), options.data)
        logits = np.array([each.logits for each in scores if each.logits])
        labels = np.array([_vote(task, each, {"samples": []}).labels[0] for each in kept])
        ids, probs = [question.id for question in kept], np.exp(log_softmax(logits))
        found = beliefs.from_probabilities(ids, probs, labels, task.costs(), abstains=False)

        skipped = [f"{question.where}: {each.skipped}" for question, each in both if each.skipped]
        notes = [f"{len(skipped)} question(s) were skipped (first: {x})." for x in skipped[:1]]
        if (mass := np.exp(logits).sum(axis=1).mean()) < _LEAST_MASS:
            notes.append(
                f"The classes' replies hold {mass:.0%} of the probability, so the model would "
                "often begin otherwise. Reword the task's prompt, or use `beliefs='samples'`."
            )
        origin = f"{_asked(options, len(kept))}, from the probability of each class's reply."
        return Gathered(found, origin, len(questions) - len(kept), notes)

    return gather


@in_double_precision()
def predicted(task: Task, options: CompareSettings) -> Source:
    given, costs = read_predictions(options.predictions, options.columns), task.costs()
    rows = given.take(~given.ungraded).with_confidence()
    unusable = len(given) - len(rows)
    rows.refuse(rows.labels == NO_LABEL, lambda _: "no label, which a comparison needs. Add one.")
    if not (abstains := isinstance(task, AnswerOrAbstain)):
        rows.refuse(
            (rows.classes != len(costs)) | (rows.form == "confidence"),
            lambda _: (
                f"`task={options.task!r}` needs 'logits' or 'probs' for each of its {len(costs)} "
                "classes. Name the task that these rows are of."
            ),
        )
    rows = rows.take(np.array(some_of(range(len(rows)), options.max_rows, options.seed)))
    _require_rows(len(rows), options.predictions)
    probs, labels = beliefs.of_predictions(rows, abstains)
    ids = [int(n) if id_ is None else id_ for n, id_ in zip(rows.numbers, rows.ids, strict=True)]
    found = beliefs.from_probabilities(ids, np.asarray(probs), labels, costs, abstains=abstains)
    notes = [f"{len(rows.skipped):,} row(s) were never scored."] if rows.skipped else []
    notes += [f"{unusable:,} row(s) have no confidence or could not be graded."] if unusable else []
    origin = f"{len(rows):,} rows of {options.predictions}."
    return lambda _: Gathered(found, origin, len(rows.skipped) + unusable, notes)


def unread_charge(task: Task) -> str:
    """What a greedy, beam or contrastive response loses if it cannot be read."""
    if isinstance(task, Classification):
        return f"the loss of the worst decision on its question, at most {task.costs().max():g}"
    if isinstance(task, AnswerOrAbstain):
        return f"the loss of a wrong answer, {task.costs()[0, 1]:g}"
    if isinstance(task, Sets):
        return "the loss of an empty set, 1 for each right item that another response lists"
    return "the loss that the task's `vote` gives it"


def _asked(options: CompareSettings, count: int) -> str:
    return f"{options.model} on {count:,} questions of {options.data}"


def _questions(task: Task, options: CompareSettings) -> list[OpenQuestion]:
    wording = QuestionSettings(
        columns=options.columns or task.columns, question_template=task.prompt
    )
    questions = read_open_questions(options.data, wording)
    require_answers(questions, "a comparison")
    for question in questions:
        _vote(task, question, {"samples": []})  # So that a bad answer costs no sampling.
    questions = some_of(questions, options.max_rows, options.seed)
    _require_rows(len(questions), options.data)
    return questions


def _require_rows(count: int, source: str) -> None:
    if count < LEAST_ROWS:
        raise UserError(
            f"{source} gives {count} usable row(s), too few to fit a calibrator on folds. "
            f"Give at least {LEAST_ROWS}; a few hundred are better."
        )


def _decodings(options: CompareSettings) -> dict[str, Decoding]:
    new = options.max_new_tokens
    local = {
        "beam": Decoding(new, beams=options.num_beams),
        "contrastive": Decoding(new, contrastive=True),
    }
    samples = sampling(new, options.num_samples, options.temperature, options.top_k, options.top_p)
    return {"samples": samples, "greedy": Decoding(new)} | ({} if options.base_url else local)


def _texts(responses: Responses) -> dict[str, list[str]]:
    return {
        name: [final_part(each.text) for each in samples]
        for name, samples in responses.samples.items()
    }


def _vote(task: Task, question: OpenQuestion, texts: Mapping[str, list[str]]) -> Votes:
    single = {name: each[0] for name, each in texts.items() if name != "samples"}
    try:
        return task.vote(question.answers, texts["samples"], single)
    except Exception as error:  # A user's map may raise anything.
        raise UserError(
            f"{question.where}: {first_line(error)}. Correct the row or the task, or name your "
            "fields with `columns`."
        ) from None


def _of_unread(
    task: Task, options: CompareSettings, count: int, unread: Mapping[str, Sequence[str]]
) -> list[str]:
    notes = []
    for name, texts in unread.items():
        total = count * (options.num_samples if name == "samples" else 1)
        fate = f"each is charged {unread_charge(task)}"
        if name == "samples":
            fate = "they cast no vote and are charged nothing"
        shown = ", ".join(repr(text[:60]) for text in list(dict.fromkeys(texts))[:_SHOWN])
        if texts:
            notes.append(
                f"{name}: {len(texts):,} of {total:,} responses cannot be read, "
                f"so {fate}. They include {shown}."
            )
    return notes
