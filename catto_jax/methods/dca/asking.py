"""Asking for an answer with a stated confidence, and reading both."""

import dataclasses
from collections.abc import Sequence

from scipy.special import softmax

from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import LETTERS, OpenQuestion, Request, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.responses import respond, sampling
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.stages import as_sent, score_stage
from catto_jax.predictions.returned import Line
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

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
    store: Store,
    settings: DcaSettings,
    temperature: float = 0.0,
) -> list[Line]:
    """A line for each response: `verbalized` is the stated `C_v`, and `confidence` is `C_i`.

    `C_i` is of the answer's own tokens, apart from the stated number's, which `generate` does
    not tell apart.
    """
    decoding = sampling(settings.max_new_tokens, settings.num_samples, temperature)
    found = respond(model, questions, {"": decoding}, store, seed=settings.seed)
    grader, lines, spans = Grader(questions, AnswerSettings()), [], []
    for question, responses in zip(questions, found, strict=True):
        if responses.skipped:
            lines.append({"id": question.id, "confidence": None, "skipped": responses.skipped})
        for sample in responses.samples.get("", ()):
            line, span = _parse(question, sample, grader)
            lines.append(line)
            if span and settings.over_options:
                spans.append((question, line, span))
    if spans:
        _share_over_options(model, spans, store)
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
    model: LanguageModel,
    answers: Sequence[tuple[OpenQuestion, Line, tuple[int, int]]],
    store: Store,
) -> None:
    """Sets each confidence to the answer's share among the options that could stand there."""
    rows = []
    for question, line, (start, end) in answers:
        lettered = line["text"][start:end].upper() == line["answer"]
        others = LETTERS[: len(question.options)] if lettered else question.options
        choices = [line["text"][:start] + other for other in others]
        rows.append({"prompt": as_sent(question.prompt, model), "choices": choices})
    scores = score_stage(model, InMemory("the answers with each option", rows), store)
    for (question, line, _), scored in zip(answers, scores, strict=True):
        if reason := scored.get("skipped"):
            raise UserError(f"{question.where}: with an option it is {reason}. Shorten it.")
        line["confidence"] = float(softmax(scored["logits"])[LETTERS.index(line["answer"])])
