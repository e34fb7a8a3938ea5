"""The frozen layers below the adapters: computed once for the policy and the reference alike."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import in_groups, require_finite
from catto_jax.inference.state_cache import StateCache
from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.layers import Hidden
from catto_jax.models.sharding import sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError


def trunk_layers(spec: ModelSpec, lora_layers: int) -> int:
    """How many lie below the adapters."""
    layers = spec.architecture.layers
    if lora_layers > layers:
        raise UserError(f"`lora_layers={lora_layers}`: the model has {layers}. Lower it.")
    return layers - (lora_layers or layers)


@functools.partial(jax.jit, static_argnums=0)
def _states(spec: ModelSpec, weights: Weights, batch: Batch) -> Hidden:
    return Decoder(spec).bind(weights).trunk_states(batch)


class Trunk:
    """Adds to a batch the states that its trunk gives, if the model has one.

    With a `cache`, a batch is computed only if one of its sequences is not there.
    """

    def __init__(self, frozen: Model, cache: StateCache | None) -> None:
        self._spec = dataclasses.replace(frozen.spec, lora_rank=0, lora_alpha=0.0)
        self._weights, self._cache = frozen.weights, cache

    def __call__(self, batch: Batch) -> Batch:
        if not self._spec.trunk_layers:
            return batch
        if not self._cache:
            return batch._replace(states=_states(self._spec, self._weights, batch))
        states = self._cache.states(
            jax.device_get(batch),
            lambda: require_finite([np.asarray(_states(self._spec, self._weights, batch))])[0],
        )
        layout = sharding_for(self._spec.mesh, states.shape, ("rows", None, None))
        return batch._replace(states=jax.device_put(states, layout))

    def limited_to(self, max_length: int) -> "Trunk":
        spec = dataclasses.replace(self._spec, max_length=max_length)
        return Trunk(Model(spec, self._weights), self._cache)

    def fill(self, examples: Sequence[Example]) -> None:
        """Caches those that are not there yet, in rows that are fuller than an update's."""
        absent = self._cache.absent(examples) if self._cache else []
        for group, shape in in_groups(self._spec, absent, "frozen layers"):
            for batch in device_batches(self._spec, group, shape):
                self(batch)
