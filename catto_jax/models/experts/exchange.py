"""The experts on a mesh.

The devices along `expert` pool their tokens, each computes its own experts' share, and the sums go
back. So what is sent does not depend on the router's choices, and needs no limit.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from catto_jax.models.experts import tiles
from catto_jax.models.experts.tiles import Chosen, Gates, Matrices, Tokens
from catto_jax.models.layers import Hidden
from catto_jax.models.sharding import TABLE, Axes, shard_count
from catto_jax.models.spec import ModelSpec

INWARD: Axes = ("experts", None, "mlp", "expert_embed")
OUTWARD: Axes = ("experts", "expert_embed", "mlp")

_POOL, _SPLIT, _WIDTH = TABLE["experts"], TABLE["expert_embed"], TABLE["mlp"]
_COPIES = tuple(axis for axis in TABLE["rows"] if axis not in _POOL + _SPLIT)
_BY_TOKEN, _INNER = jax.P(TABLE["rows"]), jax.P(TABLE["rows"], _WIDTH)
_OF_MATRICES = tuple(jax.P(*(TABLE[axis] or None for axis in axes)) for axes in (INWARD, OUTWARD))
_OF_INPUTS = (_BY_TOKEN, _BY_TOKEN, _BY_TOKEN, _OF_MATRICES)


def through_experts(
    spec: ModelSpec,
    x: Hidden,
    chosen: Int[Array, "rows slots active"],
    gates: Float[Array, "rows slots active"],
    matrices: Matrices,
) -> Hidden:
    def flat(values: Array, padding: int = 0) -> Array:
        values = values.reshape(count, -1)
        return jnp.pad(values, ((0, spare), (0, 0)), constant_values=padding) if spare else values

    count = x.shape[0] * x.shape[1]
    spare = -count % shard_count(spec.mesh, "rows")
    return _mixed(spec, flat(x), flat(chosen, -1), flat(gates), matrices)[:count].reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mixed(spec: ModelSpec, x: Tokens, chosen: Chosen, gates: Gates, matrices: Matrices) -> Tokens:
    return _forward(spec, x, chosen, gates, matrices)[0]


def _forward(spec: ModelSpec, *inputs: Any) -> tuple[Tokens, tuple]:
    def on_device(*own: Any) -> tuple[Tokens, tiles.Inner]:
        y, kept = tiles.forward(*_pooled(spec, *own))
        return _returned(y), kept

    found = _on_each_device(spec, on_device, _OF_INPUTS, (_BY_TOKEN, _INNER))(*inputs)
    y, kept = checkpoint_name(found, "costly")
    return y, (inputs, kept)


def _backward(spec: ModelSpec, saved: tuple, dy: Tokens) -> tuple[Any, ...]:
    (inputs, kept), are_trained = saved, not spec.lora_rank

    def on_device(own: tuple, kept: tiles.Inner, dy: Tokens) -> tuple[Tokens, Gates, tuple]:
        dy = jax.lax.all_gather(dy, _POOL, tiled=True)
        dx, d_gates, d_matrices = tiles.backward(*_pooled(spec, *own), kept, dy, are_trained)
        parts = tuple(
            jax.lax.psum_scatter(
                d, _SPLIT, scatter_dimension=axes.index("expert_embed"), tiled=True
            )
            for d, axes in zip(d_matrices, (INWARD, OUTWARD), strict=False)
        )
        return _returned(dx), _returned(d_gates), jax.lax.psum(parts, _COPIES)

    results = _BY_TOKEN, _BY_TOKEN, _OF_MATRICES if are_trained else ()
    on_mesh = _on_each_device(spec, on_device, (_OF_INPUTS, _INNER, _BY_TOKEN), results)
    dx, d_gates, d_matrices = on_mesh(inputs, kept, dy)
    d_matrices = tuple(d.astype(w.dtype) for d, w in zip(d_matrices, inputs[3], strict=False))
    return dx, None, d_gates, d_matrices or (None, None)


_mixed.defvjp(_forward, _backward)


def _on_each_device(
    spec: ModelSpec, function: Callable[..., Any], inputs: Any, results: Any
) -> Callable[..., Any]:
    return jax.shard_map(
        function, mesh=spec.mesh, in_specs=inputs, out_specs=results, check_vma=False
    )


def _pooled(
    spec: ModelSpec, x: Tokens, chosen: Chosen, gates: Gates, matrices: Matrices
) -> tuple[tiles.Work, Tokens, Chosen, Gates, Any]:
    """The pool's tokens, with this device's experts, whole and numbered from 0."""
    arch, own = spec.architecture, len(matrices[0])
    assert arch.experts
    x, chosen, gates = jax.lax.all_gather((x, chosen, gates), _POOL, tiled=True)
    whole: tuple[Array, ...] = matrices
    if shard_count(spec.mesh, "expert_embed") > 1:
        whole = tuple(
            jax.lax.all_gather(
                w.astype(spec.dtype), _SPLIT, axis=axes.index("expert_embed"), tiled=True
            )
            for w, axes in zip(matrices, (INWARD, OUTWARD), strict=True)
        )
    sizes = tiles.tile_sizes(len(chosen), chosen.shape[1], arch.experts.total)
    chosen -= own * jax.lax.axis_index(_POOL)
    return tiles.Work(sizes, arch.activation, spec.dtype), x, chosen, gates, whole


def _returned(shares: Array) -> Array:
    """The sum of the devices' shares, for this device's own tokens."""
    return jax.lax.psum(jax.lax.psum_scatter(shares, _POOL, tiled=True), _WIDTH)
