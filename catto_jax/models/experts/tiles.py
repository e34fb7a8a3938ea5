"""One device's experts on their tokens, in plain XLA.

The tokens are sorted by expert, and cut into tiles that each have one expert. Loops visit only the
tiles that exist, so the arithmetic follows the active experts and no token is dropped.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models.layers import ACTIVATIONS
from catto_jax.models.precision import project, projection_gradients

Tokens = Float[Array, "tokens embed"]
Chosen = Int[Array, "tokens active"]  # Any number that is not one of these experts' is skipped.
Gates = Float[Array, "tokens active"]
Matrices = tuple[Float[Array, "experts 2 size embed"], Float[Array, "experts embed size"]]
Inner = Float[Array, "places twice_size"]  # Each pick's gate and up projections, in sorted order.

_Carry = TypeVar("_Carry")
_MULTIPLES = (1, 2, 3, 4, 6, 8)  # Of the smallest tile.


@dataclasses.dataclass(frozen=True)
class Work:
    sizes: tuple[int, ...]  # That a tile may have, from the smallest.
    activation: str
    dtype: str


def tile_sizes(tokens: int, active: int, experts: int) -> tuple[int, ...]:
    """An expert's last tile is the smallest that holds the rest of its tokens.

    However the router chooses, the padding is then less than half of the picks.
    """
    least = 1 << max((tokens * active // (4 * experts)).bit_length() - 1, 0)
    return tuple(sorted({min(least * each, tokens) for each in _MULTIPLES}))


class Tile(NamedTuple):
    expert: Int[Array, ""]
    start: Int[Array, ""]  # Its place among the sorted picks.
    real: Bool[Array, " size"]
    picks: Int[Array, " size"]  # Into the flattened `Chosen`, and past its end if not `real`.
    tokens: Int[Array, " size"]  # Likewise.


def plan(
    sizes: tuple[int, ...], chosen: Chosen, experts: int
) -> Iterator[tuple[Int[Array, ""], Callable[[Array], Tile]]]:
    """For each size, how many tiles have it, and a function from a tile's number to the tile."""
    flat = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    order = jnp.pad(jnp.argsort(flat), (0, sizes[-1]))
    counts = jnp.bincount(flat, length=experts + 1)[:-1]
    ends, rests = jnp.cumsum(counts), counts % sizes[-1]

    def tile(size: int, owned: Array, n: Array) -> Tile:
        stops = jnp.cumsum(owned)
        expert = (stops <= n).sum()
        start = ends[expert] - rests[expert]
        if size == sizes[-1]:
            start = ends[expert] - counts[expert] + (n - (stops - owned)[expert]) * size
        real = start + jnp.arange(size) < ends[expert]
        picks = jnp.where(real, jax.lax.dynamic_slice_in_dim(order, start, size), flat.size)
        return Tile(expert, start, real, picks, picks // chosen.shape[1])

    for below, size in zip((0, *sizes), sizes, strict=False):
        owned = ((below < rests) & (rests <= size)) + (size == sizes[-1]) * (counts // size)
        yield owned.sum(), functools.partial(tile, size, owned)


def forward(
    work: Work, x: Tokens, chosen: Chosen, gates: Gates, matrices: Matrices
) -> tuple[Tokens, Inner]:
    """The weighted sum of each token's experts, and what the backward pass needs."""
    experts, _, size, _ = matrices[0].shape

    def add(tile: Tile, sums: tuple[Tokens, Inner]) -> tuple[Tokens, Inner]:
        (y, kept), (inward, outward) = sums, _of_expert(matrices, tile)
        inner = project(_rows(x, tile.tokens)[None], inward, work.dtype)[0]
        hidden = _hidden(work, inner, _rows(gates.ravel(), tile.picks))
        y = y.at[tile.tokens].add(project(hidden[None], outward, work.dtype)[0], mode="drop")
        inner = jnp.where(tile.real[:, None], inner, _kept_of(kept, tile))
        return y, jax.lax.dynamic_update_slice_in_dim(kept, inner, tile.start, axis=0)

    places = len(x) * min(chosen.shape[1], experts) + work.sizes[-1]
    return _over_tiles(
        work, chosen, experts, add, (jnp.zeros_like(x), jnp.zeros((places, 2 * size)))
    )


def backward(
    work: Work,
    x: Tokens,
    chosen: Chosen,
    gates: Gates,
    matrices: Matrices,
    kept: Inner,
    dy: Tokens,
    are_trained: bool,
) -> tuple[Tokens, Gates, tuple[Array, ...]]:
    """The gradients of `forward`'s inputs, in float32."""

    def add(tile: Tile, sums: tuple) -> tuple:
        (dx, d_gates, d_matrices), (inward, outward) = sums, _of_expert(matrices, tile)
        hidden, pull_back = jax.vjp(
            functools.partial(_hidden, work), _kept_of(kept, tile), _rows(gates.ravel(), tile.picks)
        )
        pull = _rows(dy, tile.tokens)
        d_hidden, d_outward = projection_gradients(hidden, outward, pull, work.dtype)
        d_inner, d_gate = pull_back(d_hidden)
        own, d_inward = projection_gradients(_rows(x, tile.tokens), inward, d_inner, work.dtype)
        return (
            dx.at[tile.tokens].add(own, mode="drop"),
            d_gates.at[tile.picks].set(d_gate, mode="drop"),
            tuple(
                total.at[tile.expert].set(total[tile.expert] + part.reshape(total.shape[1:]))
                for total, part in zip(d_matrices, (d_inward, d_outward), strict=False)
            ),
        )

    zeros = tuple(jnp.zeros(each.shape) for each in matrices if are_trained)
    start = jnp.zeros_like(x), jnp.zeros(gates.size), zeros
    dx, d_gates, d_matrices = _over_tiles(work, chosen, len(matrices[0]), add, start)
    return dx, d_gates.reshape(gates.shape), d_matrices


def _over_tiles(
    work: Work, chosen: Chosen, experts: int, add: Callable[[Tile, _Carry], _Carry], sums: _Carry
) -> _Carry:
    for count, tile in plan(work.sizes, chosen, experts):
        sums = jax.lax.fori_loop(0, count, lambda n, so_far, at=tile: add(at(n), so_far), sums)
    return sums


def _of_expert(matrices: Matrices, tile: Tile) -> tuple[Array, Array]:
    # Without the barrier, XLA on a CPU would convert all experts to float32, ahead of the loop.
    (inward, outward), i = jax.lax.optimization_barrier((matrices, tile.expert))
    return inward[i].reshape(-1, inward.shape[-1]), outward[i]


def _rows(x: Array, places: Int[Array, " size"]) -> Array:
    return x.at[places].get(mode="fill", fill_value=0)


def _kept_of(kept: Inner, tile: Tile) -> Array:
    return jax.lax.dynamic_slice_in_dim(kept, tile.start, len(tile.picks))


def _hidden(work: Work, inner: Array, gates: Float[Array, " size"]) -> Array:
    gate, up = jnp.split(inner, 2, axis=1)
    return ACTIVATIONS[work.activation](gate) * up * gates[:, None]
