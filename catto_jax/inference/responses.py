"""Responses to questions, from a model here or behind an endpoint."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from catto_jax.data.packing import Example, Tokens
from catto_jax.data.records import Messages, OpenQuestion, Request, Sample
from catto_jax.data.thought_tags import ANY_TAG, opens_thought
from catto_jax.data.tokens import Exchange
from catto_jax.inference.decoding import Continuation, Decoding
from catto_jax.inference.hosted.responses import hosted_samples
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.sampler import Sampler
from catto_jax.predictions.thoughts import as_begun_in_thought
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import progress
from catto_jax.store import NO_STORE, Store, key_of

_TAG_TOKENS = 32  # At the end of a prompt, enough for a thought's opening tag.

_log = logging.getLogger(__name__)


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
    stop: str = "",
    batch_size: int = 0,
    amateur: LanguageModel | str | None = None,
) -> list[Responses]:
    """What the store holds is not computed again. The keywords are `generate`'s."""
    listed = [*decodings.values()]
    if isinstance(model, HostedModel):
        results = hosted_samples(model, questions, listed, store, seed, one_line)
    else:
        amateur = model.open().partner(amateur, "amateur_model") if amateur else None
        results = local_samples(
            model, questions, listed, store, seed, one_line, stop, batch_size, amateur
        )
    if all(isinstance(result, str) for result in results):
        raise UserError(
            f"No row could be answered ({questions[0].where}: {results[0]}). Shorten the prompts, "
            "or lower `max_new_tokens`."
        )
    return [
        Responses({}, result)
        if isinstance(result, str)
        else Responses({k: [x.before(stop) for x in result[i]] for i, k in enumerate(decodings)})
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


def local_samples(
    model: LanguageModel,
    questions: Sequence[OpenQuestion],
    decodings: Sequence[Decoding],
    store: Store,
    seed: int = 0,
    one_line: bool = False,
    stop: str = "",
    batch_size: int = 0,
    amateur: LanguageModel | None = None,
) -> list[list[list[Sample]] | str]:
    """For each question, each decoding's samples; or why it was skipped."""
    models = [model, amateur] if amateur else [model]
    prompts = prompt_tokens(model, questions)
    new = max(decoding.max_new_tokens for decoding in decodings)
    context = min(each.spec.architecture.context_length for each in models)
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) + new <= context]

    # A row's samples depend on the seed, its id and its prompt, and on no other row.
    names = {i: files.digest(seed, questions[i].id, prompts[i].tolist()) for i in fitting}
    stops = stop_tokens(model, one_line)
    how = key_of(models, decodings, one_line, stop) if fitting and store.keeps else ""
    keys = {i: key_of(how, name) for i, name in names.items()}
    results = store.get_many(keys.values())
    if waiting := [i for i in fitting if keys[i] not in results]:
        _log.info("Generating with %s in %s.", model.name, model.spec.dtype)
        sampling_amateur = amateur.for_sampling() if amateur else None
        is_over = _at_text(model, stop) if stop else None
        sampler = Sampler(model.for_sampling(), stops, sampling_amateur, batch_size, is_over)
        seeds = np.stack([np.frombuffer(bytes.fromhex(names[i][:16]), "<u4") for i in waiting])
        with progress("generating", len(fitting), len(fitting) - len(waiting)) as advance:
            for batch in sampler.run([prompts[i] for i in waiting], seeds, decodings):
                finished = {
                    keys[waiting[i]]: [
                        [_stored(model, each, stops, one_line) for each in samples]
                        for samples in found
                    ]
                    for i, found in batch.items()
                }
                store.put_many(finished)
                results |= finished
                advance(len(batch))

    def responses(i: int) -> list[list[Sample]]:
        found = [[Sample(*stored) for stored in samples] for samples in results[keys[i]]]
        if opens_thought(model.encoder.tokenizer.decode(prompts[i][-_TAG_TOKENS:])):
            return [list(map(as_begun_in_thought, samples)) for samples in found]
        return found

    return [
        responses(i)
        if i in keys
        else f"its {len(prompt)} tokens and {new} new ones pass the model's context of {context}"
        for i, prompt in enumerate(prompts)
    ]


def prompt_tokens(model: LanguageModel, questions: Sequence[OpenQuestion]) -> list[Tokens]:
    prompts = model.encoder.prompts([Exchange(q.prompt, (), {}, q.where) for q in questions])
    model.check_tokens([Example(prompt, ()) for prompt in prompts])
    return prompts


def stop_tokens(model: LanguageModel, one_line: bool) -> Bool[np.ndarray, " vocab"]:
    tokenizer, size = model.encoder.tokenizer, model.spec.architecture.vocab_size
    ends = [*model.source.end_tokens, tokenizer.eos_token_id, model.encoder.turn_end]
    if one_line:
        texts = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))])
        ends += [token for token, text in enumerate(texts) if "\n" in text]
    return np.isin(np.arange(size), [token for token in ends if token is not None])


def _at_text(model: LanguageModel, stop: str) -> Callable[[Sequence[int]], bool]:
    """It says whether a sequence's last token completes that text."""
    encoder, longest = model.encoder, len(stop.encode()) + 1  # A token holds at least one byte.

    @functools.cache
    def may_end_it(token: int) -> bool:
        text = encoder.tokenizer.decode([token])  # Alone, it may lose a space or spell no letter.
        return stop[-1] in f"{text} " or not text.isascii()

    return lambda tokens: (
        may_end_it(tokens[-1])
        and stop in encoder.tokenizer.decode(tokens[-longest:])
        and stop in encoder.spell(tokens, shown=_thought_tags(model, tokens))[0]
    )


def _thought_tags(model: LanguageModel, tokens: Sequence[int]) -> set[int]:
    """Those that are special tokens. Without them in the text, a thought would pass for a reply."""
    special = model.encoder.special_tokens
    texts = {token: special[token] for token in tokens if token in special}
    return {t for t, text in texts.items() if ANY_TAG.match(text)}


def _stored(
    model: LanguageModel, continuation: Continuation, stops: np.ndarray, one_line: bool
) -> list[Any]:
    """The fields of a `Sample`."""
    tokens, logps = continuation.tokens.tolist(), continuation.logps.tolist()
    text, ends = model.encoder.spell(tokens, one_line, _thought_tags(model, tokens))
    cut = not stops[tokens[-1]]
    kept = len(tokens) - (not cut and len(tokens) > 1 and ends[-1] == ends[-2])
    return [text, logps[:kept], ends[:kept], cut, tokens[:kept]]
