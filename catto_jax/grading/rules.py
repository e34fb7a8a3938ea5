"""The built-in graders, and which of them suits a question."""

import re

from catto_jax.data.records import LETTERS, OpenQuestion
from catto_jax.grading.letters import find_option
from catto_jax.grading.numbers import read_number
from catto_jax.grading.numerals import is_number
from catto_jax.grading.statements import Reading
from catto_jax.grading.words import is_formula, read_words

VERSION = 3  # Stored figures carry it. Raise it when a rule changes its verdicts.

_ASKS_FOR_A_DATE = re.compile(
    r"(?i)\b(?:wh(?:at|ich) year|when (?:is|was|were|did|does|do|will))\b"
)
_YEAR = re.compile(r"1\d{3}|20\d\d")


def rule_for(question: OpenQuestion) -> str:
    """What `auto` picks for a question that has answers or options."""
    answers = question.answers
    if question.options or gold_letters(question):
        return "letter"
    # A year is seldom the last number in its sentence: "in 1969, on Apollo 11".
    if all(map(_YEAR.fullmatch, answers)) and _ASKS_FOR_A_DATE.search(question.text):
        return "contains"
    return "number" if all(is_number(x) or is_formula(x) for x in answers) else "contains"


def read(rule: str, question: OpenQuestion, reply: str) -> Reading:
    if rule == "letter":
        golds = question.answers if question.options else gold_letters(question)
        options = question.options or _listed_options(question)
        pick = find_option(reply, len(options or LETTERS), options)
        return Reading(*pick, pick[0] in golds) if pick else Reading()
    if rule == "number":
        return read_number(reply, gold_texts(question), question.text)
    return read_words(reply, gold_texts(question), exact=rule == "exact")


def gold_texts(question: OpenQuestion) -> tuple[str, ...]:
    if question.options:
        return tuple(question.options[LETTERS.index(letter)] for letter in question.answers)
    return question.answers


def gold_letters(question: OpenQuestion) -> tuple[str, ...]:
    """For options in the question's text: answers such as "(B)", or "B" if that is listed."""
    letters = tuple(each.strip("()") for each in question.answers)
    if not letters or not all(len(each) == 1 and each in LETTERS for each in letters):
        return ()
    listed = LETTERS[: len(_listed_options(question))]
    bracketed = letters != question.answers
    return letters if bracketed or all(each in listed for each in letters) else ()


def _listed_options(question: OpenQuestion) -> tuple[str, ...]:
    _, *parts = re.split(r"(?m)(?<!\S)\(([A-Z])\) |^([A-Z])[.)] ", question.text)
    listed = {a or b: text for a, b, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True)}
    if len(listed) < 2 or set(listed) != set(LETTERS[: len(listed)]):
        return ()
    return tuple(listed[letter].partition("\n")[0] for letter in sorted(listed))
