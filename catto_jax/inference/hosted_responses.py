"""Samples from an endpoint, one request each: many servers ignore `n`."""

import itertools
from collections.abc import Sequence
from typing import Any

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.hosted import Json, Refusal, prompt_fields, send_all
from catto_jax.inference.journal import Journal
from catto_jax.options import SamplingOptions
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

_NEVER = -9999.0  # A log-probability whose probability is 0, and which JSON can hold.


def respond(
    questions: Sequence[OpenQuestion],
    decodings: Sequence[Decoding],
    options: SamplingOptions,
    journal: Journal,
) -> list[list[list[Sample]] | str]:
    """For each question, each decoding's samples; or why it was skipped."""
    if any(decoding.beams > 1 or decoding.contrastive for decoding in decodings):
        raise UserError("An endpoint can only sample. Leave out --num_beams and --contrastive.")
    requests = [
        _request(question, decoding, number, options)
        for question in questions
        for decoding in decodings
        for number in range(decoding.samples)
    ]
    replies = iter(send_all(requests, _stored, options, journal))

    def of_question() -> list[list[Sample]] | str:
        found = [list(itertools.islice(replies, decoding.samples)) for decoding in decodings]
        if refusals := [each for each in itertools.chain(*found) if isinstance(each, Refusal)]:
            return refusals[0].reason
        return [[Sample(*stored) for stored in samples] for samples in found]

    return [of_question() for _ in questions]


def _request(
    question: OpenQuestion, decoding: Decoding, number: int, options: SamplingOptions
) -> Json:
    body = prompt_fields(question.prompt) | {
        "model": options.model,
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "seed": (int(files.digest(options.seed, question.id), 16) + number) % 2**31,
    }
    body |= {"logprobs": 1} if "prompt" in body else {"logprobs": True, "top_logprobs": 1}
    body |= {"top_k": decoding.top_k} if decoding.top_k else {}  # OpenAI's own API refuses it.
    return body | ({"stop": ["\n"]} if options.one_line else {})


def _stored(reply: Json) -> list[Any] | Refusal:
    """The fields of a `Sample`, from the chat API's form or from that of completions."""
    try:
        choice = reply["choices"][0]
        text = str((choice["message"]["content"] if "message" in choice else choice["text"]) or "")
        if not text:  # It counts as a response with no answer, and so with no confidence.
            return ["", [_NEVER], [0], False]
        listed = choice.get("logprobs") or {}
        tokens = [(t["token"], t["logprob"]) for t in listed.get("content") or ()] or list(
            zip(listed.get("tokens") or (), listed.get("token_logprobs") or (), strict=True)
        )
        ends = [0, *itertools.accumulate(len(token) for token, _ in tokens)]
        # Some servers also list the token that ended the text.
        kept = max(sum(start < len(text) for start in ends[:-1]), 1)
        logps = [min(float(logp), 0.0) for _, logp in tokens[:kept]]
    except (AttributeError, LookupError, TypeError, ValueError):
        logps = []
    if not logps:
        return Refusal("the reply lists no log-probabilities, which the model must support")
    ends = [min(end, len(text)) for end in ends[1 : kept + 1]]
    return [text, logps, ends, choice.get("finish_reason") == "length"]
