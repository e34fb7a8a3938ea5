"""Putting questions to a model in one way throughout, and grading what it writes.

This stands in for `generate`, which returns neither an answer's tokens nor their hidden states,
and which would word anew the questions that were read and split.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from catto_jax.data.packing import Example, Tokens, fingerprint
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.inference.answering import Found, answer_entry, every_sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.forward import token_states
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses, respond, sampling, without_skipped
from catto_jax.methods.litcab.answers import MOST_WRONG, Answer, Answered, Group
from catto_jax.methods.litcab.settings import LitcabSettings
from catto_jax.runtime.errors import UserError
from catto_jax.store import Arrays, Store, key_of

TokenStates = Float[np.ndarray, "tokens embed"]


@dataclasses.dataclass(frozen=True)
class Answerer:
    model: LanguageModel
    grader: Grader
    store: Store
    settings: LitcabSettings
    notes: list[str] = dataclasses.field(default_factory=list)  # Of questions that were skipped.

    def respond(self, questions: Sequence[OpenQuestion], **decodings: Decoding) -> list[Responses]:
        """Ungraded, so no judge is asked."""
        store, seed, one_line = self.store / "samples", self.settings.seed, self.settings.one_line
        return respond(self.model, questions, decodings, store, seed=seed, one_line=one_line)

    def greedy(self, questions: Sequence[OpenQuestion]) -> Answered:
        found = self._judged(questions)
        return self._answered(found, self._states(self._greedy_examples(found)))

    def for_fitting(
        self, questions: Sequence[OpenQuestion]
    ) -> tuple[Answered, list[Group], dict[str, int]]:
        """The greedy answers, a group for each question with a wrong sample, and counts by use.

        Where no sample is right, the gold answer stands in.
        """
        settings, rescorer = self.settings, Rescorer(self.model)
        decoding = sampling(settings.max_new_tokens, settings.num_samples, settings.temperature)
        found = self._judged(questions, decoding)
        wanted = [each for each in found if not settings.greedy_right_only or self._is_right(*each)]
        if not wanted:
            raise UserError(
                f"Nothing is left to train on: none of the {len(found)} questions has a right "
                "greedy answer. Give easier ones, or pass `greedy_right_only=False`."
            )
        picks = ((question, *self._pick(question, responses)) for question, responses in wanted)
        if not (used := [(question, right, wrong) for question, right, wrong in picks if wrong]):
            raise UserError(
                f"Nothing is left to train on: none of the {len(wanted)} questions has a wrong "
                "sample. Give harder ones, or raise `num_samples` or `temperature`."
            )
        lacking = [question for question, right, _ in used if not right]
        golds = rescorer.text_examples(lacking, [[str(q.right_reply)] for q in lacking])
        sampled = rescorer.examples([q for q, *_ in used], [r + w for _, r, w in used])
        states = self._states([*self._greedy_examples(found), *golds, *sampled])
        greedy = self._answered(found, itertools.islice(states, len(found)))
        gold_answers = iter([Answer(next(states)[0], each.responses[0]) for each in golds])
        groups: list[Group] = []
        for (question, right, wrong), own in zip(used, states, strict=True):
            answers = [self._answer(question, *x) for x in zip(right + wrong, own, strict=True)]
            groups.append(answers if right else [next(gold_answers), *answers])
        counts = {"used": len(groups), "with_gold_as_right": len(lacking)}
        counts["no_wrong_sample"] = len(wanted) - len(groups)
        counts |= {"greedy_wrong": len(found) - len(wanted)} if settings.greedy_right_only else {}
        return greedy, groups, counts

    def _judged(self, questions: Sequence[OpenQuestion], sampled: Decoding | None = None) -> Found:
        """Of those that fit the context: a greedy answer and any samples, judged at once."""
        more = {"samples": sampled} if sampled else {}
        responses = self.respond(questions, greedy=Decoding(self.settings.max_new_tokens), **more)
        found, notes = without_skipped(questions, responses)
        self.notes.extend(notes)
        self.grader.prepare(every_sample(found), self.store / "judge")
        return found

    def _is_right(self, question: OpenQuestion, responses: Responses) -> bool:
        return bool(self.grader.grade(question, responses.samples["greedy"][0]).correct)

    def _greedy_examples(self, found: Found) -> list[Example]:
        questions, samples = [q for q, _ in found], [r.samples["greedy"] for _, r in found]
        return Rescorer(self.model).examples(questions, samples)

    def _answered(self, found: Found, states: Iterable[list[TokenStates]]) -> Answered:
        questions, lines, answers, firsts, unrated = [], [], [], [], []
        for (question, responses), (own,) in zip(found, states, strict=True):
            (sample,) = responses.samples["greedy"]
            graded = self.grader.grade(question, sample)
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

    def _pick(
        self, question: OpenQuestion, responses: Responses
    ) -> tuple[list[Sample], list[Sample]]:
        """One right sample or none, and some wrong ones."""
        samples = {s.text: s for s in (*responses.samples["greedy"], *responses.samples["samples"])}
        graded = [(each, self.grader.grade(question, each)) for each in samples.values()]
        right = [s for s, g in graded if g.correct and not g.no_confidence]
        wrong = [s for s, g in graded if g.correct is False and not g.no_confidence]
        return right[:1], wrong[:MOST_WRONG]

    def _answer(self, question: OpenQuestion, sample: Sample, states: np.ndarray) -> Answer:
        own = self.grader.by_rule(question, sample).tokens
        return Answer(states[own], np.array(sample.tokens, np.int32)[own])

    def _states(self, examples: Sequence[Example]) -> Iterator[list[TokenStates]]:
        """For each example, those of each response. Examples with one prompt share a pass."""
        trees: dict[bytes, tuple[Tokens, dict[bytes, Tokens]]] = {}
        for each in examples:
            _, branches = trees.setdefault(each.prompt.tobytes(), (each.prompt, {}))
            branches |= {response.tobytes(): response for response in each.responses}
        joined = [Example(prompt, (*branches.values(),)) for prompt, branches in trees.values()]

        def compute() -> Arrays:
            found = token_states(self.model.for_scoring(), joined, "hidden states")
            return {"states": np.concatenate([*itertools.chain(*found)])}

        key = key_of("hidden states", self.model, fingerprint(joined))
        whole = (self.store / "states").cached(key, compute)["states"]
        ends = np.cumsum([len(response) for each in joined for response in each.responses])
        keys = [(prompt, branch) for prompt, (_, branches) in trees.items() for branch in branches]
        parts = dict(zip(keys, np.split(whole, ends[:-1]), strict=True))
        for each in examples:
            yield [parts[each.prompt.tobytes(), response.tobytes()] for response in each.responses]
