"""A name for a model that is the same in a run, in its checkpoints and in its exports.

A folder's fingerprint cannot serve: it changes with the type of the export, and a run has no folder
at most steps. So trained weights are named by their values, and an export notes that name.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from catto_jax.models.decoder import Model, Weights
from catto_jax.models.lora import trainable_shapes
from catto_jax.runtime import files, hosts


def of_weights(trained: Weights) -> str:
    """Of the weights that a checkpoint holds: the adapters, or all."""
    return files.digest(sorted(trained), hosts.to_numpy(_checksums(trained)).tolist())


def of_trained(model: Model) -> str:
    return of_weights({path: model.weights[path] for path in trainable_shapes(model.spec)})


def with_temperature(known_as: str, temperature: float) -> str:
    """Of that model, once the temperature is in its weights."""
    return known_as if temperature == 1 else files.digest(known_as, temperature)


@jax.jit
def _checksums(weights: Weights) -> UInt32[Array, " tensors"]:
    """Sums of whole numbers are exact in any order, so the devices and the mesh cannot matter."""
    bits = (
        jax.lax.bitcast_convert_type(weights[path].astype(jnp.float32), jnp.uint32)
        for path in sorted(weights)
    )
    return jnp.stack([each.sum(dtype=jnp.uint32) for each in bits])
