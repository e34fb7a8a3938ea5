"""Attention in plain XLA, one tile at a time.

Tiles in which no key is visible are skipped, and the backward pass recomputes each tile's
probabilities, so time follows the length of the packed sequences and not of the row.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models.precision import product, soft_cap

HIDDEN = -1e30  # Finite, so that a tile which hides every key from a query gives no NaN.

Queries = Float[Array, "blocks rows kv_heads group block head"]
Keys = Float[Array, "blocks rows kv_heads block head"]
PerQuery = Float[Array, "blocks rows kv_heads group block"]


class Tiling(NamedTuple):
    """Who sees whom, cut into blocks of slots. All layers share it."""

    positions: Int[Array, "blocks rows block"]
    ends: Int[Array, "blocks rows block"]
    key_blocks: Int[Array, "blocks blocks"]  # For each query block, the ones it needs come first.
    needed: Int[Array, " blocks"]  # How many those are.


@dataclasses.dataclass(frozen=True)
class _Scoring:
    cap: float | None
    dtype: str


def tile(positions: Int[Array, "rows slots"], ends: Int[Array, "rows slots"], block: int) -> Tiling:
    """Finds the tiles that hold a visible key in any row. `block` must divide the row."""
    positions, ends = (x.reshape(len(x), -1, block).swapaxes(0, 1) for x in (positions, ends))
    index = jnp.arange(len(ends))
    reach = ends.max(axis=(1, 2))
    visible = (index[None, :] <= index[:, None]) & (reach[None, :] > block * index[:, None])
    return Tiling(positions, ends, jnp.argsort(~visible, axis=1), visible.sum(axis=1))


def attend(
    q: Float[Array, "rows slots heads head"],
    k: Float[Array, "rows slots kv_heads head"],
    v: Float[Array, "rows slots kv_heads head"],
    tiling: Tiling,
    *,
    window: Int[Array, ""],
    cap: float | None,
    dtype: str,
) -> Float[Array, "rows slots heads head"]:
    """Softmax attention of scaled queries on the ancestors less than `window` positions back."""
    blocks, rows, block = tiling.ends.shape
    kv_heads, head = k.shape[2:]
    queries = q.reshape(rows, blocks, block, kv_heads, -1, head).transpose(1, 0, 3, 4, 2, 5)
    keys, values = (
        x.reshape(rows, blocks, block, kv_heads, head).transpose(1, 0, 3, 2, 4) for x in (k, v)
    )
    out = _attend(_Scoring(cap, dtype), queries, keys, values, tiling, window)
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(q.shape)


def _visible(tiling: Tiling, window: Array, i: Array, j: Array) -> Bool[Array, "rows 1 1 q k"]:
    block = tiling.ends.shape[-1]
    query = (i * block + jnp.arange(block))[None, :, None]
    key = (j * block + jnp.arange(block))[None, None, :]
    ancestor = (key <= query) & (query < tiling.ends[j][:, None, :])
    near = tiling.positions[i][:, :, None] - tiling.positions[j][:, None, :] < window
    return (ancestor & near)[:, None, None]


def _scores(scoring: _Scoring, q: Array, k: Array) -> Float[Array, "rows kv_heads group q k"]:
    return soft_cap(product("rhgqd,rhkd->rhgqk", q, k, scoring.dtype), scoring.cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    scoring: _Scoring, q: Queries, k: Keys, v: Keys, tiling: Tiling, window: Array
) -> Queries:
    return _forward(scoring, q, k, v, tiling, window)[0]


def _forward(
    scoring: _Scoring, q: Queries, k: Keys, v: Keys, tiling: Tiling, window: Array
) -> tuple[Queries, tuple]:
    """The online softmax: each tile rescales the running sums to the largest score so far."""

    def query_block(i: Array) -> tuple[Array, Array]:
        queries = q[i]

        def add_tile(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, out = sums
            j = tiling.key_blocks[i, n]
            scores = _scores(scoring, queries, k[j])
            scores = jnp.where(_visible(tiling, window, i, j), scores, HIDDEN)
            new_top = jnp.maximum(top, scores.max(axis=-1))
            weights, shrink = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
            mixed = product("rhgqk,rhkd->rhgqd", weights, v[j], scoring.dtype)
            return new_top, shrink * total + weights.sum(axis=-1), shrink[..., None] * out + mixed

        zero = jnp.zeros(queries.shape[:-1])
        start = (zero + HIDDEN, zero, jnp.zeros_like(queries))
        top, total, out = jax.lax.fori_loop(0, tiling.needed[i], add_tile, start)
        return out / total[..., None], top + jnp.log(total)

    out, log_total = jax.lax.map(query_block, jnp.arange(len(q)))
    out, log_total = checkpoint_name(out, "costly"), checkpoint_name(log_total, "costly")
    return out, (q, k, v, tiling, window, out, log_total)


def _backward(
    scoring: _Scoring, saved: tuple, d_out: Queries
) -> tuple[Queries, Keys, Keys, None, None]:
    q, k, v, tiling, window, out, log_total = saved
    times = functools.partial(product, dtype=scoring.dtype)
    mean_pull: PerQuery = (d_out * out).sum(axis=-1)

    def query_block(d_kv: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        queries, d_mixed = q[i], d_out[i]
        # Transposed once here, with `dk` and `dv` to match, so that no tile is transposed.
        queries_t, d_mixed_t = (jnp.moveaxis(x, -1, 2) for x in (queries, d_mixed))

        def add_tile(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = sums
            j = tiling.key_blocks[i, n]
            scores = _scores(scoring, queries, k[j])
            probs = jnp.exp(scores - log_total[i][..., None])
            probs = jnp.where(_visible(tiling, window, i, j), probs, 0)
            pull = times("rhgqd,rhkd->rhgqk", d_mixed, v[j])
            d_scores = probs * (pull - mean_pull[i][..., None])
            if scoring.cap is not None:
                d_scores *= 1 - jnp.square(scores / scoring.cap)
            return (
                dq + times("rhgqk,rhkd->rhgqd", d_scores, k[j]),
                _add_block(dk, j, times("rhdgq,rhgqk->rhdk", queries_t, d_scores)),
                _add_block(dv, j, times("rhdgq,rhgqk->rhdk", d_mixed_t, probs)),
            )

        start = (jnp.zeros_like(queries), *d_kv)
        dq, dk, dv = jax.lax.fori_loop(0, tiling.needed[i], add_tile, start)
        return (dk, dv), dq

    start = (jnp.zeros_like(k.mT), jnp.zeros_like(v.mT))
    (dk, dv), dq = jax.lax.scan(query_block, start, jnp.arange(len(q)))
    return dq, dk.mT, dv.mT, None, None


def _add_block(total: Array, j: Array, block: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(total, total[j] + block, j, axis=0)


_attend.defvjp(_forward, _backward)
