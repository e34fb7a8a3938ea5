"""The probabilities of responses that are already written, with a LitCab layer or without."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from catto_jax.data.examples import option_examples
from catto_jax.data.packing import Example, Tokens
from catto_jax.data.records import OpenQuestion, Question, Sample
from catto_jax.inference.forward import token_stats
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.responses import Responses, prompt_as_read, prompt_tokens
from catto_jax.models import litcab
from catto_jax.store import NO_STORE, Store


class Rescorer:
    def __init__(self, model: LanguageModel, layer: str | litcab.FittedLayer = "") -> None:
        """`layer` is a LitCab layer or its file, which is checked at once."""
        self.model = model.open()
        self._layer = litcab.load(layer, model.name, model.fingerprint) if layer else None

    def examples(
        self, questions: Sequence[OpenQuestion], samples: Sequence[Sequence[Sample]]
    ) -> list[Example]:
        """Each question with the very tokens that the model wrote."""
        return [
            Example(prompt, tuple(np.array(sample.tokens, np.int32) for sample in own))
            for prompt, own in zip(prompt_tokens(self.model, questions), samples, strict=True)
        ]

    def text_examples(
        self, questions: Sequence[OpenQuestion], texts: Sequence[Sequence[str]]
    ) -> list[Example]:
        """Each question with its texts as responses. One space parts them from a plain prompt."""
        asked = []
        for question, own in zip(questions, texts, strict=True):
            gets_space = prompt_as_read(self.model, question)[-1:] not in ("", " ", "\n")
            replies = tuple(text.removeprefix(" ") if gets_space else text for text in own)
            asked.append(Question(question.id, question.where, question.prompt, replies, None))
        examples = option_examples(asked, self.model.encoder)
        self.model.check_tokens(examples)
        return examples

    def responses(
        self, questions: Sequence[OpenQuestion], responses: Sequence[Responses]
    ) -> list[Responses]:
        flat = [[*itertools.chain(*each.samples.values())] for each in responses]
        examples = [each for each in self.examples(questions, flat) if each.responses]
        stats = itertools.chain(
            *token_stats(self.model.for_scoring(), examples, "scoring", self._layer)
        )

        def scored(sample: Sample) -> Sample:
            return dataclasses.replace(sample, logps=next(stats).target_logp.tolist())

        return [
            Responses({k: [*map(scored, v)] for k, v in each.samples.items()}, each.skipped)
            for each in responses
        ]

    def texts(
        self,
        questions: Sequence[OpenQuestion],
        texts: Sequence[Sequence[str]],
        store: Store = NO_STORE,
    ) -> list[list[Sample] | None]:
        """Each question's texts, as if the model had written them; None past its context."""
        examples, limit = self.text_examples(questions, texts), self.model.spec.max_length
        fits = [len(each.prompt) + max(map(len, each.responses)) <= limit for each in examples]
        fitting = [*itertools.compress(examples, fits)]

        def logps(some: Sequence[Example]) -> list[list[list[float]]]:
            stats = token_stats(self.model.for_scoring(), some, "scoring", self._layer)
            return [[each.target_logp.tolist() for each in own] for own in stats]

        def sample(tokens: Tokens, own: list[float]) -> Sample:
            text, ends = self.model.encoder.spell(tokens.tolist())
            return Sample(text, own, ends)

        found = iter(store.each(("texts", self.model, self._layer), fitting, logps, "scoring"))
        return [
            [*map(sample, each.responses, next(found))] if fit else None
            for each, fit in zip(examples, fits, strict=True)
        ]
