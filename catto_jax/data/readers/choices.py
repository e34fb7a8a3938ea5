"""A row's options and its right answer, from the layouts that data sets use."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from catto_jax.data.readers import answers
from catto_jax.data.readers.answers import Option
from catto_jax.data.readers.cells import by_field_name, is_null, parse_cell, plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import LETTERS
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

MAX_OPTIONS = 1000

_LISTS = ("choices", "options", "endings", "mc1_targets")
_SERIES = ("answer", "option", "choice", "ending")
_AI2_LIST = "question.choices"
_RIGHT, _WRONG = ("correct_answer", "best_answer"), ("distractors", "best_incorrect_answer")
FIELDS = {*answers.FIELDS, *_LISTS, _AI2_LIST, *_RIGHT, *_WRONG}


class Choices(NamedTuple):
    texts: list[str]
    answer: int | None  # The right one's index.


def parse_choices(text: str) -> list[Option]:
    """From 'no,yes' or, with the file's labels, 'neg=bad,pos=good'."""
    options = []
    for part in text.split(",") if text.strip() else []:
        label, _, option = (piece.strip() for piece in part.partition("="))
        options.append(Option(label, option or label))
    labels = {option.label for option in options if option.label}
    if options and not 2 <= len(labels) == len(options) <= MAX_OPTIONS:
        raise UserError(
            f"`choices={text[:200]!r}`: give 2 to {MAX_OPTIONS:,} different options, with commas."
        )
    return options


def has_choices(row: Row) -> bool:
    given = row.first("answers")
    named = isinstance(given, dict) and all(isinstance(text, str) for text in given.values())
    in_columns = row.series("distractor", *_SERIES) or _lettered(row)
    return bool(named or listed_in(row) or row.first(*_WRONG) or in_columns)


def listed_in(row: Row) -> Any:
    """The row's list of options, in whatever form, or None."""
    listed = row.first(*_LISTS)
    return row.nested(_AI2_LIST) if listed is None else parse_cell(listed)


def read_choices(
    rows: Sequence[Row], shared: list[Option], has_options: Callable[[Row], bool] = lambda _: True
) -> list[Choices]:
    """Of all of a source's rows at once. `shared` serves a row that lists no options."""
    found = [_read_row(row, shared) if has_options(row) else ([], None) for row in rows]
    given = [answer for _, answer in found if isinstance(answer, answers.Answer)]
    decided = iter(answers.decide(given))
    return [
        Choices(texts, next(decided) if isinstance(answer, answers.Answer) else answer)
        for texts, answer in found
    ]


def _read_row(row: Row, shared: list[Option]) -> tuple[list[str], int | answers.Answer | None]:
    listed = listed_in(row)
    if listed is None and isinstance(row.first("answers"), dict):  # When2Call.
        listed = row.fields["answers"]
    if listed is None and not shared:
        right, wrong = row.first(*_RIGHT), row.first(*_WRONG) or row.series("distractor")
        if right is not None and wrong:  # SciQ, and TruthfulQA's table.
            return _shuffled(row, [right, *(wrong if isinstance(wrong, list) else [wrong])], 0)
        if not (listed := row.series(*_SERIES) or _lettered(row)):
            raise row.fault(
                f"neither a pair ('chosen', 'rejected') nor a question with 'choices' (the row "
                f"has: {', '.join(row.fields)[:300]}). Name your fields with `columns`, or list "
                "the options with `choices`."
            )
    if isinstance(listed, dict) and all(type(mark) in (int, bool) for mark in listed.values()):
        marks = list(listed.values())
        # {"A": 0, "B": 1} beside an answer lists the options 0 and 1.
        is_lettered = "".join(listed).upper() == LETTERS[: len(listed)]
        is_answered = is_lettered and row.first(*answers.FIELDS) is not None
        if set(marks) == {0, 1} and not is_answered:  # TruthfulQA's targets.
            return _shuffled(row, list(listed), _only_mark(row, marks))
    if isinstance(listed, dict) and listed.keys() == {"choices", "labels"}:  # Those on the Hub.
        marks = row.items("labels", listed["labels"])
        return _shuffled(row, row.items("choices", listed["choices"]), _only_mark(row, marks))
    options = shared if listed is None else _labelled(row, listed)
    return [option.text for option in options], answers.read_answer(row, options)


def lettered_fields(row: Row) -> str:
    """The names of the columns `a`, `b`, ... if they hold the row's options."""
    return LETTERS[: len(_lettered(row))].lower()


def _lettered(row: Row) -> list[Any]:
    """The options of a `question,A,B,C,D,answer` table."""
    if "question" not in row.fields or "a" not in row.fields:
        return []
    options = row.values_of(itertools.takewhile(row.fields.__contains__, LETTERS.lower()))
    given = row.first(*answers.FIELDS)
    is_letter = plain_label(given) in list(LETTERS.lower())
    # Else `a` and `b` may as well be the operands of a sum.
    return options if len(options) > 2 or (len(options) == 2 and is_letter) else []


def letters(row: Row, count: int) -> str:
    if count > len(LETTERS):
        raise row.fault(
            f"{count} options, and there are {len(LETTERS)} letters. Score or train with "
            "`answer_by='text'`, and leave {choices} out of the template."
        )
    return LETTERS[:count]


def _labelled(row: Row, listed: Any) -> list[Option]:
    labels = None
    if isinstance(listed, dict):
        named = by_field_name(listed)
        if "text" in named:  # ARC on the Hub.
            listed, labels = named["text"], named.get("label")
        else:
            listed, labels = list(listed.values()), list(listed)
    values = row.items("choices", listed)
    while labels is None and values and is_null(values[-1]):  # Options that this row lacks.
        values = values[:-1]
    if values and all(isinstance(value, dict) for value in values):  # AI2's own files.
        parts = list(map(by_field_name, values))
        values = [part.get("text") for part in parts]
        if all("label" in part for part in parts):
            labels = [part["label"] for part in parts]
    texts = _texts(row, values)
    if labels is None:
        return [Option(None, t, not isinstance(v, str)) for t, v in zip(texts, values, strict=True)]
    if len(labels := row.items("choices.label", labels)) != len(texts):
        raise row.fault("'choices' has more or fewer labels than texts. Give one for each.")
    return [Option(str(label), text) for label, text in zip(labels, texts, strict=True)]


def _texts(row: Row, values: list[Any]) -> list[str]:
    if not 2 <= len(values) <= MAX_OPTIONS:
        raise row.fault(f"{len(values)} option(s). A question needs 2 to {MAX_OPTIONS:,}.")
    if any(map(is_null, values)):
        raise row.fault(
            "an option is missing, and later ones are not. Write it. pandas takes texts such as "
            "None and NA for empty cells, unless it reads with keep_default_na=False."
        )
    if any(isinstance(value, dict | list) for value in values):
        raise row.fault("an option in 'choices' is not text. Write each as a string.")
    return list(map(row.text, values))


def _only_mark(row: Row, marks: list[Any]) -> int:
    if marks.count(1) != 1:
        raise row.fault(f"{marks.count(1)} options are marked right. Use a set that marks one.")
    return marks.index(1)


def _shuffled(row: Row, values: list[Any], right: int) -> tuple[list[str], int]:
    """For layouts that put the right option first. The order depends on the texts alone."""
    texts = _texts(row, values)
    question = str(row.first("question", "prompt")).strip()
    order = sorted(range(len(texts)), key=lambda i: files.digest(question, texts, i))
    return [texts[i] for i in order], order.index(right)
