"""Whether the backward pass can afford to keep each layer's products."""

import math
from typing import Any

import jax

from catto_jax.data.packing import Shape
from catto_jax.models.decoder import Decoder
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import shard_count
from catto_jax.models.spec import ModelSpec

_SHARE = 0.7  # Of the device's memory. The rest is for logits and the compiler's scratch.


def needs_remat(spec: ModelSpec, shape: Shape, available: float) -> bool:
    """An estimate from shapes. Rematerialising adds about a third to the policy's arithmetic."""
    arch = spec.architecture
    # Weights, two moments and the gradient; and one frozen copy, as the base or the reference.
    state = 4 * bytes_on_a_device(trainable_shapes(spec)) + bytes_on_a_device(
        Decoder(spec).shapes()
    )
    kept = 0.0  # For each slot.
    for layer in arch.layer_shapes[spec.trunk_layers :]:
        split = 2 * (arch.heads + layer.kv_heads) * layer.head_size + 2 * layer.mlp_size
        if experts := arch.experts:
            # A device has room for every token that is pooled with its own.
            pooled = min(experts.active * shard_count(spec.mesh, "experts"), experts.total)
            split += 2 * experts.size * pooled
        kept += 3 * arch.hidden_size + split / shard_count(spec.mesh, "mlp")
    return state + 4 * shape.slots * kept > _SHARE * available


def bytes_on_a_device(shapes: Any) -> int:
    return sum(
        math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize
        for like in jax.tree.leaves(shapes)
    )
