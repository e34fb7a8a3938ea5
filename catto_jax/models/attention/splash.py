"""Splash attention, for TPUs.

That kernel knows a causal mask, a window in slots and segment ids, which cannot express a shared
prompt. So for this call alone each branch of the tree is written out whole, as a segment of a row
that is `SPREAD` times as long. The projections and the MLP still see each token once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import SPREAD
from catto_jax.models.attention import NO_WINDOW
from catto_jax.models.spec import ModelSpec

_LANES = 128  # The kernel's rows are a multiple of this.
_BLOCK = 512


class Spread(NamedTuple):
    slots: Int[Array, "*rows places"]  # The slot that each place of the long row copies.
    segments: Int[Array, "*rows places"]
    places: Int[Array, "*rows slots"]  # One place that holds each slot.


def lay_out(spec: ModelSpec, positions: Int[Array, " slots"], ends: Int[Array, " slots"]) -> Spread:
    """Each leaf with its ancestors. Packing leaves room for all but padding, which comes last."""
    count = len(ends)
    slot, place = jnp.arange(count), jnp.arange(-(-SPREAD * count // _LANES) * _LANES)
    lengths = jnp.where(ends == slot + 1, positions + 1, 0)
    stops = jnp.cumsum(lengths)
    starts = stops - lengths  # For a slot that is no leaf, that of the first leaf after it.
    places = starts + positions

    leaf = jnp.searchsorted(stops, place, side="right", method="compare_all")
    depth = place - starts[jnp.minimum(leaf, count - 1)]
    # A leaf's ancestor at some depth is the last slot of that depth up to the leaf.
    above = (positions[None] == depth[:, None]) & (slot[None] <= leaf[:, None])
    ancestors = jnp.where(above, slot[None], 0).max(axis=1)
    return Spread(ancestors, leaf, jnp.minimum(places, len(place) - 1))


def attend(
    spec: ModelSpec,
    q: Float[Array, "rows slots heads head"],
    k: Float[Array, "rows slots kv_heads head"],
    v: Float[Array, "rows slots kv_heads head"],
    spread: Spread,
    window: Int[Array, ""],
) -> Float[Array, "rows slots heads head"]:
    def of_rows(reach: int, q: Array, k: Array, v: Array) -> Array:
        kernel = _kernel(spec, spread.slots.shape[1], q.shape[2], reach)

        def of_row(q: Array, k: Array, v: Array, spread: Spread) -> Array:
            long = (x[spread.slots].swapaxes(0, 1) for x in (q, k, v))
            mixed = kernel(*long, splash.SegmentIds(spread.segments, spread.segments))
            return mixed.swapaxes(0, 1)[spread.places]

        return jax.vmap(of_row)(q, k, v, spread)

    # The mask is static. No segment passes the length limit, so tiles beyond it are skipped too.
    limit = spec.max_length or NO_WINDOW
    reaches = sorted({min(each or NO_WINDOW, limit) for each in spec.architecture.windows})
    which = jnp.sum(jnp.array(reaches) < jnp.minimum(window, limit))
    return jax.lax.switch(which, [functools.partial(of_rows, r) for r in reaches], q, k, v)


def _kernel(spec: ModelSpec, places: int, heads: int, reach: int) -> Callable[..., Array]:
    mask = splash.LocalMask((places, places), (min(reach, places) - 1, 0), offset=0)
    names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": math.gcd(places, _BLOCK) for name in names}
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        attn_logits_soft_cap=spec.architecture.attention_cap,
        residual_checkpoint_name="costly",
        interpret=spec.on_cpu,
    )
