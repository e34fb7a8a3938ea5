"""The probabilities of responses that are already written, with a LitCab layer or without."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from catto_jax.data.examples import option_examples
from catto_jax.data.packing import Example
from catto_jax.data.records import OpenQuestion, Question, Sample
from catto_jax.inference.forward import token_stats
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.responses import Responses, prompt_tokens
from catto_jax.models import litcab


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
        self, questions: Sequence[OpenQuestion], texts: Sequence[str]
    ) -> list[Example]:
        """Each question with one text as its response."""
        pairs = zip(questions, texts, strict=True)
        asked = [Question(q.id, q.where, q.prompt, (text,), None) for q, text in pairs]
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

    def texts(self, questions: Sequence[OpenQuestion], texts: Sequence[str]) -> list[Sample | None]:
        """Each text as if the model had written it; None where it passes the model's context."""
        examples, limit = self.text_examples(questions, texts), self.model.spec.max_length
        fitting = [example for example in examples if example.tokens <= limit]
        stats = iter(list(token_stats(self.model.for_scoring(), fitting, "scoring", self._layer)))

        def sample(example: Example) -> Sample:
            text, ends = self.model.encoder.spell(example.responses[0].tolist())
            return Sample(text, next(stats)[0].target_logp.tolist(), ends)

        return [sample(example) if example.tokens <= limit else None for example in examples]
