"""The parts of the decoder.

Attributes carry transformers' names, so a weight's path is its name in a checkpoint. A module is
built with the shapes of its weights alone, and `Decoder.bind` supplies the values. Each weight of
a layer has a leading axis of layers, which the decoder scans over.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models.precision import project
from catto_jax.models.sharding import Axes, constrain, in_stored_order, sharding_for
from catto_jax.models.spec import ModelSpec

Hidden = Float[Array, "rows slots embed"]
Angles = Float[Array, "rows slots half_head"]
Heads = Float[Array, "rows slots heads head"]
Mix = Callable[[Heads, Heads, Heads], Heads]  # Attention itself, from queries, keys and values.
KeysValues = tuple[Heads, Heads]
Slots = Int[Array, "rows targets"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class Given(NamedTuple):
    """What a layer is given beside its input."""

    place: Int[Array, ""]  # In its stack.
    turn: tuple[Angles, Angles]  # RoPE's cosines and sines.
    query_scale: Float[Array, ""] | float
    mix: Mix
    filled: Bool[Array, "rows slots"]  # False for padding.
    only: Slots | None  # The slots whose output is wanted. Others give just keys and values.
    borrowed: KeysValues | None
    own_input: Float[Array, "rows slots size"] | None  # See `Architecture.layer_inputs`.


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
    def __init__(self, spec: ModelSpec, size: int, stacked: bool = True, gain: float = 1) -> None:
        self.spec, self.gain = spec, gain
        self.weight = declare(spec, (size,), (None,), stacked)

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        scale = self.spec.architecture.norm_offset + self.weight[...].astype(x.dtype)
        return normalised(self.spec, x, self.gain * scale)


def normalised(
    spec: ModelSpec, x: Float[Array, "*batch size"], scale: Float[Array, " size"] | float = 1.0
) -> Float[Array, "*batch size"]:
    # A CPU sums a matrix's rows far faster. But to merge axes that are split is to gather them.
    y = x.reshape(-1, x.shape[-1]) if spec.mesh.size == 1 else x
    y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + spec.architecture.norm_eps)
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
        self.shape = shape = arch.layer_shapes[0]
        linear = functools.partial(Linear, spec, bias=arch.attention_bias)
        q_size, kv_size = arch.heads * shape.head_size, shape.kv_heads * shape.head_size
        output_bias = arch.attention_bias and not arch.unbiased_output
        self.o_proj = linear((arch.hidden_size, q_size), ("embed", "heads"), bias=output_bias)
        own = "q" if shape.lender is not None else "qk" if shape.keys_as_values else "qkv"
        for name, size in zip(own, (q_size, kv_size, kv_size), strict=False):
            setattr(self, f"{name}_proj", linear((size, arch.hidden_size), ("heads", "embed")))
            if arch.qk_norms and name != "v":
                span = size if arch.norms_span_heads else shape.head_size
                setattr(self, f"{name}_norm", RMSNorm(spec, span))

    def __call__(self, x: Hidden, given: Given) -> tuple[Hidden, KeysValues]:
        spec, arch = self.spec, self.spec.architecture

        def heads(y: Array, norm: RMSNorm | None = None) -> Heads:
            y = norm(y) if norm and arch.norms_span_heads else y
            y = y.reshape(*x.shape[:2], -1, self.shape.head_size)
            y = constrain(y, spec.mesh, "rows", None, "heads", None)
            return norm(y) if norm and not arch.norms_span_heads else y

        own = vars(self)
        q = rotate(heads(own["q_proj"](x), own.get("q_norm")), given.turn) * given.query_scale
        if given.borrowed:
            k, v = given.borrowed
        else:
            k = own["k_proj"](x)
            v = heads(k if self.shape.keys_as_values else own["v_proj"](x))
            v = normalised(spec, v) if arch.value_norms else v
            k = rotate(heads(k, own.get("k_norm")), given.turn)
        mixed = given.mix(q, k, v).reshape(*x.shape[:2], -1)
        return self.o_proj(at_slots(mixed, given.only)), (k, v)


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        arch = spec.architecture
        linear = functools.partial(Linear, spec, bias=arch.mlp_bias)
        self.activation, size = arch.activation, arch.layer_shapes[0].mlp_size
        self.gate_proj = linear((size, arch.hidden_size), ("mlp", "embed"))
        self.up_proj = linear((size, arch.hidden_size), ("mlp", "embed"))
        self.down_proj = linear((arch.hidden_size, size), ("embed", "mlp"))

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))
