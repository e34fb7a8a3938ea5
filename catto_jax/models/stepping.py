"""A model's steps through one batch of lanes, with the past that they add to."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Int

from catto_jax.models import cache
from catto_jax.models.decoder import Model

_LARGE_LAYER = 2**22  # Bytes. To copy a smaller one costs less than a call of its own.


class Steps:
    """XLA on a CPU copies each layer's weights and keys out of their stacks in every step, which
    takes about as long as its products. So there each layer is a call of its own, on views.
    """

    def __init__(self, model: Model, prompts: cache.Prompts, lanes: int, new: int) -> None:
        self._model, self._parts = model, [(model, prompts)]
        spec, layers = model.spec, model.spec.architecture.layers
        size = sum(x.nbytes for path, x in model.weights.items() if path.startswith("layers."))
        if spec.on_cpu and spec.mesh.size == 1 and size >= layers * _LARGE_LAYER:
            self._parts = [_one_layer(model, prompts, i) for i in range(layers)]
        count = len(prompts.lengths)
        self._pasts = [cache.empty_lanes(part.spec, count, lanes, new) for part, _ in self._parts]

    def follow(self, parents: Int[Array, "prompts lanes"]) -> None:
        self._pasts = [cache.follow(past, parents) for past in self._pasts]

    def next_logits(self, tokens: Int[Array, "prompts lanes"], made: int) -> cache.LaneLogits:
        """Feeds each lane its token, which follows the `made` that the lane already holds."""
        x = cache.embedded(*self._model, tokens)
        for i, (part, prompts) in enumerate(self._parts):
            x, self._pasts[i] = cache.through_layers(*part, prompts, self._pasts[i], x, made)
        return cache.next_logits(*self._model, x)


def _one_layer(model: Model, prompts: cache.Prompts, i: int) -> tuple[Model, cache.Prompts]:
    """A model of that layer alone. Its arrays share the memory of the whole model's."""

    def view(stack: Array) -> Array:
        return jax.device_put(np.asarray(stack)[i : i + 1], stack.sharding, may_alias=True)

    arch = model.spec.architecture
    arch = dataclasses.replace(
        arch, windows=(arch.windows[i],), rope_frequencies=(arch.rope_frequencies[i],)
    )
    weights = {k: view(x) if k.startswith("layers.") else x for k, x in model.weights.items()}
    own = prompts._replace(keys=view(prompts.keys), values=view(prompts.values))
    return Model(dataclasses.replace(model.spec, architecture=arch), weights), own
