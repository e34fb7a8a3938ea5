"""Samples from an endpoint, one request each: many servers ignore `n`."""

import itertools
import logging
import math
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.data.thought_tags import ANY_TAG, CLOSING_TAG, OPENING_TAG
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.hosted import scoring
from catto_jax.inference.hosted.protocol import (
    NO_PENALTY,
    NO_TRUNCATION,
    Json,
    Refusal,
    Reply,
    prompt_fields,
)
from catto_jax.inference.hosted.sending import send_all
from catto_jax.inference.hosted.tokens import ListedToken, match_tokens
from catto_jax.inference.language_model import HostedModel
from catto_jax.predictions.thoughts import as_begun_in_thought
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

_NEVER = -9999.0  # A log-probability whose probability is 0, and which JSON can hold.

_PROBES = 4  # Questions on which a server's values at two temperatures are compared.
_PROBED_TOKENS = 5  # The most that every server lists.
_THOUGHT_TOKENS = 4096  # Enough to end a thought about an easy question.

_log = logging.getLogger(__name__)


def hosted_samples(
    model: HostedModel,
    questions: Sequence[OpenQuestion],
    decodings: Sequence[Decoding],
    store: Store,
    seed: int,
    one_line: bool,
) -> list[list[list[Sample]] | str]:
    """For each question, each decoding's samples; or why it was skipped."""
    if any(decoding.beams > 1 or decoding.contrastive for decoding in decodings):
        raise UserError("An endpoint can only sample. Leave out `num_beams` and `contrastive`.")
    for temperature in sorted({decoding.temperature for decoding in decodings} - {0, 1}):
        _refuse_tempered_values(model, questions, store, temperature)
    # Another stop text is not sent: servers list its tokens, and would stop in a thought too.
    stop = {"stop": ["\n"]} if one_line else {}
    requests = [
        _request(model.name, question, decoding, number, seed) | stop
        for question in questions
        for decoding in decodings
        for number in range(decoding.samples)
    ]
    results = send_all(model, requests, _stored, store)
    if any(decoding.temperature for decoding in decodings):
        _warn_of_truncation([each for each in results if not isinstance(each, Refusal)])
    samples = [each if isinstance(each, Refusal) else Sample(*each["sample"]) for each in results]
    replies = iter(_with_open_thoughts_marked(model, requests, samples, store))

    def of_question() -> list[list[Sample]] | str:
        found = [list(itertools.islice(replies, decoding.samples)) for decoding in decodings]
        if refusals := [each for each in itertools.chain(*found) if isinstance(each, Refusal)]:
            return refusals[0].reason
        return [[each for each in group if isinstance(each, Sample)] for group in found]

    return [of_question() for _ in questions]


def _request(
    model: str, question: OpenQuestion, decoding: Decoding, number: int, seed: int
) -> Json:
    body = prompt_fields(question.prompt) | {
        "model": model,
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "seed": (int(files.digest(seed, question.id), 16) + number) % 2**31,
    }
    body |= {"logprobs": 1} if "prompt" in body else {"logprobs": True, "top_logprobs": 1}
    body |= NO_PENALTY
    if decoding.temperature:
        body |= NO_TRUNCATION
    if decoding.top_k:
        body["top_k"] = decoding.top_k
    return body


def _stored(reply: Reply) -> Json | Refusal:
    """The fields of a `Sample`, and how the server sampled it."""
    try:
        choice = reply.body["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        text, cut = str(message.get("content") or ""), choice.get("finish_reason") == "length"
        if text.strip():
            if not (tokens := _listed(choice.get("logprobs") or {})):
                return reply.lacks_logprobs()
            thought = message.get("reasoning_content") or message.get("reasoning") or ""
            matched = match_tokens(text, tokens, str(thought))
        else:  # It counts as a response with no answer, and so with no confidence.
            matched = [_NEVER], [len(text)]
    except (AttributeError, LookupError, TypeError, ValueError):
        return reply.lacks_logprobs()
    if not matched:
        return Refusal("the listed tokens do not spell the reply's text, so it has no confidence")
    if any(map(math.isnan, matched[0])):
        return Refusal("a listed token has no log-probability, so the reply has no confidence")
    return {
        "sample": [text, *matched, cut],
        "refused": [name for name in reply.left_out if name in NO_TRUNCATION],
        "ollama": reply.is_from_ollama,
    }


def _listed(logprobs: Json) -> list[ListedToken]:
    """From the chat API's form, or from that of completions."""

    def logp(value: float | None) -> float:
        return math.nan if value is None else min(float(value), 0.0)

    if logprobs.get("content"):
        return [
            ListedToken(each["token"], logp(each["logprob"]), each.get("bytes"))
            for each in logprobs["content"]
        ]
    texts, values = logprobs.get("tokens") or (), logprobs.get("token_logprobs") or ()
    return [ListedToken(text, logp(value)) for text, value in zip(texts, values, strict=True)]


def _warn_of_truncation(results: Sequence[Json]) -> None:
    if any(each["ollama"] for each in results):
        _log.warning(
            "Ollama ignores `top_k`, and samples from its own top_k, by default the 40 likeliest "
            "tokens. For the whole distribution, set top_k to 0 in the model's Modelfile, or serve "
            "it with llama.cpp or vLLM."
        )
    elif refused := sorted({name for each in results for name in each["refused"]}):
        _log.warning(
            "The endpoint refuses %s, so it cannot be asked for the whole distribution. Any "
            "limit of its own applies to the samples.",
            " and ".join(refused),
        )


def _refuse_tempered_values(
    model: HostedModel, questions: Sequence[OpenQuestion], store: Store, temperature: float
) -> None:
    """SGLang lists log-probabilities after the temperature, which divides the gaps between them."""
    requests = [
        scoring.request(model.name, question.prompt, _PROBED_TOKENS, each)
        for question in questions[:_PROBES]
        for each in (1, temperature)
    ]
    found, gaps = scoring.listings(model, requests, store, may_fail=True), np.zeros(2)
    for plain, heated in zip(found[::2], found[1::2], strict=True):
        if not (isinstance(plain, Refusal) or isinstance(heated, Refusal)):
            before, after = dict(plain.top), dict(heated.top)
            values = [(before[text], after[text]) for text in before if text in after]
            gaps += np.ptp(values, axis=0) if values else 0
    if abs(gaps[1] - gaps[0] / temperature) < abs(gaps[0] - gaps[0] / temperature) / 3:
        raise UserError(
            f"The endpoint lists log-probabilities after `temperature={temperature}`, so they are "
            "not the model's confidence. Use `temperature=1` or 0, or have the server list the "
            "original ones: SGLang does with SGLANG_RETURN_ORIGINAL_LOGPROB=1."
        )


def _with_open_thoughts_marked(
    model: HostedModel, requests: Sequence[Json], samples: list[Sample | Refusal], store: Store
) -> list[Sample | Refusal]:
    """Some chat templates open a thought in the prompt, which shows in the replies that close one.

    Then a reply that was stopped before any tag is all thought, and it gets the opening tag.
    If all were stopped, the model is let run on twice, to see.
    """
    stopped = [
        isinstance(sample, Sample) and (sample.cut or "stop" in request)
        for request, sample in zip(requests, samples, strict=True)
    ]
    texts = [each.text for each in samples if isinstance(each, Sample)]
    are_all_stopped = texts and sum(stopped) == len(texts)
    if are_all_stopped and "messages" in requests[0] and not any(map(ANY_TAG.search, texts)):
        body = {"model": model.name, "max_tokens": _THOUGHT_TOKENS}
        chats = requests[0]["messages"], [{"role": "user", "content": "What is 1 + 1?"}]
        probes = [body | {"messages": chat} for chat in chats]
        found = send_all(model, probes, Reply.message, store, may_fail=True)
        texts = [each for each in found if isinstance(each, str)]
    if not any(CLOSING_TAG.search(text) and not OPENING_TAG.search(text) for text in texts):
        return samples
    return [
        as_begun_in_thought(each) if isinstance(each, Sample) and is_stopped else each
        for each, is_stopped in zip(samples, stopped, strict=True)
    ]
