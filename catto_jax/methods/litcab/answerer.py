"""Putting questions to a model in one way throughout, and grading what it writes.

This stands in for `generate`, which returns neither an answer's tokens nor their hidden states,
and which would word anew the questions that were read and split.
"""

import dataclasses
from collections.abc import Sequence

from catto_jax.data.records import OpenQuestion
from catto_jax.grading.grader import Grader
from catto_jax.inference.answering import Found, answer_lines, every_sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.methods.litcab.graded_states import Answered, Fitting, States
from catto_jax.predictions.returned import Line
from catto_jax.store import Store


@dataclasses.dataclass(frozen=True)
class Answerer:
    model: LanguageModel
    grader: Grader
    store: Store
    max_new_tokens: int
    one_line: bool
    seed: int
    notes: list[str] = dataclasses.field(default_factory=list)  # Of questions that were skipped.

    def greedy(self, questions: Sequence[OpenQuestion]) -> Answered:
        return self._states.greedy(self._graded(questions))

    def for_fitting(
        self,
        questions: Sequence[OpenQuestion],
        *,
        num_samples: int,
        temperature: float,
        greedy_right_only: bool,
    ) -> Fitting:
        samples = sampling(self.max_new_tokens, num_samples, temperature)
        return self._states.for_fitting(self._graded(questions, samples=samples), greedy_right_only)

    def sampled_answers(
        self, questions: Sequence[OpenQuestion], num_samples: int
    ) -> list[list[str | None]]:
        """What each sample answers, at the temperature 1. No judge is asked."""
        samples = Decoding(self.max_new_tokens, num_samples, temperature=1.0)
        return [
            [self.grader.by_rule(question, each).answer for each in own.samples["samples"]]
            for question, own in zip(
                questions, self._respond(questions, samples=samples), strict=True
            )
        ]

    def lines(self, questions: Sequence[OpenQuestion]) -> list[Line]:
        """The greedy answers, as `generate` writes them."""
        responses = self._respond(questions, samples=Decoding(self.max_new_tokens))
        found = [*zip(questions, responses, strict=True)]
        return answer_lines(found, self.grader, self.store / "judge")

    @property
    def _states(self) -> States:
        return States(Rescorer(self.model), self.grader, self.store / "states")

    def _graded(self, questions: Sequence[OpenQuestion], **more: Decoding) -> Found:
        """Those that could be answered. A judge grades all their samples at once."""
        responses = self._respond(questions, greedy=Decoding(self.max_new_tokens), **more)
        found, notes = without_skipped(questions, responses)
        self.notes.extend(notes)
        self.grader.prepare(every_sample(found), self.store / "judge")
        return found

    def _respond(self, questions: Sequence[OpenQuestion], **decodings: Decoding) -> list[Responses]:
        store = self.store / "samples"
        return respond(
            self.model, questions, decodings, store, seed=self.seed, one_line=self.one_line
        )
