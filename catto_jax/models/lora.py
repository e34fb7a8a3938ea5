"""Starting and merging LoRA's adapters. `layers.Linear` applies them."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stacks import is_adapter


def trainable_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """The adapters if there are any, and otherwise every weight."""
    shapes = Decoder(spec).shapes()
    return {path: shape for path, shape in shapes.items() if is_adapter(path)} or shapes


def new_adapters(spec: ModelSpec, seed: int) -> Weights:
    """`A` is uniform as in PEFT and `B` is zero, so the model starts unchanged."""
    shapes = trainable_shapes(spec)

    def draw(key: Array) -> Weights:
        adapters = {}
        for i, (path, like) in enumerate(shapes.items()):
            bound = 1 / math.sqrt(like.shape[-1]) if path.endswith(".lora_a") else 0.0
            adapters[path] = jax.random.uniform(
                jax.random.fold_in(key, i), like.shape, minval=-bound, maxval=bound
            )
        return adapters

    layouts = {path: like.sharding for path, like in shapes.items()}
    return jax.jit(draw, out_shardings=layouts)(jax.random.key(seed))


def merged_weight(model: Model, path: str, place: int | None = None) -> Array:
    """A weight, or that place of its stack, in float32 and with its adapter added in."""
    (spec, weights), (stem, _, leaf) = model, path.rpartition(".")
    if place is None:
        return weights[path].astype(jnp.float32)
    own, from_top = weights[path][place].astype(jnp.float32), place - len(weights[path])
    if leaf != "weight" or -from_top > len(weights.get(f"{stem}.lora_a", ())):
        return own
    b, a = (weights[f"{stem}.lora_{name}"][from_top] for name in "ba")
    return own + spec.lora_alpha / spec.lora_rank * jnp.matmul(b, a, precision="highest")
