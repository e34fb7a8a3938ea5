"""Continuing prompts on the devices. One prefill serves all of a prompt's decodings."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from catto_jax.data.packing import Example, Tokens, assign_rows, shared_prefix
from catto_jax.inference.batching import choose_shape, device_batches
from catto_jax.inference.decoding import Decoding, Paths, advance, begin
from catto_jax.models import cache
from catto_jax.models.decoder import Model
from catto_jax.models.sharding import device_bytes, shard_count
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError

_LANES_A_DEVICE = 256  # Enough that a step's arithmetic outweighs reading the weights.
_CACHE_SHARE = 0.15  # Of a device's memory.
_SHORT = 256  # Prompts up to this length share a shape; so do those up to each fourfold of it.
_STEPS_UNCHECKED = 8  # On an accelerator, asking whether all lanes are done would stall it.


class Continuation(NamedTuple):
    tokens: Tokens  # With the one that stopped it, if any did.
    logps: Float[np.ndarray, " length"]


class Sampler(NamedTuple):
    model: Model
    stops: Bool[np.ndarray, " vocab"]  # The tokens that end a response.
    amateur: Model | None = None  # For contrast. Default: the model, shown the last token alone.
    batch_size: int = 0  # Prompts at a time; 0 chooses.

    def run(
        self,
        prompts: Sequence[Tokens],
        seeds: Int[np.ndarray, "prompts 2"],
        decodings: Sequence[Decoding],
    ) -> Iterator[dict[int, list[list[Continuation]]]]:
        """For each batch: by the prompt's index, the samples of each decoding."""
        for groups, size in self._batches(prompts, decodings):
            members = [[prompts[i] for i in group] for group in groups]
            streams = [_prefilled(self.model, members, size)]
            if any(decoding.contrastive for decoding in decodings):
                shown = members if self.amateur else [[p[-1:] for p in each] for each in members]
                streams.append(_prefilled(self.amateur or self.model, shown, size))
            for group in groups:
                filled, padded = list(map(next, streams)), np.resize(seeds[group], (size, 2))
                found = [self._decode(each, filled, padded, len(group)) for each in decodings]
                del filled  # Before the next batch's cache is made.
                yield {index: [each[i] for each in found] for i, index in enumerate(group)}

    def _decode(
        self, decoding: Decoding, filled: list[cache.Prompts], seeds: np.ndarray, count: int
    ) -> list[list[Continuation]]:
        models = [self.model, self.amateur or self.model][: 1 + decoding.contrastive]
        size, lanes, new = len(seeds), decoding.lanes, decoding.max_new_tokens
        steps = [cache.Steps(model, filled[i], lanes, new) for i, model in enumerate(models)]
        logits = [cache.first_logits(*model, filled[i], lanes) for i, model in enumerate(models)]
        search, stops = begin(decoding, np.arange(size) < count), jax.numpy.asarray(self.stops)
        for made in range(new):
            search = advance(decoding, search, logits, stops, seeds, made)
            checks = self.model.spec.on_cpu or made % _STEPS_UNCHECKED == 0
            if made + 1 == new or (checks and not hosts.to_numpy(search.open).any()):
                break
            for each in steps if decoding.beams > 1 else ():
                each.follow(search.parents)
            logits = [each.next_logits(search.latest, made) for each in steps]
        return _continuations(
            jax.tree.map(hosts.to_numpy, search.finished), count, decoding.samples
        )

    def _batches(
        self, prompts: Sequence[Tokens], decodings: Sequence[Decoding]
    ) -> Iterator[tuple[list[list[int]], int]]:
        """Groups of prompts that share a compiled shape, and that shape's number of prompts."""
        spec = self.model.spec
        rows, lanes = shard_count(spec.mesh, "rows"), max(each.lanes for each in decodings)
        new = max(each.lanes * each.max_new_tokens for each in decodings)
        room = _CACHE_SHARE * min(hosts.gather(device_bytes()))
        order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
        for _, alike in itertools.groupby(order, lambda i: _length_class(len(prompts[i]))):
            indices = list(alike)
            needed = (len(prompts[indices[-1]]) + new) * cache.bytes_a_token(spec)
            most = min(_LANES_A_DEVICE // lanes, int(room / needed))
            count = math.ceil(len(indices) / (self.batch_size or max(most, 1) * rows))
            groups = [part.tolist() for part in np.array_split(indices, count)]
            yield groups, math.ceil(len(groups[0]) / rows) * rows


def _length_class(length: int) -> int:
    return (((length - 1) // _SHORT).bit_length() + 1) // 2


def _prefilled(
    model: Model, groups: Sequence[Sequence[Tokens]], size: int
) -> Iterator[cache.Prompts]:
    """Prompts are packed as in training, so what they share is computed once for a row."""
    spec = model.spec
    packed = [[Example(prompt, (prompt[:1],)) for prompt in group] for group in groups]
    shape = choose_shape(spec, packed)
    rows = (row for group in packed for row in assign_rows(group, shape, shared_prefix(group)))
    shape = shape._replace(targets=max(map(len, rows)))
    length = math.ceil(max(len(prompt) for group in groups for prompt in group) / 32) * 32

    def fill(examples: Sequence[Example]) -> cache.Prompts:
        prompts = cache.empty_prompts(spec, size, length)
        for batch in device_batches(spec, examples, shape):
            prompts = jax.block_until_ready(cache.prefill(*model, prompts, batch))
        return prompts

    return map(fill, packed)


def _continuations(paths: Paths, count: int, samples: int) -> list[list[Continuation]]:
    tokens, logps, lengths = (np.asarray(part)[:count, :samples] for part in paths[:3])
    if not (lengths.all() and np.isfinite(logps).all()):
        raise UserError("The model's output is not finite. Check its weights for NaN.")
    return [
        [Continuation(tokens[i, j, :n], logps[i, j, :n]) for j, n in enumerate(lengths[i])]
        for i in range(count)
    ]
