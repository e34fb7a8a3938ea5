"""The chunked head: a few numbers for each response token, and never all their logits at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Callable[[Array, Array], Array]  # From hidden states and the output matrix.


class TokenStats(NamedTuple):
    """All that the losses need of the distribution over each next token."""

    target_logp: Float[Array, "*tokens"]
    rival_logp: Float[Array, "*tokens"]  # Of the likeliest token other than the target.
    sum_squared_probs: Float[Array, "*tokens"]


def stats_of(logits: Float[Array, "*tokens vocab"], targets: Int[Array, "*tokens"]) -> TokenStats:
    # A mask, not a gather, so that a vocabulary split over devices stays split.
    is_target = (
        jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    )
    target = jnp.where(is_target, logits, 0).sum(axis=-1)
    rival = jnp.where(is_target, -jnp.inf, logits).max(axis=-1)
    top = jax.lax.stop_gradient(jnp.maximum(target, rival))
    weights = jnp.exp(logits - top[..., None])
    total = weights.sum(axis=-1)
    return TokenStats(
        target_logp=target - top - jnp.log(total),
        rival_logp=rival - top - jnp.log(total),
        sum_squared_probs=jnp.square(weights).sum(axis=-1) / jnp.square(total),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def chunked_stats(
    logits: Logits,
    hidden: Float[Array, "chunks rows chunk embed"],
    matrix: Float[Array, "vocab embed"],
    targets: Int[Array, "chunks rows chunk"],
    used: Int[Array, ""],
) -> TokenStats:
    """`stats_of` for the first `used` chunks; zeros for the rest, which cost nothing.

    The backward pass computes each chunk's logits again.
    """

    def fill(i: Array, stats: TokenStats) -> TokenStats:
        chunk = stats_of(logits(hidden[i], matrix), targets[i])
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), stats, chunk)

    zero = jnp.zeros(targets.shape)
    return jax.lax.fori_loop(0, used, fill, TokenStats(zero, zero, zero))


def _forward(logits: Logits, *args: Array) -> tuple[TokenStats, tuple[Array, ...]]:
    return chunked_stats(logits, *args), args


def _backward(logits: Logits, saved: tuple[Array, ...], d_stats: TokenStats) -> tuple[Any, ...]:
    hidden, matrix, targets, used = saved

    def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        _, pull_back = jax.vjp(lambda h, m: stats_of(logits(h, m), targets[i]), hidden[i], matrix)
        d_hidden, d_matrix = pull_back(jax.tree.map(lambda d: d[i], d_stats))
        return sums[0].at[i].set(d_hidden), sums[1] + d_matrix

    start = (jnp.zeros_like(hidden), jnp.zeros_like(matrix))
    return *jax.lax.fori_loop(0, used, add, start), None, None


chunked_stats.defvjp(_forward, _backward)
