"""Grading a model's samples: each one's answer, that answer's confidence, and its verdict."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import regex

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.data.thought_tags import opens_thought
from catto_jax.grading import rules
from catto_jax.grading.numerals import holds_number
from catto_jax.grading.settings import RULES, AnswerSettings
from catto_jax.grading.statements import Reading, Span, find_final_part
from catto_jax.grading.words import declines, normalize
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE, Store

Verdict = bool | str  # Or why there is none.

_PLACEHOLDER = -9999.0  # What servers write for a log-probability that they do not give.
_PATTERN_SECONDS = 3


class CustomGrader(Protocol):
    """A user's function or a judge, whose verdicts replace those of the rules."""

    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> str:
        """Changes with anything that could change a verdict."""

    def can_grade(self, question: OpenQuestion) -> bool: ...

    def verdicts(
        self, replies: Sequence[tuple[OpenQuestion, str]], store: Store
    ) -> list[Verdict]: ...


class Graded(NamedTuple):
    answer: str | None  # In a form in which equal answers are equal. None if there is none.
    confidence: float | None  # Of the answer's tokens; of all, if there is no answer.
    correct: bool | None
    span: Span | None  # Of the answer in the text.
    tokens: slice  # That the confidence is of.
    no_confidence: str = ""  # Why.
    ungraded: str = ""  # Why a custom grader gave no verdict.

    def fields(self) -> dict[str, Any]:
        """Those of a line of predictions."""
        line: dict[str, Any] = {"answer": self.answer, "confidence": self.confidence}
        line |= {} if self.correct is None else {"correct": self.correct}
        reasons = {"no_confidence": self.no_confidence, "ungraded": self.ungraded}
        return line | {name: reason for name, reason in reasons.items() if reason}


class Grader:
    """A rule finds each answer, so its confidence is the same whoever gives the verdict."""

    def __init__(
        self,
        questions: Sequence[OpenQuestion],
        settings: AnswerSettings,
        custom: CustomGrader | None = None,
    ) -> None:
        self._named_rule = next((rule for rule in RULES if rule == settings.grade), "auto")
        self._custom, self._verdicts = custom, dict[tuple[str, str], Verdict]()
        picked = [rules.rule_for(each) for each in questions if each.answers and not each.options]
        mostly_numbers = 2 * picked.count("number") > len(picked)
        self._rule_without_answers = "number" if mostly_numbers else "contains"
        try:
            self._pattern = settings.answer_pattern and regex.compile(settings.answer_pattern)
        except regex.error as error:
            raise UserError(f"`answer_pattern`: {error}. Correct the expression.") from None
        for question in questions:
            if self.rule(question) == "letter" and rules.rule_for(question) != "letter":
                raise UserError(f"{question.where}: `grade='letter'` needs 'choices'. Add them.")
            if self._named_rule == "number" and not all(
                map(holds_number, rules.gold_texts(question))
            ):
                raise UserError(
                    f"{question.where}: an answer holds no number. Use another `grade`."
                )

    @property
    def identity(self) -> tuple[int, str]:
        """What stored figures depend on besides the settings."""
        return rules.VERSION, self._custom.identity if self._custom else ""

    def rule(self, question: OpenQuestion) -> str:
        """For a question with answers, it never depends on the other rows."""
        if question.unanswerable:
            return "contains"
        if self._named_rule != "auto":
            return self._named_rule
        if question.answers or question.options:
            return rules.rule_for(question)
        return self._rule_without_answers

    def for_unlabelled(self, rule: str = "") -> "Grader":
        """It reads every question that has no options by one rule: that one, or as this does."""
        blind, own = copy.copy(self), self.rule(OpenQuestion("", "", ""))
        blind._named_rule, blind._custom = "auto", None
        blind._rule_without_answers = "number" if (rule or own) == "number" else "contains"
        return blind

    def origin(self, question: OpenQuestion) -> dict[str, str]:
        return {"grade": self.rule(question)} | ({"grader": c.name} if (c := self._custom) else {})

    def can_grade(self, question: OpenQuestion) -> bool:
        return self._custom.can_grade(question) if self._custom else question.is_labelled

    def prepare(
        self, samples: Iterable[tuple[OpenQuestion, Sample]], store: Store = NO_STORE
    ) -> None:
        """Asks a custom grader about all these at once, and again where it has failed before."""
        if not self._custom:
            return
        replies = [(q, self._reply(q, s)[1]) for q, s in samples if self.can_grade(q)]
        waiting = {(repr(question), reply): (question, reply) for question, reply in replies}
        waiting = {k: v for k, v in waiting.items() if not isinstance(self._verdicts.get(k), bool)}
        verdicts = self._custom.verdicts([*waiting.values()], store) if waiting else []
        self._verdicts.update(zip(waiting, verdicts, strict=True))

    def grade(self, question: OpenQuestion, sample: Sample) -> Graded:
        graded = self.by_rule(question, sample)
        if not self._custom or not self.can_grade(question):
            return graded
        reply = self._reply(question, sample)[1]
        if (repr(question), reply) not in self._verdicts:
            self.prepare([(question, sample)])
        verdict = self._verdicts[repr(question), reply]
        if isinstance(verdict, str):
            return graded._replace(correct=None, ungraded=verdict)
        return graded._replace(correct=verdict)

    def by_rule(self, question: OpenQuestion, sample: Sample) -> Graded:
        start, reply = self._reply(question, sample)
        found = rules.read(self.rule(question), question, reply)
        if question.unanswerable:  # Only giving no answer is right.
            is_silent = not sample.text.strip() and not sample.cut
            if is_silent or declines(reply):
                found = Reading("no answer", found.span, True)
        if self._custom and not found.answer:  # It may read what no rule can.
            found = Reading(normalize(reply) or reply.strip() or None)
        span = found.span and (start + found.span[0], start + found.span[1])
        tokens = sample.spelling(*span or ())
        correct = found.right if question.is_labelled else None
        if not self._final_part(question, sample)[1].strip():
            reason = "the reply is all thought" if sample.text.strip() else "the reply is empty"
        elif min(sample.logps[tokens]) <= _PLACEHOLDER:
            reason = "the server gave a placeholder, -9999, for a log-probability of the answer"
        else:
            return Graded(found.answer, sample.confidence(tokens), correct, span, tokens)
        return Graded(found.answer, None, correct, span, tokens, no_confidence=reason)

    def _final_part(self, question: OpenQuestion, sample: Sample) -> tuple[int, str]:
        in_thought = isinstance(question.prompt, str) and opens_thought(question.prompt)
        return find_final_part(sample.text, in_thought)

    def _reply(self, question: OpenQuestion, sample: Sample) -> tuple[int, str]:
        """What is graded, and where that starts."""
        start, text = self._final_part(question, sample)
        if not self._pattern:
            return start, text
        try:
            last = [*self._pattern.finditer(text, timeout=_PATTERN_SECONDS)][-1]
        except (IndexError, TimeoutError):
            return start, ""
        group = min(self._pattern.groups, 1)
        return start + last.start(group), last[group] or ""
