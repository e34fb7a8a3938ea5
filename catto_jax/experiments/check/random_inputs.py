"""Weights and pairs that need no file."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from catto_jax.data.packing import Example
from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.spec import ModelSpec


def random_weights(spec: ModelSpec) -> Weights:
    """Each product keeps the size of its input, so that attention and the logits are not flat."""
    shapes, arch = Decoder(spec).shapes(), spec.architecture

    def one(key: Array, path: str, shape: tuple[int, ...]) -> Array:
        if "q_norm" in path:  # Gemma 4 leaves it to this to keep the scores small.
            return jnp.full(shape, arch.head_size**-0.5 / arch.query_scale - arch.norm_offset)
        if "norm" in path or path.endswith(("scale", "scalar")):
            return jnp.full(shape, 1.0 - arch.norm_offset)
        return jax.random.normal(key, shape) * shape[-1] ** -0.5

    def draw() -> Weights:
        keys = jax.random.split(jax.random.key(0), len(shapes))
        return {
            path: one(key, path, like.shape)
            for key, (path, like) in zip(keys, shapes.items(), strict=True)
        }

    return jax.jit(draw, out_shardings={path: like.sharding for path, like in shapes.items()})()


def random_pairs(spec: ModelSpec, count: int, lengths: Sequence[int]) -> list[Example]:
    """`lengths` are those of the prompt and the two responses."""
    draw = np.random.RandomState(0)

    def pair() -> Example:
        size = spec.architecture.vocab_size
        prompt, *responses = (draw.randint(size, size=n, dtype=np.int32) for n in lengths)
        return Example(prompt, tuple(responses))

    return [pair() for _ in range(count)]
