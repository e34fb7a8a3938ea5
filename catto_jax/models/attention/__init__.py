"""Attention over packed rows, by the kernel that suits the device, in memory linear in length.

A row holds a prefix tree of tokens in depth-first order (see `data.packing`). The key in slot `j`
is visible to the queries in slots `j <= i < ends[j]`, its descendants, as far as the window.
"""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.attention import blocked
from catto_jax.models.sharding import shard_count, sharding_for
from catto_jax.models.spec import ModelSpec

NO_WINDOW = 2**31 - 1

Layout = Any  # A kernel's own account of who sees whom. All layers share it.


def lay_out(
    spec: ModelSpec, positions: Int[Array, "rows slots"], ends: Int[Array, "rows slots"]
) -> Layout:
    if spec.attention == "blocked":
        return blocked.tile(positions, ends, math.gcd(ends.shape[1], spec.attention_block))
    return jax.vmap(functools.partial(_kernel(spec).lay_out, spec))(positions, ends)


def filled_slots(batch: Batch) -> Bool[Array, "rows slots"]:
    """False for padding. A row's last token is the end of a response, so some target follows it."""
    last = jnp.where(batch.owners >= 0, batch.sources, -1).max(axis=1, keepdims=True)
    return jnp.arange(batch.tokens.shape[1])[None] <= last


def seen_by_targets(batch: Batch) -> Bool[Array, "rows targets slots"]:
    """The slots of the sequence before each target."""
    slot, last = jnp.arange(batch.ends.shape[1])[None, None], batch.sources[..., None]
    return (slot <= last) & (batch.ends[:, None] > last)


def attend(
    spec: ModelSpec,
    q: Float[Array, "rows slots heads head"],
    k: Float[Array, "rows slots kv_heads head"],
    v: Float[Array, "rows slots kv_heads head"],
    layout: Layout,
    window: Int[Array, ""],
) -> Float[Array, "rows slots heads head"]:
    """Softmax attention of scaled queries on the ancestors less than `window` positions back."""
    if spec.attention == "blocked":
        cap = spec.architecture.attention_cap
        return blocked.attend(q, k, v, layout, window=window, cap=cap, dtype=spec.dtype)

    # The compiler cannot split a kernel, so each device calls it on its own rows and heads.
    copies = math.lcm(k.shape[2], shard_count(spec.mesh, "heads")) // k.shape[2]
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    heads = sharding_for(spec.mesh, q.shape, ("rows", None, "heads", None)).spec
    on_each_device = jax.shard_map(
        functools.partial(_kernel(spec).attend, spec),
        mesh=spec.mesh,
        in_specs=(heads, heads, heads, jax.P(heads[0]), jax.P()),
        out_specs=heads,
        check_vma=False,
    )
    operands = (x.astype(spec.dtype) for x in (q, k, v))
    return on_each_device(*operands, layout, window).astype(jnp.float32)


def _kernel(spec: ModelSpec) -> Any:
    """Imported on use, as Pallas is slow to import."""
    return importlib.import_module(f"{__name__}.{spec.attention}")
