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
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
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

    def answer(
        self, questions: Sequence[OpenQuestion], num_samples: int = 0, temperature: float = 1.0
    ) -> Found:
        """Of those that fit the context: a greedy answer and any samples, all judged at once."""
        decodings = {"greedy": Decoding(self.max_new_tokens)}
        if num_samples:
            decodings["samples"] = sampling(self.max_new_tokens, num_samples, temperature)
        found, notes = without_skipped(questions, self._respond(questions, **decodings))
        self.notes.extend(notes)
        self.grader.prepare(every_sample(found), self.store / "judge")
        return found

    def sampled_answers(
        self, questions: Sequence[OpenQuestion], num_samples: int
    ) -> list[list[str | None]]:
        """What each sample answers, at the temperature 1. No judge is asked."""
        samples = Decoding(self.max_new_tokens, num_samples, temperature=1.0)
        found = zip(questions, self._respond(questions, samples=samples), strict=True)
        return [[self.grader.by_rule(q, x).answer for x in r.samples["samples"]] for q, r in found]

    def lines(self, questions: Sequence[OpenQuestion]) -> list[Line]:
        """The greedy answers, as `generate` writes them."""
        responses = self._respond(questions, samples=Decoding(self.max_new_tokens))
        found = [*zip(questions, responses, strict=True)]
        return answer_lines(found, self.grader, self.store / "judge")

    def _respond(self, questions: Sequence[OpenQuestion], **decodings: Decoding) -> list[Responses]:
        store = self.store / "samples"
        return respond(
            self.model, questions, decodings, store, seed=self.seed, one_line=self.one_line
        )
