"""LitCab's first stages: sample, grade, and keep the hidden states of each answer."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from catto_jax import metrics
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.answering import answer_entry
from catto_jax.inference.forward import token_states
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses
from catto_jax.methods.litcab.fitting import MOST_WRONG, Answer, Group
from catto_jax.predictions.grading import Grader
from catto_jax.runtime import caches, files


@dataclasses.dataclass(frozen=True)
class Answered:
    """Questions with their greedy answers, which every method gives a confidence to."""

    questions: list[OpenQuestion]
    lines: list[dict[str, Any]]  # As `generate` writes them.
    answers: list[Answer]
    question_states: Float[np.ndarray, "n embed"]  # Of each prompt's last token.

    @property
    def correct(self) -> np.ndarray:
        return np.array([line["correct"] for line in self.lines], int)

    def brier(self, confidence: Float[np.ndarray, " n"]) -> float:
        scores = metrics.top_brier_score(
            confidence=jnp.asarray(confidence), correct=jnp.asarray(self.correct)
        )
        return float(scores.mean())


class _Pick(NamedTuple):
    question: OpenQuestion
    right: list[Sample]  # One or none.
    wrong: list[Sample]


class States:
    """Hidden states, computed once and kept by content."""

    def __init__(self, rescorer: Rescorer, grader: Grader, folder: Path) -> None:
        self._rescorer, self._grader, self._folder = rescorer, grader, folder

    def greedy(self, found: Sequence[tuple[OpenQuestion, Responses]]) -> Answered:
        questions, samples = [q for q, _ in found], [r.samples["greedy"] for _, r in found]
        states = [own for (own,) in self._of(self._rescorer.examples(questions, samples))]
        lines, answers = [], []
        for question, (sample,), own in zip(questions, samples, states, strict=True):
            lines.append(
                {"id": question.id, **answer_entry(sample, self._grader.grade(question, sample))}
            )
            answers.append(self._answer(question, sample, own))
        return Answered(questions, lines, answers, np.stack([own[0] for own in states]))

    def groups(
        self, found: Sequence[tuple[OpenQuestion, Responses]]
    ) -> tuple[list[Group], dict[str, int]]:
        """For each question with a wrong sample: a right one or else the gold, and the wrong."""
        picks = [pick for each in found if (pick := self._pick(*each)).wrong]
        questions, samples = [p.question for p in picks], [p.right + p.wrong for p in picks]
        lacking = [pick.question for pick in picks if not pick.right]
        golds = self._rescorer.text_examples(lacking, [str(q.right_reply) for q in lacking])
        gold_answers = (
            Answer(own, example.responses[0])
            for example, (own,) in zip(golds, self._of(golds), strict=True)
        )
        groups: list[Group] = []
        states = self._of(self._rescorer.examples(questions, samples))
        for pick, chosen, own in zip(picks, samples, states, strict=True):
            answers = [self._answer(pick.question, *each) for each in zip(chosen, own, strict=True)]
            groups.append(answers if pick.right else [next(gold_answers), *answers])
        counts = {"used": len(groups), "with_gold_as_right": len(lacking)}
        return groups, counts | {"no_wrong_sample": len(found) - len(groups)}

    def _pick(self, question: OpenQuestion, responses: Responses) -> _Pick:
        samples = {s.text: s for s in (*responses.samples["greedy"], *responses.samples["samples"])}
        right = [s for s in samples.values() if self._grader.grade(question, s).correct]
        wrong = [s for s in samples.values() if s not in right]
        return _Pick(question, right[:1], wrong[:MOST_WRONG])

    def _answer(self, question: OpenQuestion, sample: Sample, states: np.ndarray) -> Answer:
        own = self._grader.grade(question, sample).tokens
        return Answer(states[own], np.array(sample.tokens, np.int32)[own])

    def _of(self, examples: Sequence[Example]) -> list[list[Float[np.ndarray, "tokens embed"]]]:
        if not examples:
            return []
        model = self._rescorer.model
        name = files.digest(model.fingerprint, model.spec.dtype, fingerprint(examples))

        def compute() -> caches.Arrays:
            found = token_states(model.for_scoring(), examples, "hidden states")
            return {"states": np.concatenate([*itertools.chain(*found)])}

        whole = caches.cached(self._folder, name, compute)["states"]
        ends = np.cumsum([len(response) for each in examples for response in each.responses])
        parts = iter(np.split(whole, ends[:-1]))
        return [[next(parts) for _ in each.responses] for each in examples]
