"""Answers that another system wrote, with any samples and log-probabilities."""

import dataclasses
import math
from typing import Any, NamedTuple

from catto_jax.data.readers.cells import by_field_name, field_name, parse_cell
from catto_jax.data.readers.open_questions import open_questions_of, question_fields
from catto_jax.data.readers.rows import Row, series_names
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.sources import check_ids, rows_with_ids
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.wording import asks_something
from catto_jax.data.records import OpenQuestion, Request, Sample
from catto_jax.data.settings import QuestionSettings

MAX_SAMPLES = 1024

_SERIES = ("sample", "samples")
_FIELDS = {"text", "samples", "logprobs", "correct"}


class Written(NamedTuple):
    text: str
    logps: tuple[float, ...] | None  # Of its tokens, if the row lists them.

    def unscored(self) -> Sample:
        """As one certain token, for a grader to read."""
        return Sample(self.text, [0.0], [len(self.text)])


class AnsweredRow(NamedTuple):
    question: OpenQuestion  # Its text is empty if the row has none.
    answer: Written
    samples: tuple[Written, ...]
    correct: int | None
    others: dict[str, Any]  # Every field but for the answer's text, as the source has them.


def read_answered(source: Source, settings: QuestionSettings, is_shown: bool) -> list[AnsweredRow]:
    """`is_shown`: a model will read the questions, so none may lose a passage."""
    rows = rows_with_ids(source, question_fields(settings) | _FIELDS, settings.columns)
    asked = [_as_question(row, is_shown) for row in rows if asks_something(row)]
    questions = iter(open_questions_of(asked, settings))
    found = []
    for row in rows:
        question = next(questions) if asks_something(row) else _unasked(row, settings)
        if isinstance(bare := row.fields.get("question"), str) and "prompt" in row.fields:
            question = dataclasses.replace(question, bare=Request(bare))
        taken = row.columns.get("text", ("text",))
        others = {name: x for name, x in row.raw.items() if field_name(name) not in taken}
        found.append(
            AnsweredRow(question, _answer(row), _samples(row), row.truth("correct"), others)
        )
    found = sliced(source, found)
    check_ids(each.question for each in found)
    return found


def _as_question(row: Row, is_shown: bool) -> Row:
    """The answer that is being judged must not pass for the right one."""
    hidden = {name for ours in _FIELDS for name in (ours, *row.columns.get(ours, ()))}
    hidden -= row.columns.keys() - _FIELDS
    hidden |= {*series_names(tuple(row.raw), _SERIES)}
    if isinstance(parse_cell(row.fields.get("made_by")), dict):  # Our `answer` is the one given.
        hidden |= {"answer", "no_confidence"}
    fields = {name: value for name, value in row.fields.items() if name not in hidden}
    return dataclasses.replace(row, fields=fields, kept=() if is_shown else {*fields})


def _unasked(row: Row, settings: QuestionSettings) -> OpenQuestion:
    """It may still have right answers."""
    own = _as_question(row, False)
    own.fields["question"] = "?"
    (question,) = open_questions_of([own], dataclasses.replace(settings, question_template=""))
    return dataclasses.replace(question, prompt=Request(""), bare=Request(""))


def _answer(row: Row) -> Written:
    if "text" not in row.names:
        raise row.missing("text")
    return _written(row, "text", row.fields.get("text", ""), row.fields.get("logprobs"))


def _samples(row: Row) -> tuple[Written, ...]:
    """A list of texts or of objects with a `text`; or the columns sample_1, sample_2, ..."""
    given = row.fields.get("samples", "")
    items = row.items("samples", given) if given != "" else row.series(*_SERIES)
    if len(items) > MAX_SAMPLES:
        raise row.fault(f"{len(items):,} samples, over the limit of {MAX_SAMPLES:,}. Keep fewer.")
    named = (by_field_name(x) if isinstance(x, dict) else {"text": x} for x in items)
    return tuple(_written(row, "samples", x.get("text", x), x.get("logprobs")) for x in named)


def _written(row: Row, name: str, text: Any, logprobs: Any) -> Written:
    if isinstance(text, dict | list):
        raise row.fault(f"{name!r} holds {str(text)[:40]!r}. Write each answer as a plain text.")
    return Written("" if text is None else str(text), _logps(row, parse_cell(logprobs)))


def _logps(row: Row, given: Any) -> tuple[float, ...] | None:
    """A list of numbers, or what an OpenAI-compatible endpoint returns."""
    if isinstance(given, dict):
        given = given.get("content", given.get("token_logprobs", given))
    if given in (None, "", []):
        return None
    items = (x.get("logprob") if isinstance(x, dict) else x for x in row.items("logprobs", given))
    logps = tuple(row.number("logprobs", each) for each in items)
    if not all(-math.inf < each <= 1e-6 for each in logps):
        raise row.fault("'logprobs' must be finite and at most 0. Give each token's logarithm.")
    return tuple(min(each, 0.0) for each in logps)
