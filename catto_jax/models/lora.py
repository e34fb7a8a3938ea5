"""Starting and merging LoRA's adapters. `layers.Linear` applies them."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.spec import ModelSpec


def trainable_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """The adapters if there are any, and otherwise every weight."""
    shapes = Decoder(spec).shapes()
    return {path: shape for path, shape in shapes.items() if is_adapter(path)} or shapes


def is_adapter(path: str) -> bool:
    return path.endswith((".lora_a", ".lora_b"))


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


def merged_weight(model: Model, path: str, layer: int | None) -> Array:
    """One tensor as transformers holds it, in float32, with its adapter added in."""

    def part(name: str, skip: int = 0) -> Array:
        whole = model.weights[name]
        return (whole if layer is None else whole[layer - skip]).astype(jnp.float32)

    spec, (stem, _, leaf) = model.spec, path.rpartition(".")
    if (
        leaf != "weight"
        or f"{stem}.lora_a" not in model.weights
        or (layer or 0) < spec.trunk_layers
    ):
        return part(path)
    b, a = (part(f"{stem}.lora_{name}", spec.trunk_layers) for name in "ba")
    return part(path) + spec.lora_alpha / spec.lora_rank * jnp.matmul(b, a, precision="highest")
