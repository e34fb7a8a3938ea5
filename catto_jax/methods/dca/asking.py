"""Asking for an answer with a stated confidence, and reading both."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import LETTERS, OpenQuestion, Question, Request, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.responses import respond
from catto_jax.predictions.arrays import log_softmax
from catto_jax.predictions.returned import Line
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime.errors import UserError

_FORMAT = 'Reply with two lines: "Answer: <{}>", then "Probability: <0 to 100>%".'


def with_format(question: OpenQuestion) -> OpenQuestion:
    """The format comes first, where many rows share it. A row's own `prompt` must ask for it."""
    if not isinstance(asked := question.prompt, Request) or "probability:" in asked.text.lower():
        return question
    wanted = _FORMAT.format("letter" if question.options else "a few words")
    return dataclasses.replace(question, prompt=Request(f"{wanted}\n{asked.text}"))


def ask(
    model: LanguageModel,
    questions: Sequence[OpenQuestion],
    decoding: Decoding,
    journal: Journal,
    *,
    seed: int,
    over_options: bool,
) -> list[Line]:
    """A line for each response: `verbalized` is the stated `C_v`, and `confidence` is `C_i`."""
    found = respond(model, questions, {"": decoding}, journal, seed=seed)
    grader, lines, spans = Grader(questions, AnswerSettings()), [], []
    for question, responses in zip(questions, found, strict=True):
        if responses.skipped:
            lines.append({"id": question.id, "confidence": None, "skipped": responses.skipped})
        for sample in responses.samples.get("", ()):
            line, span = _parse(question, sample, grader)
            lines.append(line)
            spans += [(question, line, span)] if span and over_options and question.options else []
    if spans:
        _share_over_options(spans, Scorer(model, journal))
    return lines


def _parse(
    question: OpenQuestion, sample: Sample, grader: Grader
) -> tuple[Line, tuple[int, int] | None]:
    """The line, and where its answer is. The stated number is no part of the answer."""
    stated = find_stated(sample.text, sample.cut)
    start, end = stated.statement if stated else (0, 0)
    answering = sample.text[:start] + " " * (end - start) + sample.text[end:]
    graded = grader.grade(question, dataclasses.replace(sample, text=answering))
    verbalized = stated.value if stated and graded.answer and not graded.no_confidence else None
    line = {"id": question.id, "text": sample.text, **graded.fields(), "verbalized": verbalized}
    return line, graded.span


def _share_over_options(
    answers: Sequence[tuple[OpenQuestion, Line, tuple[int, int]]], scorer: Scorer
) -> None:
    """Sets each confidence to the answer's share among the options that could stand there."""
    asked = []
    for question, line, (start, end) in answers:
        lettered = line["text"][start:end].upper() == line["answer"]
        others = LETTERS[: len(question.options)] if lettered else question.options
        replies = tuple((line["text"][:start] + other).lstrip() for other in others)
        asked.append(Question(question.id, question.where, question.prompt, replies, None))
    for (question, line, _), scored in zip(answers, scorer.replies(asked), strict=True):
        if scored.skipped:
            raise UserError(f"{question.where}: with an option it is {scored.skipped}. Shorten it.")
        shares = np.exp(log_softmax(np.array([scored.logits])))[0]
        line["confidence"] = float(shares[LETTERS.index(line["answer"])])
