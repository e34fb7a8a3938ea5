"""LitCab's first stages: sample, grade, and keep the hidden states of each answer."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float

from catto_jax import files
from catto_jax.data.grading import Graded, Grader
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.forward import token_states
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses
from catto_jax.recipes.generate import answer_entry
from catto_jax.training.litcab import MOST_WRONG, Answer, Group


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


class States:
    """Hidden states, computed once and kept by content."""

    def __init__(self, rescorer: Rescorer, grader: Grader, folder: Path) -> None:
        self._rescorer, self._grader, self._folder = rescorer, grader, folder

    def greedy(self, found: Sequence[tuple[OpenQuestion, Responses]]) -> Answered:
        questions, samples = [q for q, _ in found], [r.samples["greedy"] for _, r in found]
        graded = [
            self._grader.grade(q, each) for q, (each,) in zip(questions, samples, strict=True)
        ]
        examples = self._rescorer.examples(questions, samples)
        states = [own for (own,) in self._of(examples)]
        rows = list(zip(questions, samples, graded, examples, states, strict=True))
        return Answered(
            questions,
            [{"id": q.id, **answer_entry(sample, g)} for q, (sample,), g, _, _ in rows],
            [Answer(h[g.tokens], e.responses[0][g.tokens]) for _, _, g, e, h in rows],
            np.stack([own[0] for own in states]),
        )

    def groups(
        self, found: Sequence[tuple[OpenQuestion, Responses]]
    ) -> tuple[list[Group], dict[str, int]]:
        """For each question with a wrong sample: a right one or else the gold, and the wrong."""
        picked = [(q, *self._pick(q, responses)) for q, responses in found]
        picked = [(q, right, wrong) for q, right, wrong in picked if wrong]
        lacking = [q for q, right, _ in picked if not right]
        golds = self._rescorer.text_examples(lacking, [str(q.right_reply) for q in lacking])
        chosen = [right + wrong for _, right, wrong in picked]
        own = (
            self._rescorer.examples([q for q, *_ in picked], [[s for s, _ in c] for c in chosen])
            if picked
            else []
        )

        # A gold answer follows its question, so that both are packed into one row.
        remaining = iter(golds)
        both = [
            [e] if right else [next(remaining), e]
            for e, (_, right, _) in zip(own, picked, strict=True)
        ]
        states, groups = iter(self._of([*itertools.chain(*both)])), []
        for examples, samples in zip(both, chosen, strict=True):
            whole = [
                Answer(*each)
                for e in examples
                for each in zip(next(states), e.responses, strict=True)
            ]
            parts = [slice(None)] * (len(examples) - 1) + [graded.tokens for _, graded in samples]
            groups.append(
                [Answer(a.states[p], a.tokens[p]) for a, p in zip(whole, parts, strict=True)]
            )
        counts = {"used": len(groups), "with_gold_as_right": len(lacking)}
        return list(groups), counts | {"no_wrong_sample": len(found) - len(groups)}

    def _pick(
        self, question: OpenQuestion, responses: Responses
    ) -> tuple[list[tuple[Sample, Graded]], list[tuple[Sample, Graded]]]:
        samples = {s.text: s for s in (*responses.samples["greedy"], *responses.samples["samples"])}
        graded = [(sample, self._grader.grade(question, sample)) for sample in samples.values()]
        right = [each for each in graded if each[1].correct]
        return right[:1], [each for each in graded if not each[1].correct][:MOST_WRONG]

    def _of(self, examples: Sequence[Example]) -> list[list[Float[np.ndarray, "tokens embed"]]]:
        if not examples:
            return []
        opened = self._rescorer.opened
        name = files.digest(opened.source.fingerprint, opened.spec.dtype, fingerprint(examples))
        path, whole = self._folder / f"{name}.safetensors", None
        with contextlib.suppress(OSError, safetensors.SafetensorError):  # Absent or damaged.
            whole = safetensors.numpy.load_file(path)["states"]
        if whole is None:
            found = token_states(self._rescorer.model, examples, "hidden states")
            whole = np.concatenate([*itertools.chain(*found)])
            files.write_bytes(path, safetensors.numpy.save({"states": whole}))
        ends = np.cumsum([len(response) for each in examples for response in each.responses])
        parts = iter(np.split(whole, ends[:-1]))
        return [[next(parts) for _ in each.responses] for each in examples]
