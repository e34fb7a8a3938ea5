"""Beam search, by transformers' rules: a length penalty of 1, and no early stopping."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from catto_jax.inference.decoding import Continuation, Decoding
from catto_jax.models import cache
from catto_jax.models.cache import LaneLogits
from catto_jax.runtime import hosts


class Paths(NamedTuple):
    tokens: Int[Array, "prompts beams new"]
    logps: Float[Array, "prompts beams new"]
    lengths: Int[Array, "prompts beams"]
    scores: Float[Array, "prompts beams"]  # By which beams are ranked.


class Search(NamedTuple):
    running: Paths
    finished: Paths  # The best so far, the best first.
    open: Bool[Array, "prompts 1"]  # Whether more tokens can change the result.
    parents: Int[Array, "prompts beams"]  # The beam that each continued in the last step.
    latest: Int[Array, "prompts beams"]


def search(
    rows: cache.Rows,
    places: Sequence[int],
    decoding: Decoding,
    stops: Bool[np.ndarray, " vocab"],
    unchecked: int,
) -> list[Continuation]:
    """The best beam of each of those rows. It asks whether all are done every `unchecked` steps."""
    every, new = np.arange(len(rows.prompts.lengths)), decoding.max_new_tokens
    steps, ends = cache.Steps(rows, decoding.beams, new), jnp.asarray(stops)
    found = _begin(decoding, np.isin(every, places))
    logits = cache.first_logits(*rows.model, rows.prompts, every)
    for made in range(new):
        found = _advance(found, logits, ends, made)
        if made + 1 == new or (made % unchecked == 0 and not hosts.to_numpy(found.open).any()):
            break
        steps.follow(found.parents)
        logits = steps.next_logits(found.latest, np.full(found.latest.shape, made, np.int32))
    tokens, logps, lengths = (hosts.to_numpy(part)[:, 0] for part in found.finished[:3])
    return [Continuation(tokens[i, : lengths[i]], logps[i, : lengths[i]]) for i in places]


@functools.partial(jax.jit, static_argnums=0)
def _begin(decoding: Decoding, wanted: Bool[Array, " prompts"]) -> Search:
    zeros = jnp.zeros((len(wanted), decoding.beams), jnp.int32)
    tokens = jnp.zeros((*zeros.shape, decoding.max_new_tokens), jnp.int32)
    empty = Paths(tokens, tokens.astype(jnp.float32), zeros, zeros.astype(jnp.float32) - jnp.inf)
    # All beams begin alike, so only the first may branch.
    running = empty._replace(scores=empty.scores.at[:, 0].set(0))
    return Search(running, empty, wanted[:, None], zeros, zeros)


@jax.jit
def _advance(
    search: Search, logits: LaneLogits, stops: Bool[Array, " vocab"], made: Int[Array, ""]
) -> Search:
    """Adds token number `made` to each beam."""
    (count, beams, new), vocab = search.running.tokens.shape, len(stops)
    logps = jnp.broadcast_to(jax.nn.log_softmax(logits), (count, beams, vocab))
    totals = search.running.scores[..., None] + logps

    def best(totals: LaneLogits) -> tuple[Paths, Array, Array]:
        scores, flat = jax.lax.top_k(totals.reshape(count, -1), beams)
        parents, tokens = jnp.divmod(flat, vocab)
        own = jnp.take_along_axis(logps.reshape(count, -1), flat, axis=1)
        old = _take(search.running, parents)
        grown = old.tokens.at[:, :, made].set(tokens), old.logps.at[:, :, made].set(own)
        return Paths(*grown, old.lengths + 1, scores), parents, tokens

    leading, _, tokens = best(totals)
    ends = (stops[tokens] | (made + 1 == new)) & search.open
    ended = leading._replace(scores=jnp.where(ends, leading.scores / (made + 1), -jnp.inf))
    both = jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), search.finished, ended)
    finished = _take(both, jax.lax.top_k(both.scores, beams)[1])

    running, parents, tokens = best(jnp.where(stops[None, None], -jnp.inf, totals))
    hopeful = running.scores[:, :1] / (made + 1) > finished.scores[:, -1:]
    return Search(running, finished, search.open & hopeful, parents, tokens)


def _take(paths: Paths, beams: Int[Array, "prompts beams"]) -> Paths:
    return jax.tree.map(lambda x: jax.vmap(lambda own, chosen: own[chosen])(x, beams), paths)
