"""Flash attention on the prefix tree, as Pallas kernels for a GPU.

cuDNN's kernel has no soft-cap, and would need the tree's mask as a matrix. Here one program takes
one block of one head, and visits only the blocks that it can see or be seen from.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models.attention.blocked import HIDDEN, tile
from catto_jax.models.precision import soft_cap
from catto_jax.models.spec import ModelSpec

Ref = Any  # A kernel's view of one row and one head.
Heads = Float[Array, "rows heads slots head"]


class Tree(NamedTuple):
    positions: Int[Array, "*rows slots"]
    ends: Int[Array, "*rows slots"]
    key_blocks: Int[Array, "*rows blocks blocks"]  # For each query block, those it needs first.
    needed: Int[Array, "*rows blocks"]
    stops: Int[Array, "*rows blocks"]  # One past the last query block that sees each key block.


def lay_out(spec: ModelSpec, positions: Int[Array, " slots"], ends: Int[Array, " slots"]) -> Tree:
    # Wide heads get smaller blocks, so that a program's tiles fit in shared memory.
    block = math.gcd(len(ends), 64 if spec.architecture.head_size <= 128 else 32)
    tiling = tile(positions[None], ends[None], block)
    stops = -(-tiling.ends.max(axis=(1, 2)) // block)
    return Tree(positions, ends, tiling.key_blocks, tiling.needed, stops)


def attend(
    spec: ModelSpec,
    q: Float[Array, "rows slots heads head"],
    k: Float[Array, "rows slots kv_heads head"],
    v: Float[Array, "rows slots kv_heads head"],
    tree: Tree,
    window: Int[Array, ""],
) -> Float[Array, "rows slots heads head"]:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return _attend(spec, q, k, v, tree, jnp.full((len(q), 1), window)).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: ModelSpec, q: Heads, k: Heads, v: Heads, tree: Tree, window: Array) -> Heads:
    return _forward(spec, q, k, v, tree, window)[0]


def _forward(
    spec: ModelSpec, q: Heads, k: Heads, v: Heads, tree: Tree, window: Array
) -> tuple[Heads, tuple]:
    results = [(q.shape, q.dtype), (q.shape[:3], jnp.float32)]
    out, log_total = checkpoint_name(_call(spec, _mix, tree, window, [q, k, v], results), "costly")
    return out, (q, k, v, tree, window, out, log_total)


def _backward(spec: ModelSpec, saved: tuple, d_out: Heads) -> tuple[Any, ...]:
    q, k, v, tree, window, out, log_total = saved
    mean_pull = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(axis=-1)
    inputs = [q, k, v, d_out, log_total, mean_pull]
    dq, *d_kv = _call(spec, _pull_back, tree, window, inputs, [(q.shape, jnp.float32)] * 3)
    # Each query head wrote its own share of its group's gradient.
    dk, dv = (x.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(axis=2) for x in d_kv)
    return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, None


_attend.defvjp(_forward, _backward)


def _call(
    spec: ModelSpec,
    kernel: Callable[..., None],
    tree: Tree,
    window: Array,
    inputs: Sequence[Array],
    results: Sequence[tuple[tuple[int, ...], Any]],
) -> list[Array]:
    """One program for each row, head and block. It reads whole heads, and writes its block."""
    rows, heads, slots, _ = inputs[0].shape
    blocks = tree.needed.shape[1]

    def whole_row(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda i, h, r: (r, *[0] * (x.ndim - 1)))

    def whole_head(x: Array) -> pl.BlockSpec:
        group, rest = heads // x.shape[1], [0] * (x.ndim - 2)
        return pl.BlockSpec(
            (None, None, *x.shape[2:]), lambda i, h, r: (r, jax.lax.div(h, group), *rest)
        )

    def own_block(shape: tuple[int, ...]) -> pl.BlockSpec:
        rest = [0] * (len(shape) - 3)
        return pl.BlockSpec(
            (None, None, slots // blocks, *shape[3:]), lambda i, h, r: (r, h, i, *rest)
        )

    def program(tree: Tree, window: Ref, *refs: Ref) -> None:
        kernel(_Tiles(tree, window[0], slots // blocks, spec.architecture.attention_cap), *refs)

    return pl.pallas_call(
        program,
        grid=(blocks, heads, rows),
        in_specs=[Tree(*map(whole_row, tree)), whole_row(window), *map(whole_head, inputs)],  # type: ignore[arg-type]
        out_specs=[own_block(shape) for shape, _ in results],
        out_shape=[jax.ShapeDtypeStruct(*result) for result in results],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=spec.on_cpu,
        name=kernel.__name__,
    )(tree, window, *inputs)


class _Tiles(NamedTuple):
    """Inside a kernel: the row's tree, in blocks."""

    tree: Tree
    window: Array
    block: int
    cap: float | None

    def at(self, i: Array) -> Any:
        return pl.ds(i * self.block, self.block)

    def scores(self, q: Array, k: Array) -> Float[Array, "q k"]:
        return soft_cap(_dot(q, k.T), self.cap)

    def visible(self, i: Array, j: Array) -> Bool[Array, "q k"]:
        positions, within = self.tree.positions, jnp.arange(self.block)
        query, key = (i * self.block + within)[:, None], (j * self.block + within)[None]
        near = positions[self.at(i)][:, None] - positions[self.at(j)][None] < self.window
        return (key <= query) & (query < self.tree.ends[self.at(j)][None]) & near


def _mix(tiles: _Tiles, q: Ref, k: Ref, v: Ref, out: Ref, log_total: Ref) -> None:
    i = pl.program_id(0)
    queries = q[tiles.at(i), :]

    def add_tile(n: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, total, mixed = sums
        j = tiles.tree.key_blocks[i, n]
        scores = jnp.where(tiles.visible(i, j), tiles.scores(queries, k[tiles.at(j), :]), HIDDEN)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, shrink = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        mixed = shrink[:, None] * mixed + _dot(weights, v[tiles.at(j), :])
        return new_top, shrink * total + weights.sum(axis=1), mixed

    zero = jnp.zeros(tiles.block, jnp.float32)
    start = (zero + HIDDEN, zero, jnp.zeros(queries.shape, jnp.float32))
    top, total, mixed = jax.lax.fori_loop(0, tiles.tree.needed[i], add_tile, start)
    out[...], log_total[...] = (mixed / total[:, None]).astype(out.dtype), top + jnp.log(total)


def _pull_back(tiles: _Tiles, *refs: Ref) -> None:
    """The gradient of the block's queries, and then of its keys and values."""
    q, k, v, d_out, log_total, mean_pull, dq, dk, dv = refs
    own = pl.program_id(0)

    def probs_and_slopes(i: Array, j: Array) -> tuple[Array, Array]:
        queries, keys = tiles.at(i), tiles.at(j)
        scores = tiles.scores(q[queries, :], k[keys, :])
        probs = jnp.where(tiles.visible(i, j), jnp.exp(scores - log_total[queries][:, None]), 0)
        slopes = probs * (_dot(d_out[queries, :], v[keys, :].T) - mean_pull[queries][:, None])
        return probs, slopes * (1 - (scores / tiles.cap) ** 2) if tiles.cap else slopes

    def add_keys(n: Array, total: Array) -> Array:
        j = tiles.tree.key_blocks[own, n]
        return total + _dot(probs_and_slopes(own, j)[1], k[tiles.at(j), :])

    def add_queries(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        probs, slopes = probs_and_slopes(i, own)
        return (
            sums[0] + _dot(slopes.T, q[tiles.at(i), :]),
            sums[1] + _dot(probs.T, d_out[tiles.at(i), :]),
        )

    zero = jnp.zeros(dq.shape, jnp.float32)
    dq[...] = jax.lax.fori_loop(0, tiles.tree.needed[own], add_keys, zero)
    dk[...], dv[...] = jax.lax.fori_loop(own, tiles.tree.stops[own], add_queries, (zero, zero))


def _dot(a: Array, b: Array) -> Array:
    """In the type of `b`, summed in float32."""
    exact = "highest" if b.dtype == jnp.float32 else None
    return jnp.dot(a.astype(b.dtype), b, precision=exact, preferred_element_type=jnp.float32)
