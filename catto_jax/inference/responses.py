"""Responses to questions, from a model here or behind an endpoint."""

import dataclasses
from collections.abc import Mapping, Sequence

from catto_jax.data.records import Messages, OpenQuestion, Request, Sample
from catto_jax.data.tokens import Exchange
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.hosted.responses import hosted_samples
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.local_responses import local_samples
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE, Store


@dataclasses.dataclass(frozen=True)
class Responses:
    """One question's samples by the name of their decoding, or why there are none."""

    samples: dict[str, list[Sample]]
    skipped: str = ""


def sampling(
    max_new_tokens: int, samples: int, temperature: float, top_k: int = 0, top_p: float = 1.0
) -> Decoding:
    """At the temperature 0 all samples would be alike, so there is one."""
    if not temperature:
        return Decoding(max_new_tokens)
    return Decoding(max_new_tokens, samples, temperature, top_k, top_p)


def respond(
    model: LanguageModel | HostedModel,
    questions: Sequence[OpenQuestion],
    decodings: Mapping[str, Decoding],
    store: Store = NO_STORE,
    *,
    seed: int = 0,
    one_line: bool = False,
    batch_size: int = 0,
    amateur: LanguageModel | None = None,
) -> list[Responses]:
    """What the store holds is not computed again. The keywords are `generate`'s."""
    listed = [*decodings.values()]
    if isinstance(model, HostedModel):
        results = hosted_samples(model, questions, listed, store, seed, one_line)
    else:
        results = local_samples(
            model,
            questions,
            listed,
            store,
            seed=seed,
            one_line=one_line,
            batch_size=batch_size,
            amateur=amateur,
        )
    if all(isinstance(result, str) for result in results):
        raise UserError(
            f"No row could be answered ({questions[0].where}: {results[0]}). Shorten the prompts, "
            "or lower `max_new_tokens`."
        )
    return [
        Responses({}, result)
        if isinstance(result, str)
        else Responses(dict(zip(decodings, result, strict=True)))
        for result in results
    ]


def prompt_as_read(model: LanguageModel | HostedModel, question: OpenQuestion) -> str | Messages:
    """The text that the model continues. A chat endpoint keeps its own, so there, what is sent."""
    prompt = question.prompt
    if isinstance(model, HostedModel):
        return prompt.as_messages() if isinstance(prompt, Request) else prompt
    return model.encoder.prompt_text(Exchange(prompt, (), {}, question.where))


def without_skipped(
    questions: Sequence[OpenQuestion], responses: Sequence[Responses]
) -> tuple[list[tuple[OpenQuestion, Responses]], list[str]]:
    """The questions that were answered, and a note of any others."""
    found = list(zip(questions, responses, strict=True))
    skipped = [f"{question.where}: {each.skipped}" for question, each in found if each.skipped]
    notes = [f"{len(skipped)} question(s) were skipped (first: {first})." for first in skipped[:1]]
    return [each for each in found if not each[1].skipped], notes
