"""The parts of the decoder.

Attributes carry transformers' names, so a weight's path is its name in a checkpoint. A module is
built with the shapes of its weights alone, and `Decoder.bind` supplies the values. Each weight of
a `Block` has a leading axis of layers, which the decoder scans over.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from catto_jax.models.precision import project
from catto_jax.models.sharding import Axes, constrain, in_stored_order, sharding_for
from catto_jax.models.spec import ModelSpec

Hidden = Float[Array, "rows slots embed"]
Angles = Float[Array, "rows slots half_head"]
Heads = Float[Array, "rows slots heads head"]
Mix = Callable[[Heads, Heads, Heads], Heads]  # Attention itself, from queries, keys and values.
KeysValues = tuple[Heads, Heads]
Slots = Int[Array, "rows targets"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def declare(
    spec: ModelSpec, shape: tuple[int, ...], axes: Axes, stacked: bool = True, skip: int = 0
) -> nnx.Param:
    """A weight with a shape and a layout, but no values yet. The first `skip` layers lack it."""
    if stacked:
        shape, axes = (spec.architecture.layers - skip, *shape), (None, *axes)
    layout = sharding_for(spec.mesh, shape, axes)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32, sharding=layout))


class Linear(nnx.Module):
    """`Wx + b`, plus LoRA's `(alpha / rank) BAx` (Hu et al., 2021)."""

    def __init__(self, spec: ModelSpec, shape: tuple[int, int], axes: Axes, bias: bool) -> None:
        self.spec, self.axes = spec, axes
        self.output_axis = None if axes[0] == "embed" else axes[0]
        self.weight = declare(spec, shape, axes)
        self.bias = declare(spec, shape[:1], axes[:1]) if bias else None
        if spec.lora_rank:
            adapter = functools.partial(declare, spec, skip=spec.trunk_layers)
            self.lora_a = adapter((spec.lora_rank, shape[1]), (None, axes[1]))
            self.lora_b = adapter((shape[0], spec.lora_rank), (axes[0], None))

    def __call__(self, x: Float[Array, "rows slots in"]) -> Float[Array, "rows slots out"]:
        spec = self.spec
        y = project(x, in_stored_order(self.weight[...], spec.mesh, self.axes), spec.dtype)
        if spec.lora_rank:
            narrow = project(x, self.lora_a[...], spec.dtype) * (spec.lora_alpha / spec.lora_rank)
            y += project(narrow, self.lora_b[...], spec.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)[None, None]
        return checkpoint_name(constrain(y, spec.mesh, "rows", None, self.output_axis), "costly")


class RMSNorm(nnx.Module):
    def __init__(self, spec: ModelSpec, size: int, stacked: bool = True) -> None:
        self.eps, self.offset = spec.architecture.norm_eps, spec.architecture.norm_offset
        self.weight = declare(spec, (size,), (None,), stacked)
        # A CPU sums a matrix's rows far faster. But to merge axes that are split is to gather them.
        self.flattens = spec.mesh.size == 1

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        y = x.reshape(-1, x.shape[-1]) if self.flattens else x
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.eps)
        scale = self.offset + self.weight[...].astype(x.dtype)
        return (y * jax.lax.broadcast_to_rank(scale, y.ndim)).reshape(x.shape)


def rotate(x: Heads, turn: tuple[Angles, Angles]) -> Heads:
    """RoPE, given cosines and sines. Feature `i` turns with feature `i + head / 2`."""
    cos, sin = (part[:, :, None] for part in turn)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def at_slots(x: Hidden, slots: Slots | None) -> Hidden:
    return x if slots is None else jnp.take_along_axis(x, slots[..., None], axis=1)


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, arch = spec, spec.architecture
        linear = functools.partial(Linear, spec, bias=arch.attention_bias)
        q_size, kv_size = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        self.q_proj = linear((q_size, arch.hidden_size), ("heads", "embed"))
        self.k_proj = linear((kv_size, arch.hidden_size), ("heads", "embed"))
        self.v_proj = linear((kv_size, arch.hidden_size), ("heads", "embed"))
        output_bias = arch.attention_bias and not arch.unbiased_output
        self.o_proj = linear((arch.hidden_size, q_size), ("embed", "heads"), bias=output_bias)
        if arch.qk_norms:
            self.q_norm, self.k_norm = RMSNorm(spec, arch.head_size), RMSNorm(spec, arch.head_size)

    def __call__(
        self, x: Hidden, turn: tuple[Angles, Angles], mix: Mix, only: Slots | None = None
    ) -> tuple[Hidden, KeysValues]:
        spec, arch = self.spec, self.spec.architecture

        def heads(linear: Linear) -> Array:
            y = linear(x).reshape(*x.shape[:2], -1, arch.head_size)
            return constrain(y, spec.mesh, "rows", None, "heads", None)

        q, k, v = heads(self.q_proj), heads(self.k_proj), heads(self.v_proj)
        if arch.qk_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, turn) * arch.query_scale, rotate(k, turn)
        return self.o_proj(at_slots(mix(q, k, v).reshape(*x.shape[:2], -1), only)), (k, v)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        arch = spec.architecture
        linear = functools.partial(Linear, spec, bias=arch.mlp_bias)
        self.activation = arch.activation
        self.gate_proj = linear((arch.mlp_size, arch.hidden_size), ("mlp", "embed"))
        self.up_proj = linear((arch.mlp_size, arch.hidden_size), ("mlp", "embed"))
        self.down_proj = linear((arch.hidden_size, arch.mlp_size), ("embed", "mlp"))

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(_ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        norm = functools.partial(RMSNorm, spec, spec.architecture.hidden_size)
        self.output_norms = spec.architecture.output_norms
        self.self_attn, self.mlp = Attention(spec), Mlp(spec)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        if self.output_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()

    def __call__(
        self, x: Hidden, turn: tuple[Angles, Angles], mix: Mix, only: Slots | None = None
    ) -> tuple[Hidden, KeysValues]:
        """With `only`, the output is that of those slots. The others give just keys and values."""
        attended, keys_values = self.self_attn(self.input_layernorm(x), turn, mix, only)
        x = at_slots(x, only)
        if self.output_norms:
            x += self.post_attention_layernorm(attended)
            x += self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        else:
            x += attended
            x += self.mlp(self.post_attention_layernorm(x))
        return x, keys_values
