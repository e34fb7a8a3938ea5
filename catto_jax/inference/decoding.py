"""How the next token is picked from logits: greedily, by chance or by contrast."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from catto_jax.data.packing import Tokens
from catto_jax.models.cache import LaneLogits, PerLane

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


class Continuation(NamedTuple):
    tokens: Tokens  # With the one that stopped it, if any did.
    logps: Float[np.ndarray, " length"]  # The model's own, at temperature 1.


class Rule(NamedTuple):
    """What decodings must have in common to run side by side."""

    by_chance: bool
    top_k: int
    top_p: float
    contrastive: bool


class Draws(NamedTuple):
    """A draw depends on the prompt's seed, the sample and the token's number, not on the batch."""

    seeds: Int[np.ndarray, "prompts 2"]
    samples: PerLane
    made: PerLane
    temperatures: Float[np.ndarray, "prompts lanes"]  # 0 is greedy.


@functools.partial(jax.jit, static_argnums=0)
def pick(
    rule: Rule, logits: list[LaneLogits], draws: Draws
) -> tuple[Int[Array, "prompts lanes"], Float[Array, "prompts lanes"]]:
    """Each lane's token and its log-probability. `logits` are the model's, then any amateur's."""
    scores = contrast(*logits) if rule.contrastive else logits[0]
    tokens = jnp.broadcast_to(jax.vmap(jax.vmap(_best))(scores), draws.made.shape)
    if rule.by_chance:
        is_drawn = draws.temperatures > 0
        scores /= jnp.where(is_drawn, draws.temperatures, 1)[..., None]
        keys = jax.vmap(jax.vmap(_key, (None, 0, 0)))(*map(jnp.asarray, draws[:3]))
        drawn = jax.vmap(jax.vmap(draw))(keys, truncate(scores, rule.top_k, rule.top_p))
        tokens = jnp.where(is_drawn, drawn, tokens)
    own = jnp.take_along_axis(logits[0], tokens[..., None], axis=-1)[..., 0]
    return tokens, own - jax.nn.logsumexp(logits[0], axis=-1)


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
    blocks, (outer, inner) = _blocks(logits), jax.random.split(key)
    block = jax.random.categorical(outer, jax.nn.logsumexp(blocks, axis=1))
    return block * _BLOCK + jax.random.categorical(inner, blocks[block])


def _best(logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """`argmax`, by way of maxima, which a CPU finds far faster."""
    blocks = _blocks(logits)
    block = blocks.max(axis=1).argmax()
    return block * _BLOCK + blocks[block].argmax()


def _blocks(logits: Float[Array, " vocab"]) -> Float[Array, "blocks block"]:
    padded = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf)
    return padded.reshape(-1, _BLOCK)


def _key(seed: Int[Array, " 2"], sample: Int[Array, ""], made: Int[Array, ""]) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, made), sample)
