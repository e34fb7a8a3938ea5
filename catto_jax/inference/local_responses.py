"""From questions to the sampler's tokens, and from its tokens to text."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from tqdm import tqdm

from catto_jax.data.packing import Example, Tokens
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.data.tokens import Exchange
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import Opened, open_model
from catto_jax.inference.sampler import Continuation, Sampler
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.decoder import Model
from catto_jax.models.hub import ModelFiles
from catto_jax.models.weights import load_weights
from catto_jax.options import SamplingOptions
from catto_jax.runtime import files

_log = logging.getLogger(__name__)


def respond(
    questions: Sequence[OpenQuestion],
    decodings: Sequence[Decoding],
    options: SamplingOptions,
    journal: Journal,
) -> list[list[list[Sample]] | str]:
    """For each question, each decoding's samples; or why it was skipped."""
    opened, amateur = open_model(options), None
    if options.amateur_model and any(decoding.contrastive for decoding in decodings):
        amateur = opened.open_partner(options.amateur_model, "amateur_model", options.mesh)
    prompts = prompt_tokens(opened, questions)
    new = max(decoding.max_new_tokens for decoding in decodings)
    context = min(each.architecture.context_length for each in (opened.source, amateur) if each)
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) + new <= context]

    # A row's samples depend on the seed, its id and its prompt, and on no other row.
    names = {i: files.digest(options.seed, questions[i].id, prompts[i].tolist()) for i in fitting}
    models = [each.fingerprint for each in (opened.source, amateur) if each and fitting]
    stops = stop_tokens(opened, options.one_line)
    settings = files.digest(models, opened.spec.dtype, decodings, np.flatnonzero(stops).tolist())
    keys = {i: files.digest(settings, name) for i, name in names.items()}
    results = journal.read(set(keys.values()))
    if waiting := [i for i in fitting if keys[i] not in results]:
        _log.info("Generating with %s in %s.", opened.source.name, opened.spec.dtype)
        weaker = load_for_sampling(opened, amateur) if amateur else None
        sampler = Sampler(
            load_for_sampling(opened, opened.source), stops, weaker, options.batch_size
        )
        seeds = np.stack([np.frombuffer(bytes.fromhex(names[i][:16]), "<u4") for i in waiting])
        with tqdm(total=len(waiting), desc="generating", unit="row", disable=None) as progress:
            for batch in sampler.run([prompts[i] for i in waiting], seeds, decodings):
                finished = {
                    keys[waiting[i]]: [
                        [_stored(opened, each, stops, options.one_line) for each in samples]
                        for samples in found
                    ]
                    for i, found in batch.items()
                }
                journal.add(finished)
                results |= finished
                progress.update(len(batch))
    return [
        [[Sample(*stored) for stored in samples] for samples in results[keys[i]]]
        if i in keys
        else f"its {len(prompt)} tokens and {new} new ones pass the model's context of {context}"
        for i, prompt in enumerate(prompts)
    ]


def prompt_tokens(opened: Opened, questions: Sequence[OpenQuestion]) -> list[Tokens]:
    prompts = opened.encoder.prompts([Exchange(q.prompt, (), {}, q.where) for q in questions])
    opened.check_tokens([Example(prompt, ()) for prompt in prompts])
    return prompts


def stop_tokens(opened: Opened, one_line: bool) -> Bool[np.ndarray, " vocab"]:
    tokenizer, size = opened.encoder.tokenizer, opened.spec.architecture.vocab_size
    ends = [*opened.source.end_tokens, tokenizer.eos_token_id]
    if one_line:
        texts = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))])
        ends += [token for token, text in enumerate(texts) if "\n" in text]
    return np.isin(np.arange(size), [token for token in ends if token is not None])


def load_for_sampling(opened: Opened, source: ModelFiles) -> Model:
    spec = checked_attention(dataclasses.replace(opened.spec, architecture=source.architecture))
    # Every step reads every weight, so they are converted once and not in each step.
    return Model(spec, load_weights(source, spec, trainable=spec.dtype == "float32"))


def _stored(
    opened: Opened, continuation: Continuation, stops: np.ndarray, one_line: bool
) -> list[Any]:
    """The fields of a `Sample`."""
    tokens, logps = continuation.tokens.tolist(), continuation.logps.tolist()
    text, ends = opened.encoder.spell(tokens, one_line)
    cut = not stops[tokens[-1]]
    kept = len(tokens) - (not cut and len(tokens) > 1 and ends[-1] == ends[-2])
    return [text, logps[:kept], ends[:kept], cut, tokens[:kept]]
