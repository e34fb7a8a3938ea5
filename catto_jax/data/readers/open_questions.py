"""Questions for a model to answer in its own words, with or without options."""

import ast
import contextlib
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from catto_jax.data.readers import choices
from catto_jax.data.readers.cells import from_cell
from catto_jax.data.readers.messages import CONTEXT_FIELDS
from catto_jax.data.readers.questions import TEMPLATES, as_plain_text, with_shots
from catto_jax.data.readers.rows import Row, parse_columns, read_rows
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.sources import check_ids, holds_responses, known_fields, rows_with_ids
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.unread import Unread
from catto_jax.data.readers.wording import Wording
from catto_jax.data.records import OpenQuestion
from catto_jax.data.settings import DataSettings, QuestionSettings, ShotSettings
from catto_jax.runtime.errors import UserError

_FIELDS = {"id", "prompt", "answers", "shot_reply", *CONTEXT_FIELDS, *choices.FIELDS}
_BY_LETTER = TEMPLATES["letter"]
_FINAL = "\n#### "  # In GSM8K, the number follows the worked solution.

T = TypeVar("T")


def read_open_questions(
    source: Source, settings: QuestionSettings, letter_template: str = _BY_LETTER
) -> list[OpenQuestion]:
    rows = rows_with_ids(source, question_fields(settings, letter_template), settings.columns)
    questions = sliced(source, open_questions_of(rows, settings, letter_template))
    check_ids(questions)
    return questions


def question_fields(settings: QuestionSettings, letter_template: str = _BY_LETTER) -> set[str]:
    return _FIELDS | Wording(settings.question_template or letter_template).fields


def open_questions_of(
    rows: Sequence[Row], settings: QuestionSettings, letter_template: str = _BY_LETTER
) -> list[OpenQuestion]:
    """A row's options are used unless there is a template that has no place for them."""
    shared = choices.parse_choices(settings.choices)
    with_options = Wording(settings.question_template or letter_template)
    without = Wording(settings.question_template or TEMPLATES["text"])

    def has_options(row: Row) -> bool:
        always = bool(shared) or without.lists_options
        return always or (with_options.lists_options and choices.has_choices(row))

    questions, unread = [], Unread()
    found = choices.read_choices(rows, shared, has_options)
    for row, (texts, index) in zip(rows, found, strict=True):
        if texts:
            answers = None if index is None else [choices.letters(row, len(texts))[index]]
        else:
            answers = _answers(row)
        prompt = (with_options if texts else without).prompt(row, texts, unread)
        reply = row.text(row.fields.get("shot_reply", ""))
        golds, unanswerable = tuple(answers or ()), answers == []
        questions.append(
            OpenQuestion(row.id, row.where, prompt, golds, (*texts,), prompt, reply, unanswerable)
        )
    unread.refuse()
    return questions


def holds_open_questions(source: Source, settings: DataSettings) -> bool:
    """Whether the first row is neither a pair nor a question with options."""
    if settings.choices or settings.answer_by == "yes_no":
        return False
    known = _FIELDS | known_fields(settings)
    row = next(read_rows(source, known, parse_columns(settings.columns)))
    is_answered = row.first("answers", "answer") is not None
    return is_answered and not holds_responses(row, settings) and not choices.has_choices(row)


def some_of(questions: Sequence[T], most: int, seed: int) -> list[T]:
    """At most so many, drawn at random and in their order; all for 0. Files are often sorted."""
    order = np.random.RandomState(seed).permutation(len(questions))
    return [questions[i] for i in sorted(order[: most or None])]


def require_answers(questions: Sequence[OpenQuestion], needer: str) -> None:
    for question in questions:
        if not question.is_labelled:
            raise UserError(
                f"{question.where}: no 'answer', which {needer} needs. Add it, or name your field "
                "with `columns='answer=YOUR_FIELD'`."
            )


def as_asked(
    questions: Sequence[OpenQuestion], settings: ShotSettings, shots: Source
) -> list[OpenQuestion]:
    """With their shots, and as plain text if the settings say so."""
    if settings.shots:
        answered = read_open_questions(shots, settings)
        questions = [with_shots(question, answered, settings.shots) for question in questions]
    return as_plain_text(questions, settings)


def _answers(row: Row) -> list[str] | None:
    """None if the row does not say. An empty list says that no answer is right, as in SQuAD 2."""
    given = from_cell(row.first("answers", "answer"))
    if isinstance(given, dict) and isinstance(given.get("clusters"), dict):  # ProtoQA.
        given = [text for cluster in given["clusters"].values() for text in cluster["answers"]]
    elif isinstance(given, dict) and given.get("aliases") == []:  # TriviaQA hides its test answers.
        return None
    elif isinstance(given, dict):  # TriviaQA and SQuAD on the Hub; When2Call.
        given = given.get("aliases", given.get("text", row.first("answer", "correct_answer")))
    elif isinstance(given, str) and given.lstrip().startswith("["):
        if re.match(r"""\s*\[('[^']*'|"[^"]*")\s+['"]""", given):  # Python would join the texts.
            raise row.fault('the list of answers has no commas. Write it as ["a", "b"].')
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            given = ast.literal_eval(given.strip())  # As pandas writes a list into a table.
    if given == []:
        given = row.first("answer")
        if given in (None, "", "[]", []) or isinstance(given, dict):
            return []
    texts = given if isinstance(given, list) else [given]
    if any(isinstance(text, dict | list) for text in texts):
        raise row.fault("an answer is not text. Write 'answers' as a list of strings.")
    finals = (str(text).rpartition(_FINAL)[2].strip() for text in texts if text is not None)
    return list(filter(None, finals)) or None
