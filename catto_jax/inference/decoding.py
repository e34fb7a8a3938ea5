"""How the next token is picked from logits: greedily, by chance, by contrast or with beams."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from catto_jax.models.cache import LaneLogits

# Contrastive decoding, with the settings of O'Brien and Lewis (2023).
PLAUSIBLE, AMATEUR_WEIGHT = 0.1, 0.5

_BLOCK = 256
_HALVINGS = 32


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The default is greedy."""

    max_new_tokens: int
    samples: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    beams: int = 1
    contrastive: bool = False

    @property
    def lanes(self) -> int:
        return max(self.samples, self.beams)


class Paths(NamedTuple):
    """What each lane has written. The log-probabilities are the model's own, at temperature 1."""

    tokens: Int[Array, "prompts lanes new"]
    logps: Float[Array, "prompts lanes new"]
    lengths: Int[Array, "prompts lanes"]
    scores: Float[Array, "prompts lanes"]  # By which beams are ranked.


class Search(NamedTuple):
    running: Paths
    finished: Paths  # With beams: the best so far, the best first.
    open: Bool[Array, "prompts lanes"]  # Whether more tokens can change the result.
    parents: Int[Array, "prompts lanes"]  # The lane that each continued in the last step.
    latest: Int[Array, "prompts lanes"]


@functools.partial(jax.jit, static_argnums=0)
def begin(decoding: Decoding, wanted: Bool[Array, " prompts"]) -> Search:
    """`wanted` is false for the prompts that only pad the batch."""
    zeros = jnp.zeros((len(wanted), decoding.lanes), jnp.int32)
    tokens = jnp.zeros((*zeros.shape, decoding.max_new_tokens), jnp.int32)
    empty = Paths(tokens, tokens.astype(jnp.float32), zeros, zeros.astype(jnp.float32) - jnp.inf)
    # All beams begin alike, so only the first may branch.
    running = empty._replace(scores=empty.scores.at[:, 0].set(0))
    return Search(running, empty, jnp.broadcast_to(wanted[:, None], zeros.shape), zeros, zeros)


@functools.partial(jax.jit, static_argnums=0)
def advance(
    decoding: Decoding,
    search: Search,
    logits: list[LaneLogits],
    stops: Bool[Array, " vocab"],
    seeds: Int[Array, "prompts 2"],
    made: Int[Array, ""],
) -> Search:
    """Adds token number `made` to each lane. `logits` are the model's, and then any amateur's."""
    if decoding.beams > 1:
        return _advance_beams(decoding, search, logits[0], stops, made)
    scores = contrast(*logits) if decoding.contrastive else logits[0]
    if decoding.temperature:
        scores = truncate(scores / decoding.temperature, decoding.top_k, decoding.top_p)
        tokens = jax.vmap(jax.vmap(draw))(_keys(seeds, decoding.lanes, made), scores)
    else:
        tokens = scores.argmax(axis=-1)
    own = jnp.take_along_axis(logits[0], tokens[..., None], axis=-1)[..., 0]
    grown = _grow(search.running, tokens, own - jax.nn.logsumexp(logits[0], axis=-1), made)
    grown = grown._replace(lengths=search.running.lengths + search.open)
    return Search(grown, grown, search.open & ~stops[tokens], search.parents, tokens)


def contrast(expert: LaneLogits, amateur: LaneLogits) -> LaneLogits:
    """Among the tokens that the expert finds plausible, favours those that the amateur does not."""
    plausible = expert >= expert.max(axis=-1, keepdims=True) + math.log(PLAUSIBLE)
    return jnp.where(plausible, (1 + AMATEUR_WEIGHT) * expert - AMATEUR_WEIGHT * amateur, -jnp.inf)


def truncate(
    logits: Float[Array, "*lanes vocab"], top_k: int, top_p: float
) -> Float[Array, "*lanes vocab"]:
    """Keeps the `top_k` likeliest tokens, and of those the fewest that hold a share `top_p`."""
    if 0 < top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][..., -1:], logits, -jnp.inf)
    if top_p == 1:
        return logits
    probs = jax.nn.softmax(logits)

    # The least probability that is kept, bit by bit, which is far quicker than a sort. Positive
    # floats are ordered as their bits are.
    def refine(i: Array, bits: Array) -> Array:
        raised = bits | (jnp.uint32(2**31) >> i.astype(jnp.uint32))
        mass = jnp.where(probs.view(jnp.uint32) >= raised, probs, 0).sum(axis=-1, keepdims=True)
        return jnp.where(mass >= top_p, raised, bits)

    least = jax.lax.fori_loop(1, _HALVINGS, refine, jnp.zeros_like(probs[..., :1], jnp.uint32))
    return jnp.where(probs.view(jnp.uint32) >= least, logits, -jnp.inf)


def draw(key: PRNGKeyArray, logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """A block of tokens, then a token in it: as exact as one draw, with far fewer random bits."""
    blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf)
    blocks, (outer, inner) = blocks.reshape(-1, _BLOCK), jax.random.split(key)
    block = jax.random.categorical(outer, jax.nn.logsumexp(blocks, axis=1))
    return block * _BLOCK + jax.random.categorical(inner, blocks[block])


def _keys(seeds: Int[Array, "prompts 2"], lanes: int, made: Int[Array, ""]) -> PRNGKeyArray:
    """A key depends on the prompt's seed, the lane and the step, and not on the batch."""

    def of_prompt(seed: Array) -> PRNGKeyArray:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), made)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(lanes))

    return jax.vmap(of_prompt)(seeds)


def _advance_beams(
    decoding: Decoding, search: Search, logits: LaneLogits, stops: Array, made: Array
) -> Search:
    """transformers' rules, with its default length penalty of 1 and no early stopping."""
    count, beams, vocab = logits.shape
    logps = jax.nn.log_softmax(logits)
    totals = search.running.scores[..., None] + logps

    def best(totals: LaneLogits) -> tuple[Paths, Array, Array]:
        scores, flat = jax.lax.top_k(totals.reshape(count, -1), beams)
        parents, tokens = jnp.divmod(flat, vocab)
        own = jnp.take_along_axis(logps.reshape(count, -1), flat, axis=1)
        grown = _grow(_take(search.running, parents), tokens, own, made)
        return grown._replace(scores=scores), parents, tokens

    leading, _, tokens = best(totals)
    ends = (stops[tokens] | (made + 1 == decoding.max_new_tokens)) & search.open
    ended = leading._replace(scores=jnp.where(ends, leading.scores / (made + 1), -jnp.inf))
    both = jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), search.finished, ended)
    finished = _take(both, jax.lax.top_k(both.scores, beams)[1])

    running, parents, tokens = best(jnp.where(stops[None, None], -jnp.inf, totals))
    hopeful = running.scores[:, :1] / (made + 1) > finished.scores[:, -1:]
    return Search(running, finished, search.open & hopeful, parents, tokens)


def _grow(paths: Paths, tokens: Array, logps: Array, made: Array) -> Paths:
    return paths._replace(
        tokens=paths.tokens.at[:, :, made].set(tokens),
        logps=paths.logps.at[:, :, made].set(logps),
        lengths=paths.lengths + 1,
    )


def _take(paths: Paths, lanes: Int[Array, "prompts lanes"]) -> Paths:
    return jax.tree.map(lambda x: jax.vmap(lambda own, chosen: own[chosen])(x, lanes), paths)
