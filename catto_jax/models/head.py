"""The chunked head: a few numbers for each response token, and never all their logits at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

Logits = Callable[[Array, Any], Array]  # From hidden states and the head's weights.


class TokenStats(NamedTuple):
    """All that the losses need of the distribution over each next token."""

    target_logp: Float[Array, "*tokens"]
    rival_logp: Float[Array, "*tokens"]  # Of the likeliest token other than the target.
    sum_squared_probs: Float[Array, "*tokens"]
    mean_logp: Float[Array, "*tokens"]  # Over the vocabulary, for label smoothing.


class _Softmax(NamedTuple):
    """What the backward pass needs beside the logits."""

    log_total: Float[Array, "*tokens"]
    rival: Int[Array, "*tokens"]
    squares: Float[Array, "*tokens"]


def _summarize(
    logits: Float[Array, "*tokens vocab"], targets: Int[Array, "*tokens"]
) -> tuple[TokenStats, _Softmax]:
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    target = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    others = jnp.where(ids == targets[..., None], -jnp.inf, logits)
    rival = others.max(axis=-1)
    # An argmax, written as the kind of reduction that every device does quickly.
    rival_id = jnp.where(others == rival[..., None], ids.astype(jnp.float32), 0).max(axis=-1)
    top = jnp.maximum(target, rival)
    weights = _exp(others - top[..., None])
    own = jnp.exp(target - top)
    total = weights.sum(axis=-1) + own
    squares = (jnp.square(weights).sum(axis=-1) + jnp.square(own)) / jnp.square(total)
    target, rival, mean = (x - top - jnp.log(total) for x in (target, rival, logits.mean(axis=-1)))
    stats = TokenStats(target, rival, squares, mean)
    return stats, _Softmax(top + jnp.log(total), rival_id.astype(jnp.int32), squares)


def _pull_back(
    logits: Float[Array, "*tokens vocab"],
    targets: Int[Array, "*tokens"],
    softmax: _Softmax,
    d: TokenStats,
) -> Float[Array, "*tokens vocab"]:
    """The gradient of the logits, in one pass over them.

    d log p_k / d logit_v = 1[v = k] - p_v, and d Σp² / d logit_v = 2 p_v (p_v - Σp²).
    """
    targets, softmax, d = jax.tree.map(lambda x: x[..., None], (targets, softmax, d))
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    probs = _exp(logits - softmax.log_total)
    of_logps = d.target_logp + d.rival_logp + d.mean_logp
    return (
        probs * (2 * d.sum_squared_probs * (probs - softmax.squares) - of_logps)
        + d.mean_logp / logits.shape[-1]
        + jnp.where(ids == targets, d.target_logp, 0)
        + jnp.where(ids == softmax.rival, d.rival_logp, 0)
    )


def _exp(x: Array) -> Array:
    """Zero where no float32 sum could notice: subnormal numbers are slow on a CPU."""
    return jnp.where(x > -40, jnp.exp(x), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def chunked_stats(
    logits: Logits,
    hidden: Float[Array, "chunks rows chunk embed"],
    weights: Any,
    targets: Int[Array, "chunks rows chunk"],
    used: Int[Array, ""],
) -> TokenStats:
    """The statistics of the first `used` chunks; zeros for the rest, which cost nothing.

    The backward pass computes each chunk's logits again.
    """
    return _forward(logits, hidden, weights, targets, used)[0]


def _forward(
    logits: Logits, hidden: Array, weights: Any, targets: Array, used: Array
) -> tuple[TokenStats, tuple]:
    def fill(i: Array, filled: tuple[TokenStats, _Softmax]) -> tuple[TokenStats, _Softmax]:
        chunk = _summarize(logits(hidden[i], weights), targets[i])
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), filled, chunk)

    zero = jnp.zeros(targets.shape)
    start = TokenStats(zero, zero, zero, zero), _Softmax(zero, jnp.zeros_like(targets), zero)
    stats, softmax = jax.lax.fori_loop(0, used, fill, start)
    return stats, (hidden, weights, targets, used, softmax)


def _backward(logits: Logits, saved: tuple, d_stats: TokenStats) -> tuple[Any, ...]:
    hidden, weights, targets, used, softmax = saved

    def add(i: Array, sums: tuple[Array, Any]) -> tuple[Array, Any]:
        chunk, pull_back = jax.vjp(logits, hidden[i], weights)
        each = jax.tree.map(lambda x: x[i], (targets, softmax, d_stats))
        d_hidden, d_weights = pull_back(_pull_back(chunk, *each))
        return sums[0].at[i].set(d_hidden), optax.tree.add(sums[1], d_weights)

    start = (jnp.zeros_like(hidden), optax.tree.zeros_like(weights))
    return *jax.lax.fori_loop(0, used, add, start), None, None


chunked_stats.defvjp(_forward, _backward)
