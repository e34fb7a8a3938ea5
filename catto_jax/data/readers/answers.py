"""Which option each answer names. The whole file decides: "A" or "2" may be an option's text."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from catto_jax.data.readers.cells import plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import LETTERS
from catto_jax.runtime.errors import UserError

# How an answer may be written. Each but the first is also a field that holds that notation only.
LABEL, LETTER, TEXT = "label", "answer_letter", "answer_text"
FROM_0, FROM_1 = "answer_from_0", "answer_from_1"
_MEANINGS = {
    TEXT: "an option's text",
    LETTER: "a letter",
    FROM_0: "a number counted from 0",
    FROM_1: "a number counted from 1",
}
_UNMARKED = ("answer", "answerkey", "label", "correct_answer")
# Numbers count from 0. A few rows may by chance fit another reading too; so many hardly do.
_ENOUGH_TO_TELL = 8
FIELDS = (*_MEANINGS, *_UNMARKED)

_log = logging.getLogger(__name__)


class Option(NamedTuple):
    label: str | None  # What the file calls it.
    text: str
    is_number: bool = False  # The file has it as a number, not as a string.


class Answer(NamedTuple):
    row: Row
    field: str
    options: Sequence[Option]
    readings: dict[str, int]  # For each notation that fits, the option that it then names.

    @property
    def given(self) -> Any:
        return self.row.fields[self.field]

    @property
    def is_typed_as_index(self) -> bool:
        """JSON tells the index 2 from the text "2"."""
        return type(self.given) is int and not any(option.is_number for option in self.options)


def read_answer(row: Row, options: Sequence[Option]) -> Answer | None:
    field = next((name for name in FIELDS if name in row.fields), None)
    if field is None or not (plain := plain_label(row.fields[field])):
        return None
    labels = [plain_label(option.label) for option in options if option.label is not None]
    spellings = {
        LABEL: labels,
        LETTER: list(LETTERS[: len(options)].lower()),
        FROM_0: [str(i) for i in range(len(options))],
        FROM_1: [str(i + 1) for i in range(len(options))],
        TEXT: [plain_label(option.text) for option in options],
    }
    readings = {how: each.index(plain) for how, each in spellings.items() if each.count(plain) == 1}
    texts, exact = [option.text for option in options], str(row.fields[field]).strip()
    if exact in texts:  # "Co" and "CO" may both be options. Of equal ones, it names the first.
        readings[TEXT] = texts.index(exact)
    if field in _MEANINGS:
        readings = _only(readings, field)
    elif any(map(str.isdigit, labels)):  # Then a number that is no label must not pass as a place.
        readings = _only(readings, LABEL, LETTER, TEXT)
    answer = Answer(row, field, options, readings)
    if not readings:
        raise _names_none(answer)
    return answer


def decide(answers: Sequence[Answer]) -> list[int]:
    """Each answer's option, from 0."""
    unmarked = [answer for answer in answers if answer.field in _UNMARKED]
    notations = _common_notations(unmarked)
    if notations:
        indices = [_agreed(answer, _only(answer.readings, *notations)) for answer in unmarked]
        _check_counting(unmarked, notations, indices)
    else:
        indices = _one_by_one(unmarked)
    found = iter(indices)
    return [next(found) if a.field in _UNMARKED else a.readings[a.field] for a in answers]


def _common_notations(answers: Sequence[Answer]) -> set[str]:
    notations = set.intersection(*(set(each.readings) for each in answers)) if answers else set()
    if LABEL in notations:
        return {LABEL}
    if FROM_0 in notations and all(answer.is_typed_as_index for answer in answers):
        return {FROM_0}
    # A lone number past the last index is as likely a slip.
    if FROM_0 in notations or (notations == {FROM_1} and len(answers) == 1):
        notations.discard(FROM_1)
    return notations


def _one_by_one(answers: Sequence[Answer]) -> list[int]:
    """For a file that mixes letters, numbers and texts. Its numbers must all be of one kind."""
    numbers = [a for a in answers if LABEL not in a.readings and plain_label(a.given).isdigit()]
    of_numbers = _common_notations(numbers) or {FROM_0}
    indices = []
    for answer in answers:
        if LABEL in answer.readings:
            notations = {LABEL}
        else:
            notations = of_numbers if plain_label(answer.given).isdigit() else {LETTER, TEXT}
        indices.append(_agreed(answer, _only(answer.readings, *notations)))
    _check_counting(numbers, of_numbers, [a.readings[min(of_numbers)] for a in numbers])
    return indices


def _agreed(answer: Answer, readings: dict[str, int]) -> int:
    if not readings:
        raise _names_none(answer)
    if len(indices := set(readings.values())) > 1:
        meanings = [
            f"{answer.options[i].text[:40]!r} as {_MEANINGS[how]}" for how, i in readings.items()
        ]
        remedies = [f"`columns='{notation}={answer.field}'`" for notation in readings]
        raise answer.row.fault(
            f"the answer {str(answer.given)[:80]!r} is ambiguous: it names "
            f"{' and '.join(meanings)}, and the other rows do not settle it. "
            f"Pass {' or '.join(remedies)}."
        )
    return indices.pop()


def _check_counting(answers: Sequence[Answer], notations: set[str], indices: list[int]) -> None:
    if not answers:
        return
    where, field = answers[0].row.where, answers[0].field
    if notations == {FROM_1}:
        _log.warning(
            "%s and on: the answers are read as counting from 1, since none is 0 and some equal "
            "the number of options.",
            where,
        )
    if notations != {FROM_0}:
        return
    as_texts = [answer.readings.get(TEXT) for answer in answers]
    if as_texts == indices:
        return
    if None not in as_texts:
        doubt, other = "each answer is also an option's text", TEXT
    elif 0 not in indices:
        doubt, other = "no answer is 0", FROM_1
    else:
        return
    remedy = f"If each is {_MEANINGS[other]}, pass `columns='{other}={field}'`"
    if len(answers) >= _ENOUGH_TO_TELL and len(set(indices)) > 1:
        raise UserError(
            f"{where} and on: {doubt}, so they may not count from 0. {remedy}; if they do count "
            f"from 0, `columns='{FROM_0}={field}'`."
        )
    _log.warning("%s and on: %s, but they are read as counting from 0. %s.", where, doubt, remedy)


def _only(readings: dict[str, int], *wanted: str) -> dict[str, int]:
    return {notation: index for notation, index in readings.items() if notation in wanted}


def _names_none(answer: Answer) -> UserError:
    return answer.row.fault(
        f"the answer {str(answer.given)[:80]!r} names none of the {len(answer.options)} options. "
        "Write every answer as a number from 0, a letter or an option's text. For numbers from 1, "
        f"pass `columns='{FROM_1}=YOUR_FIELD'`; for other labels, `choices='LABEL=TEXT,...'`."
    )
