"""Where `compare` gets its beliefs: from samples, from exact probabilities, or from predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import decisions
from catto_jax.data.readers.open_questions import read_open_questions, require_answers, some_of
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import OpenQuestion, Question
from catto_jax.data.settings import QuestionSettings
from catto_jax.grading.statements import final_part
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.load import local_model, local_or_hosted
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.methods.task_calibration.beliefs import (
    LEAST_BELIEF,
    LEAST_ROWS,
    Beliefs,
    of_predictions,
)
from catto_jax.methods.task_calibration.settings import CompareSettings
from catto_jax.predictions.arrays import NO_LABEL, log_softmax
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.store import Store
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Task, Votes

_SHOWN = 5  # Responses that could not be read.
_LEAST_MASS = 0.5  # Of the classes' replies together, below which the model would write another.


def read_questions(task: Task, settings: CompareSettings) -> list[OpenQuestion]:
    """With every check that needs no model, so that a mistake costs no sampling."""
    if settings.beliefs == "exact" and (not isinstance(task, Classification) or settings.base_url):
        raise UserError(
            "`beliefs='exact'` needs a local model and a task with fixed classes. Leave it out or, "
            "for an endpoint, score the questions and give the lines as `predictions`."
        )
    wording = QuestionSettings(
        columns=settings.columns or task.columns, question_template=task.prompt
    )
    questions = read_open_questions(settings.data, wording)
    require_answers(questions, "a comparison")
    for question in questions:
        _vote(task, question, {"samples": []})
    questions = some_of(questions, settings.max_rows, settings.seed)
    _require_rows(len(questions), settings.data)
    return questions


def sampled(
    task: Task, questions: Sequence[OpenQuestion], settings: CompareSettings, store: Store
) -> Beliefs:
    """One pass over a prompt serves all four decodings, where `generate` would make one for each.

    The store keeps the responses and not the votes, so another map or loss draws no new samples.
    """
    responses = respond(
        local_or_hosted(settings),
        questions,
        _decodings(settings),
        store / "samples",
        seed=settings.seed,
        one_line=settings.one_line,
        batch_size=settings.batch_size,
        amateur=settings.amateur_model,
    )
    answered, skipped = without_skipped(questions, responses)
    ids, texts = [q.id for q, _ in answered], [_texts(each) for _, each in answered]
    votes = [_vote(task, q, each) for (q, _), each in zip(answered, texts, strict=True)]
    _require_rows(sum(bool(each.labels) for each in votes), settings.data)
    counts = np.array([row for each in votes for row in each.counts])
    if not counts.any():
        raise UserError(
            "No sample could be read, so there are no beliefs. Reword the task's prompt, raise "
            "`max_new_tokens`, or use a stronger model."
        )
    with in_double_precision():
        probs = np.asarray(decisions.beliefs_from_counts(jnp.asarray(counts)))

    unread = {
        name: [text for each in texts for text in each[name] if not task.can_read(text)]
        for name in texts[0]
    }
    notes = [*skipped, *_of_unread(task, settings, len(ids), unread)]
    if settings.base_url:
        notes.insert(0, "An endpoint offers no beam search and no contrastive decoding.")
    if cut := sum(sample.cut for _, own in answered for sample in own.samples["samples"]):
        notes.append(f"{cut:,} samples were cut at {settings.max_new_tokens} tokens, and read so.")
    return Beliefs(
        ids,
        probs,
        np.array([label for each in votes for label in each.labels]),
        np.repeat(np.arange(len(votes)), [len(each.labels) for each in votes]),
        {name: np.array([each.losses[name] for each in votes], float) for name in votes[0].losses},
        origin=f"{_asked(settings, len(ids))}, with {settings.num_samples} samples each.",
        skipped=len(questions) - len(ids),
        warnings=notes,
        unread={name: len(each) for name, each in unread.items()},
        responses=[{"id": id_, **each} for id_, each in zip(ids, texts, strict=True)],
    )


def exact(
    task: Task, questions: Sequence[OpenQuestion], settings: CompareSettings, store: Store
) -> Beliefs:
    """Each class's probability is that of its reply, as a share of all the classes' replies."""
    assert isinstance(task, Classification)
    replies = tuple(task.replies or task.classes)
    scorer = Scorer(local_model(settings), store / "exact")
    scores = scorer.replies([Question(q.id, q.where, q.prompt, replies, None) for q in questions])
    both = list(zip(questions, scores, strict=True))
    kept = [question for question, each in both if each.logits]
    _require_rows(len(kept), settings.data)
    logits = np.array([each.logits for each in scores if each.logits])
    labels = np.array([_vote(task, each, {"samples": []}).labels[0] for each in kept])
    ids, probs = [question.id for question in kept], np.exp(log_softmax(logits))

    skipped = [f"{question.where}: {each.skipped}" for question, each in both if each.skipped]
    notes = [f"{len(skipped)} question(s) were skipped (first: {x})." for x in skipped[:1]]
    if (mass := np.exp(logits).sum(axis=1).mean()) < _LEAST_MASS:
        notes.append(
            f"The classes' replies hold {mass:.0%} of the probability, so the model would "
            "often begin otherwise. Reword the task's prompt, or use `beliefs='samples'`."
        )
    origin = f"{_asked(settings, len(kept))}, from the probability of each class's reply."
    found = _one_each(task, ids, probs, labels)
    return found._replace(origin=origin, skipped=len(questions) - len(kept), warnings=notes)


@in_double_precision()
def predicted(task: Task, settings: CompareSettings) -> Beliefs:
    given, costs = read_predictions(settings.predictions, settings.columns), task.costs()
    rows = given.take(~given.ungraded).with_confidence()
    unusable = len(given) - len(rows)
    rows.refuse(rows.labels == NO_LABEL, lambda _: "no label, which a comparison needs. Add one.")
    if not (abstains := isinstance(task, AnswerOrAbstain)):
        rows.refuse(
            (rows.classes != len(costs)) | (rows.form == "confidence"),
            lambda _: (
                f"`task` needs 'logits' or 'probs' for each of its {len(costs)} classes. Name the "
                "task that these rows are of."
            ),
        )
    rows = rows.take(np.array(some_of(range(len(rows)), settings.max_rows, settings.seed)))
    _require_rows(len(rows), settings.predictions)
    probs, labels = of_predictions(rows, abstains)
    ids = [int(n) if id_ is None else id_ for n, id_ in zip(rows.numbers, rows.ids, strict=True)]
    notes = [f"{len(rows.skipped):,} row(s) were never scored."] if rows.skipped else []
    notes += [f"{unusable:,} row(s) have no confidence or could not be graded."] if unusable else []
    origin = f"{len(rows):,} rows of {settings.predictions}."
    found = _one_each(task, ids, np.asarray(probs), labels)
    return found._replace(origin=origin, skipped=len(rows.skipped) + unusable, warnings=notes)


def _one_each(task: Task, ids: Sequence[Any], probs: np.ndarray, labels: np.ndarray) -> Beliefs:
    """A greedy response names the likeliest class, and never abstains."""
    picks = 1 if isinstance(task, AnswerOrAbstain) else probs.argmax(axis=1)
    greedy, owners = {"greedy": task.costs()[labels, picks]}, np.arange(len(labels))
    return Beliefs(ids, np.maximum(probs, LEAST_BELIEF), labels, owners, greedy)


def _asked(settings: CompareSettings, count: int) -> str:
    return f"{settings.model} on {count:,} questions of {settings.data}"


def _require_rows(count: int, source: Source) -> None:
    if count < LEAST_ROWS:
        raise UserError(
            f"{source} gives {count} usable row(s), too few to fit a calibrator on folds. "
            f"Give at least {LEAST_ROWS}; a few hundred are better."
        )


def _decodings(settings: CompareSettings) -> dict[str, Decoding]:
    new = settings.max_new_tokens
    local = {
        "beam": Decoding(new, beams=settings.num_beams),
        "contrastive": Decoding(new, contrastive=True),
    }
    samples = sampling(
        new, settings.num_samples, settings.temperature, settings.top_k, settings.top_p
    )
    return {"samples": samples, "greedy": Decoding(new)} | ({} if settings.base_url else local)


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
    task: Task, settings: CompareSettings, count: int, unread: Mapping[str, Sequence[str]]
) -> list[str]:
    notes = []
    for name, texts in unread.items():
        total = count * (settings.num_samples if name == "samples" else 1)
        fate = f"each is charged {task.unread_charge()}"
        if name == "samples":
            fate = "they cast no vote and are charged nothing"
        shown = ", ".join(repr(text[:60]) for text in list(dict.fromkeys(texts))[:_SHOWN])
        if texts:
            notes.append(
                f"{name}: {len(texts):,} of {total:,} responses cannot be read, "
                f"so {fate}. They include {shown}."
            )
    return notes
