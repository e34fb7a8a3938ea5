"""Finding the answer in a response, and saying whether it is right."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from catto_jax.data.records import LETTERS, OpenQuestion, Sample
from catto_jax.options import AnswerOptions
from catto_jax.runtime.errors import UserError

Span = tuple[int, int]

_MARKER = (
    r"(?i:(?<!this )(?:answer|option|choice|guess)[*_\s]{0,3}(?:is\b|:|=)[\s:*_]*(?:option\s+)?)"
)
_OPENING = r"[(\[<`_*\"']*"
# "A" and "I" are also words, which another word follows; and so is any small letter.
_LETTER = (
    r"(?![AI] (?!because|since|as\b|is\b)[a-z])(?!I['’])(?![a-z] \w)([A-Za-z])(?![^\W_]|-\w|\.\w)"
)
_LETTER_PATTERNS = (
    rf"(?:{_MARKER}{_OPENING}|\\boxed\{{){_LETTER}",
    r"\A[\W_]*([A-Za-z])[\W_]*\Z",
    r"(?m)(?:^\W*|\(|(?i:option) )([A-Z])(?:[.):\]*](?!\w)|$|(?= is (?:the )?(?:correct|right)))",
)
_ALTERNATIVE = re.compile(r"\W{0,2}(?:,|/|\bor|\band)\W{0,2}[A-Z](?![\w']| [a-z])")
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d{1,99}|(?=\.\d))"
_NUMBER = (
    r"((?<![\w.])(?:[-−]\\?\$?)?(?:\\d?frac\{\d{1,99}\}\{[1-9]\d{0,99}\}"
    rf"|(?:\d{{1,99}} )?\d{{1,99}}/[1-9]\d{{0,99}}|{_DIGITS}(?:\.\d{{1,99}})?))"
)
_NEXT_QUESTION = re.compile(r"(?<=\S)\s*\n\s*(?:Question|Q):")


class Graded(NamedTuple):
    answer: str | None  # In a form in which equal answers are equal. None if there is none.
    confidence: float  # Of the answer's tokens; of all, if there is no answer.
    correct: bool | None  # None if the question has no answers.
    span: Span | None  # Of the answer in the text.
    tokens: slice  # That the confidence is of.


class Grader:
    def __init__(self, questions: Sequence[OpenQuestion], options: AnswerOptions) -> None:
        golds = [text for each in questions if not each.options for text in each.answers]
        numbers = golds and all(re.fullmatch(_NUMBER, text) for text in golds)
        self._open = "number" if numbers else "contains"
        self._asked = options.grade
        try:
            self._pattern = re.compile(options.answer_pattern) if options.answer_pattern else None
        except re.error as error:
            raise UserError(f"--answer_pattern: {error}. Correct the expression.") from None
        for question in questions:
            if self._asked == "letter" and not question.options:
                raise UserError(f"{question.where}: --grade=letter needs 'choices'. Add them.")
            if self._asked == "number" and None in map(_number_in, self._golds(question)):
                raise UserError(
                    f"{question.where}: an answer holds no number. Use another --grade."
                )

    def rule(self, question: OpenQuestion) -> str:
        if self._asked != "auto":
            return self._asked
        return "letter" if question.options else self._open

    def grade(self, question: OpenQuestion, sample: Sample) -> Graded:
        start, end = self._narrow(own_part(sample.text))
        text, rule, golds = sample.text[start:end], self.rule(question), self._golds(question)
        if rule == "letter":
            answer, span = find_option(text, question.options) or (None, None)
            right = answer in golds
        elif rule == "number":
            span = find_number(text)
            answer = _number_in(text)
            right = answer in map(_number_in, golds)
        else:
            span = find_phrase(text)
            answer = normalize(text[slice(*span)]) or None
            right = matches(answer or "", golds, exact=rule == "exact")
        where = (start + span[0], start + span[1]) if answer and span else None
        tokens = sample.spelling(*where or ())
        return Graded(answer, sample.confidence(tokens), right if golds else None, where, tokens)

    def _narrow(self, text: str) -> Span:
        if not self._pattern:
            return 0, len(text)
        spans = [each.span(min(self._pattern.groups, 1)) for each in self._pattern.finditer(text)]
        return spans[-1] if spans else (0, 0)

    def _golds(self, question: OpenQuestion) -> Sequence[str]:
        if question.options and self.rule(question) != "letter":
            return [question.options[LETTERS.index(letter)] for letter in question.answers]
        return question.answers


def own_part(response: str) -> str:
    """Without the further questions that a base model goes on to ask itself."""
    return _NEXT_QUESTION.split(response, maxsplit=1)[0]


def find_letter(text: str, options: int) -> tuple[str, Span] | None:
    """The option that a text names. One that names several, like a copy of the list, has none."""
    for pattern in _LETTER_PATTERNS:
        found = [m for m in re.finditer(pattern, text) if m[1].upper() in LETTERS[:options]]
        if found:
            alone = len({match[1].upper() for match in found}) == 1
            alone &= not _ALTERNATIVE.match(text, found[0].end(1))
            return (found[0][1].upper(), found[0].span(1)) if alone else None
    return None


def find_option(text: str, options: Sequence[str]) -> tuple[str, Span] | None:
    """By its letter, or else by its text if the answer is nothing but that."""
    span = find_phrase(text)
    named = [i for i, each in enumerate(options) if matches(text[slice(*span)], [each], exact=True)]
    return find_letter(text, len(options)) or (
        (LETTERS[named[0]], span) if len(named) == 1 else None
    )


def find_number(text: str) -> Span | None:
    """The last number that is marked as the answer, or else the last of all."""
    marked = rf"(?:####\s*|\\boxed\{{|{_MARKER})(?:[-+*/×\d\s.,$]{{1,60}}=\s*)?\\?\$?"
    for before in (marked, ""):
        found = [match.span(1) for match in re.finditer(before + _NUMBER, text)]
        if found := [span for span in found if re.search(r"\d", text[slice(*span)])]:
            return found[-1]
    return None


def find_phrase(text: str) -> Span:
    """The rest of the line after "the answer is", or else the whole text."""
    found = list(
        re.finditer(r"(?i)(?<!this )\banswer\W{0,3}(?:is\b|:)[\s:*_]*((?:.*[\w+#])?)", text)
    )
    return found[-1].span(1) if found else (0, len(text))


def normalize(text: str) -> str:
    """Without letter case, accents, punctuation and a first article. Signs stay: -1, A+, C#."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = re.sub(r"['’]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.", "", plain.casefold())
    words = re.findall(
        r"(?<!\w)-\d+(?:\.\d+)?|\d+\.\d+|\b[a-z](?:\+\+?|#|-)(?![\w-])|[^\W_]+", plain
    )
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])


def matches(answer: str, golds: Sequence[str], *, exact: bool) -> bool:
    """Whether the answer is one of the right ones or, unless `exact`, holds one as whole words."""
    given, right = normalize(answer), filter(None, map(normalize, golds))
    return any(given == gold if exact else f" {gold} " in f" {given} " for gold in right)


def _number_in(text: str) -> str | None:
    if not (span := find_number(text)):
        return None
    number = re.sub(r"frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text[slice(*span)])
    size = sum(map(Fraction, re.sub(r"[^\d./ ]", "", number).split()))
    return str(-size if number[0] in "-−" else size)
