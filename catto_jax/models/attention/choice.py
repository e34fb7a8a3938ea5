"""Which kernel `attention='auto'` stands for."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
from jaxtyping import Array

from catto_jax.models import attention
from catto_jax.models.sharding import shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError, first_line

_KERNELS = {"tpu": "splash", "gpu": "fused"}
_TOLERANCE = 0.05  # Of the largest value. bfloat16 rounds the two forms differently.

_log = logging.getLogger(__name__)


def with_attention(spec: ModelSpec, wanted: str) -> ModelSpec:
    """On a CPU, any kernel runs in Pallas's interpreter. That is for tests."""
    native = _KERNELS.get(spec.platform, "blocked")
    if wanted == "auto":
        sizes = {shape.head_size for shape in spec.architecture.layer_shapes}
        suits = spec.dtype == "bfloat16" and sizes <= {64, 128, 256}
        wanted = native if suits else "blocked"
    elif wanted not in (native, "blocked") and not spec.on_cpu:
        raise UserError(
            f"`attention={wanted!r}` is not for a {spec.platform}. Use {native} or blocked."
        )
    return dataclasses.replace(spec, attention=wanted)


def checked_attention(spec: ModelSpec) -> ModelSpec:
    """The spec if its kernel agrees with the blocked form on these devices, and else that form."""
    plain = dataclasses.replace(spec, attention="blocked")
    if spec == plain:
        return spec
    try:
        gap = float(jax.jit(lambda: _gap(_probe(spec), _probe(plain)))())
        fault = "" if gap < _TOLERANCE else f"it is off by {gap:.2g}"
    except Exception as error:  # Pallas, Triton and Mosaic share no base class.
        fault = first_line(error)[:200]
    if not hosts.anyone(bool(fault)):
        return spec
    _log.warning("The %s kernel fails here (%s), so attention is blocked.", spec.attention, fault)
    return plain


def _probe(spec: ModelSpec) -> tuple[Array, ...]:
    """The output and the gradients for a row that is one prompt with two responses."""
    arch, rows, slots = spec.architecture, shard_count(spec.mesh, "rows"), spec.attention_block
    quarter = min(slots, spec.max_length or slots) // 4
    slot = jnp.tile(jnp.arange(slots), (rows, 1))
    part = slot // max(quarter, 1)
    positions = jnp.select([part < 2, part == 2], [slot, slot - quarter], 0)
    ends = jnp.select([part == 1, part < 3], [2 * quarter, 3 * quarter], slot + 1)
    q, k, v, pull = (
        jax.random.normal(jax.random.key(i), (rows, slots, heads, arch.head_size))
        for i, heads in enumerate((arch.heads, arch.kv_heads, arch.kv_heads, arch.heads))
    )
    layout, used = attention.lay_out(spec, positions, ends), (part < 3)[..., None, None]
    window = jnp.array(arch.windows[0] or attention.NO_WINDOW)

    def attend(q: Array, k: Array, v: Array) -> Array:
        return attention.attend(spec, q, k, v, layout, window) * used

    out, pull_back = jax.vjp(attend, q * arch.head_size**-0.5, k, v)
    return out, *pull_back(pull)


def _gap(ours: tuple[Array, ...], theirs: tuple[Array, ...]) -> Array:
    gaps = [jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in zip(ours, theirs, strict=True)]
    return jnp.stack(gaps).max()
