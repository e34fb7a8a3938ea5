"""The arrays that estimators read, from answers and their samples."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from catto_jax.data.records import OpenQuestion
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.similarity import Similarity
from catto_jax.inference.verdicts import is_it_right, verdict_logps
from catto_jax.store import Store

SAMPLES, LOGPS = "samples", "log-probabilities"
SAMPLE_LOGPS, MODEL = "the samples' log-probabilities", "a model"
SIMILARITY = "comparisons"
# What each attribute of `Answers` takes.
NEEDS = {
    "token_logps": {LOGPS},
    "is_token": {LOGPS},
    "is_sample": {SAMPLES},
    "same": {SAMPLES},
    "similarities": {SAMPLES, SIMILARITY},
    "classes": {SAMPLES, SIMILARITY},
    "sample_logps": {SAMPLES, SAMPLE_LOGPS},
    "verdict_logps": {MODEL},
}


class Reply(NamedTuple):
    said: str  # The part that gives the answer or, where no rule finds one, all but any thought.
    answer: str | None  # In a form in which equal answers are equal.
    logps: Sequence[float]  # Of the tokens of what is said. Empty if they are not known.


class Case(NamedTuple):
    question: OpenQuestion
    reply: Reply
    samples: Sequence[Reply]

    def texts(self) -> list[str]:
        """What the reply says, and each sample. Equal answers get the first one's words."""
        replies, first = (self.reply, *self.samples), dict[str, str]()
        return [first.setdefault(x.answer, x.said) if x.answer else x.said for x in replies]


class Evidence:
    """`read` gives the attribute of `Answers` that it names, and computes each once."""

    def __init__(
        self,
        cases: Sequence[Case],
        similarity: Similarity,
        model: LanguageModel | HostedModel | None,
        store: Store,
    ) -> None:
        self._cases, self._similarity, self._model, self._store = cases, similarity, model, store
        self.read = functools.cache(lambda name: _padded(getattr(self, f"_{name}")()))

    def _token_logps(self) -> list[Sequence[float]]:
        return [case.reply.logps for case in self._cases]

    def _is_token(self) -> list[list[bool]]:
        return [[True] * len(case.reply.logps) for case in self._cases]

    def _is_sample(self) -> list[list[bool]]:
        return [[True] * len(case.samples) for case in self._cases]

    def _same(self) -> list[list[float]]:
        return [
            [float(x.answer is not None and x.answer == case.reply.answer) for x in case.samples]
            for case in self._cases
        ]

    def _similarities(self) -> list[list[float]]:
        claims = [(x.question.text, x.reply.said, s) for x in self._cases for s in x.texts()[1:]]
        found = iter(self._similarity(claims))
        return [[*itertools.islice(found, len(case.samples))] for case in self._cases]

    def _classes(self) -> list[list[int]]:
        groups = [(case.question.text, case.texts()[1:]) for case in self._cases]
        return self._similarity.classes(groups)

    def _sample_logps(self) -> list[list[float]]:
        """An empty sample may list none, and then counts as the least likely of the others."""
        found = [
            [sum(x.logps) if x.logps else np.nan for x in case.samples] for case in self._cases
        ]
        return [np.where(np.isnan(own), np.fmin.reduce(own), own).tolist() for own in found]

    def _verdict_logps(self) -> np.ndarray:
        assert self._model
        asked = [is_it_right(case.question.text, case.reply.said) for case in self._cases]
        return verdict_logps(self._model, asked, self._store)


def _padded(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    flat, lengths = np.concatenate(rows), np.array([*map(len, rows)])
    table = np.zeros((len(rows), lengths.max()), flat.dtype)
    table[np.arange(lengths.max())[None] < lengths[:, None]] = flat
    return table
