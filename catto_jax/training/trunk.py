"""The frozen layers below the adapters: computed once for the policy and the reference alike."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from catto_jax.data.packing import Batch
from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.layers import Hidden
from catto_jax.models.sharding import sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import caches, files


@functools.partial(jax.jit, static_argnums=0)
def _states(spec: ModelSpec, weights: Weights, batch: Batch) -> Hidden:
    return Decoder(spec).bind(weights).hidden_states(batch, range(spec.trunk_layers))[0]


class Trunk:
    """Adds to a batch the states that its trunk gives, if the model has one.

    With a `cache`, they are kept by the batch's content. Runs that pack the same batches, such as
    those of a sweep with one seed, then compute only the adapted layers, to the very same values.
    """

    def __init__(self, frozen: Model, cache: Path | None) -> None:
        self._spec = dataclasses.replace(frozen.spec, lora_rank=0, lora_alpha=0.0)
        self._weights, self._cache = frozen.weights, cache

    def __call__(self, batch: Batch) -> Batch:
        if not self._spec.trunk_layers:
            return batch
        if not self._cache:
            return batch._replace(states=_states(self._spec, self._weights, batch))
        states = self._cached(batch, self._cache)
        layout = sharding_for(self._spec.mesh, states.shape, ("rows", None, None))
        return batch._replace(states=jax.device_put(states, layout))

    def limited_to(self, max_length: int) -> "Trunk":
        spec = dataclasses.replace(self._spec, max_length=max_length)
        return Trunk(Model(spec, self._weights), self._cache)

    def _cached(self, batch: Batch, cache: Path) -> np.ndarray:
        content = [
            np.asarray(part).tolist() for part in (batch.tokens, batch.positions, batch.ends)
        ]
        name = files.digest(self._spec.trunk_layers, self._spec.attention, content)

        def compute() -> caches.Arrays:
            return {"states": np.asarray(_states(self._spec, self._weights, batch))}

        return caches.cached(cache / "states", name, compute)["states"]
