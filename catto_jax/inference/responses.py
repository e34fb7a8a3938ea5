"""Responses to questions, from a model here or behind an endpoint."""

import dataclasses
from collections.abc import Mapping, Sequence

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.options import SamplingOptions
from catto_jax.runtime.errors import UserError


@dataclasses.dataclass(frozen=True)
class Responses:
    """One question's samples by the name of their decoding, or why there are none."""

    samples: dict[str, list[Sample]]
    skipped: str = ""


def sampling(options: SamplingOptions) -> Decoding:
    if not options.temperature:
        return Decoding(options.max_new_tokens)
    return Decoding(
        options.max_new_tokens,
        samples=options.num_samples,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
    )


def respond(
    questions: Sequence[OpenQuestion],
    decodings: Mapping[str, Decoding],
    options: SamplingOptions,
    journal: Journal,
) -> list[Responses]:
    """What the journal holds is not computed again."""
    if options.base_url:
        from catto_jax.inference import hosted_responses  # The client is slow to import.

        results = hosted_responses.respond(questions, [*decodings.values()], options, journal)
    else:
        from catto_jax.inference import local_responses

        results = local_responses.respond(questions, [*decodings.values()], options, journal)
    if all(isinstance(result, str) for result in results):
        raise UserError(
            f"No row could be answered ({questions[0].where}: {results[0]}). Shorten the prompts, "
            "or lower --max_new_tokens."
        )
    return [
        Responses({}, result)
        if isinstance(result, str)
        else Responses(dict(zip(decodings, result, strict=True)))
        for result in results
    ]


def without_skipped(
    questions: Sequence[OpenQuestion], responses: Sequence[Responses]
) -> tuple[list[tuple[OpenQuestion, Responses]], list[str]]:
    """The questions that were answered, and a note of any others."""
    found = list(zip(questions, responses, strict=True))
    skipped = [f"{question.where}: {each.skipped}" for question, each in found if each.skipped]
    notes = [f"{len(skipped)} question(s) were skipped (first: {first})." for first in skipped[:1]]
    return [each for each in found if not each[1].skipped], notes
