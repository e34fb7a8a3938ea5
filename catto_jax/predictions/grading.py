"""Finding the answer in a response, and saying whether it is right."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from catto_jax.data.records import LETTERS, OpenQuestion, Request, Sample
from catto_jax.options import AnswerOptions
from catto_jax.predictions.letters import find_option
from catto_jax.predictions.numbers import as_number, find_number
from catto_jax.predictions.numerals import plain_latex
from catto_jax.predictions.phrases import Span, find_phrase, last_box, matches, normalize
from catto_jax.predictions.thoughts import blank_thoughts, opens_thought
from catto_jax.runtime.errors import UserError

_NEXT_QUESTION = re.compile(r"(?<=\S)[^\S\n]*+\n\s*+(?:Question|Q):")
_ASKS_FOR_A_DATE = re.compile(
    r"(?i)\b(?:wh(?:at|ich) year|when (?:is|was|were|did|does|do|will))\b"
)
_YEAR = re.compile(r"1\d{3}|20\d\d")
# LaTeX, or a text with no word that is like x+2, x-2, 2x or (2, 3).
_FORMULA = re.compile(
    r"\\[a-z]|\^|\A(?!.*[A-Za-z]{2}).*(?:\w ?[+=] ?\w|[(\[].*,|\d[a-rt-z]|[a-z] ?- ?\w)"
)


class Graded(NamedTuple):
    answer: str | None  # In a form in which equal answers are equal. None if there is none.
    confidence: float  # Of the answer's tokens; of all, if there is no answer.
    correct: bool | None  # None if the question has no answers.
    span: Span | None  # Of the answer in the text.
    tokens: slice  # That the confidence is of.


class Grader:
    def __init__(self, questions: Sequence[OpenQuestion], options: AnswerOptions) -> None:
        self._asked = options.grade
        golds = [each.answers[0] for each in questions if each.answers and not each.options]
        mostly_numbers = 2 * sum(as_number(gold) is not None for gold in golds) > len(golds)
        self._rule_without_answers = "number" if mostly_numbers else "contains"
        try:
            self._pattern = re.compile(options.answer_pattern) if options.answer_pattern else None
        except re.error as error:
            raise UserError(f"--answer_pattern: {error}. Correct the expression.") from None
        for question in questions:
            if self._asked == "letter" and not question.options:
                raise UserError(f"{question.where}: --grade=letter needs 'choices'. Add them.")
            if self._asked == "number" and None in map(find_number, self._golds(question)):
                raise UserError(
                    f"{question.where}: an answer holds no number. Use another --grade."
                )

    def rule(self, question: OpenQuestion) -> str:
        """For a question with answers, it never depends on the other rows."""
        if self._asked != "auto":
            return self._asked
        if question.options:
            return "letter"
        if not question.answers:
            return self._rule_without_answers
        if not all(map(as_number, question.answers)):
            return "contains"
        # A year is seldom the last number in its sentence: "in 1969, on Apollo 11".
        is_year = all(map(_YEAR.fullmatch, question.answers))
        if is_year and _ASKS_FOR_A_DATE.search(_asked_text(question)):
            return "contains"
        return "number"

    def grade(self, question: OpenQuestion, sample: Sample) -> Graded:
        in_thought = isinstance(question.prompt, str) and opens_thought(question.prompt)
        start, text = _locate_own_part(sample.text, in_thought)
        first, last = self._narrow(text)
        start, text = start + first, text[first:last]
        rule, golds = self.rule(question), self._golds(question)
        if rule == "letter":
            answer, span = find_option(text, question.options) or (None, None)
            right = answer in golds
        elif rule == "number":
            number = find_number(text, _asked_text(question))
            answer, span = (number.text, number.span) if number else (None, None)
            right = any(number and gold and number.equals(gold) for gold in map(find_number, golds))
        else:
            span = find_phrase(text)
            phrase = text[slice(*span)]
            answer = normalize(phrase) or None
            right = any(_is_phrase(gold, text, span, exact=rule == "exact") for gold in golds)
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


def _asked_text(question: OpenQuestion) -> str:
    prompt = question.bare or question.prompt
    if isinstance(prompt, list):
        return "\n".join(turn["content"] for turn in prompt)
    return prompt.text if isinstance(prompt, Request) else prompt


def _is_phrase(gold: str, text: str, span: Span, *, exact: bool) -> bool:
    """Words are compared without their punctuation. In a formula, signs and brackets count."""
    phrase = text[slice(*span)]
    same_words = matches(normalize(phrase), [gold], exact=exact)
    if not _FORMULA.search(gold):
        return same_words
    if span != last_box(text):
        return same_words and plain_latex(gold).lower() in plain_latex(text[span[0] :]).lower()
    boxed, wanted = plain_latex(phrase), plain_latex(gold)
    return boxed in (wanted, f"{{{wanted}}}") or boxed.partition("=")[2] == wanted


def own_part(response: str) -> str:
    """Without thoughts, and without the further questions that a base model goes on to ask."""
    return _locate_own_part(response)[1]


def _locate_own_part(response: str, in_thought: bool = False) -> tuple[int, str]:
    """Where it starts, and its text."""
    opening = "<think>" if in_thought else ""
    start, text = 0, blank_thoughts(opening + response)[len(opening) :]
    if text != response:
        start, text = len(text) - len(text.lstrip()), text.strip()
    return start, _NEXT_QUESTION.split(text, maxsplit=1)[0]
