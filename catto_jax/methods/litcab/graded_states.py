"""Graded answers with their hidden states, to which the layer and the baselines are fitted."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from catto_jax import metrics
from catto_jax.data.packing import Example, Tokens, fingerprint
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.inference.answering import Found, answer_entry
from catto_jax.inference.forward import token_states
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses
from catto_jax.methods.litcab.fitting import MOST_WRONG, Answer, Group
from catto_jax.predictions.returned import Line
from catto_jax.runtime.errors import UserError
from catto_jax.store import Arrays, Store, key_of

TokenStates = Float[np.ndarray, "tokens embed"]


@dataclasses.dataclass(frozen=True)
class Answered:
    """Questions with their greedy answers, which every method gives a confidence to."""

    questions: list[OpenQuestion]
    lines: list[Line]  # As `generate` writes them.
    answers: list[Answer]
    question_states: Float[np.ndarray, "n embed"]  # Of each prompt's last token.
    # Those whose answer is empty or ungraded, with their lines. Nothing is fitted to them.
    unrated: Sequence[tuple[OpenQuestion, Line]] = ()

    @property
    def every_line(self) -> list[Line]:
        return [*self.lines, *(line for _, line in self.unrated)]

    def with_confidence(self, confidences: Sequence[float] | np.ndarray) -> list[Line]:
        """A line for every question. Those that were not rated, or are NaN, have no confidence."""
        unread = {"confidence": None, "no_confidence": "no confidence could be read"}
        ungraded = {"confidence": None, "no_confidence": "an ungraded answer is not rated"}
        return [ungraded | line | {"confidence": None} for _, line in self.unrated] + [
            line | (unread if np.isnan(value) else {"confidence": float(value)})
            for line, value in zip(self.lines, confidences, strict=True)
        ]

    @property
    def correct(self) -> np.ndarray:
        return np.array([line["correct"] for line in self.lines], int)

    def confidence(self, whole: bool = False) -> Float[np.ndarray, " n"]:
        """The model's own: the geometric mean of an answer's probabilities, or their product."""
        means = np.array([line["confidence"] for line in self.lines])
        return means ** [len(answer.tokens) for answer in self.answers] if whole else means

    def brier(self, confidence: Float[np.ndarray, " n"]) -> float:
        scores = metrics.top_brier_score(
            confidence=jnp.asarray(confidence), correct=jnp.asarray(self.correct)
        )
        return float(scores.mean())


class Splits(NamedTuple):
    training: Answered
    validation: Answered
    test: Answered  # Nothing is fitted to these.


class Fitting(NamedTuple):
    """The questions that the layer and the baselines are fitted to."""

    greedy: Answered
    groups: list[Group]  # Of each with a wrong sample: a right one or else the gold, and the wrong.
    counts: dict[str, int]


class _Pick(NamedTuple):
    question: OpenQuestion
    right: list[Sample]  # One or none.
    wrong: list[Sample]


class States:
    """Hidden states, computed once and kept by content."""

    def __init__(self, rescorer: Rescorer, grader: Grader, store: Store) -> None:
        self._rescorer, self._grader, self._store = rescorer, grader, store

    def greedy(self, found: Found) -> Answered:
        return self._answered(found, self._of(self._greedy_examples(found)))

    def for_fitting(self, found: Found, greedy_right_only: bool) -> Fitting:
        wanted = [each for each in found if not greedy_right_only or self._is_right(*each)]
        picks = [pick for each in wanted if (pick := self._pick(*each)).wrong]
        questions, samples = [p.question for p in picks], [p.right + p.wrong for p in picks]
        lacking = [pick.question for pick in picks if not pick.right]
        golds = self._rescorer.text_examples(lacking, [str(q.right_reply) for q in lacking])
        sampled = self._rescorer.examples(questions, samples)
        states = self._of([*self._greedy_examples(found), *golds, *sampled])
        greedy = self._answered(found, itertools.islice(states, len(found)))
        gold_answers = iter([Answer(next(states)[0], each.responses[0]) for each in golds])
        groups: list[Group] = []
        for pick, chosen, own in zip(picks, samples, states, strict=True):
            answers = [self._answer(pick.question, *each) for each in zip(chosen, own, strict=True)]
            groups.append(answers if pick.right else [next(gold_answers), *answers])
        counts = {"used": len(groups), "with_gold_as_right": len(lacking)}
        counts["no_wrong_sample"] = len(wanted) - len(groups)
        counts |= {"greedy_wrong": len(found) - len(wanted)} if greedy_right_only else {}
        if not wanted:
            raise UserError(
                f"Nothing is left to train on: none of the {len(found)} questions has a right "
                "greedy answer. Give easier ones, or pass `greedy_right_only=False`."
            )
        if not groups:
            raise UserError(
                f"Nothing is left to train on: none of the {len(wanted)} questions has a wrong "
                "sample. Give harder ones, or raise `num_samples` or `temperature`."
            )
        return Fitting(greedy, groups, counts)

    def _is_right(self, question: OpenQuestion, responses: Responses) -> bool:
        return bool(self._grader.grade(question, responses.samples["greedy"][0]).correct)

    def _greedy_examples(self, found: Found) -> list[Example]:
        questions, samples = [q for q, _ in found], [r.samples["greedy"] for _, r in found]
        return self._rescorer.examples(questions, samples)

    def _answered(self, found: Found, states: Iterable[list[TokenStates]]) -> Answered:
        questions, lines, answers, firsts, unrated = [], [], [], [], []
        for (question, responses), (own,) in zip(found, states, strict=True):
            (sample,) = responses.samples["greedy"]
            graded = self._grader.grade(question, sample)
            line = {"id": question.id, **answer_entry(sample, graded)}
            if graded.no_confidence or graded.ungraded:
                unrated.append((question, line))
                continue
            questions.append(question)
            lines.append(line)
            answers.append(self._answer(question, sample, own))
            firsts.append(own[0])
        if not lines:
            question, line = unrated[0]
            raise UserError(
                f"None of {len(found)} greedy answer(s) has both a confidence and a verdict "
                f"({question.where}: {line.get('ungraded') or line['no_confidence']}). Check the "
                "prompt and `grade`."
            )
        return Answered(questions, lines, answers, np.stack(firsts), unrated)

    def _pick(self, question: OpenQuestion, responses: Responses) -> _Pick:
        samples = {s.text: s for s in (*responses.samples["greedy"], *responses.samples["samples"])}
        graded = [(each, self._grader.grade(question, each)) for each in samples.values()]
        right = [s for s, g in graded if g.correct and not g.no_confidence]
        wrong = [s for s, g in graded if g.correct is False and not g.no_confidence]
        return _Pick(question, right[:1], wrong[:MOST_WRONG])

    def _answer(self, question: OpenQuestion, sample: Sample, states: np.ndarray) -> Answer:
        own = self._grader.by_rule(question, sample).tokens
        return Answer(states[own], np.array(sample.tokens, np.int32)[own])

    def _of(self, examples: Sequence[Example]) -> Iterator[list[TokenStates]]:
        """For each example, those of each response. Examples with one prompt share a pass."""
        trees: dict[bytes, tuple[Tokens, dict[bytes, Tokens]]] = {}
        for each in examples:
            _, branches = trees.setdefault(each.prompt.tobytes(), (each.prompt, {}))
            branches |= {response.tobytes(): response for response in each.responses}
        joined = [Example(prompt, (*branches.values(),)) for prompt, branches in trees.values()]
        model = self._rescorer.model

        def compute() -> Arrays:
            found = token_states(model.for_scoring(), joined, "hidden states")
            return {"states": np.concatenate([*itertools.chain(*found)])}

        key = key_of("hidden states", model, fingerprint(joined))
        whole = self._store.cached(key, compute)["states"]
        ends = np.cumsum([len(response) for each in joined for response in each.responses])
        keys = [(prompt, branch) for prompt, (_, branches) in trees.items() for branch in branches]
        parts = dict(zip(keys, np.split(whole, ends[:-1]), strict=True))
        for each in examples:
            yield [parts[each.prompt.tobytes(), response.tobytes()] for response in each.responses]
