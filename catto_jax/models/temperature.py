"""A temperature inside a model's weights.

Logits are linear in the last norm's scale, so dividing that scale divides them. The output matrix
stays as it is, and so may be tied to the embeddings.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax.models.architecture import Architecture
from catto_jax.models.decoder import Model
from catto_jax.runtime.errors import UserError

NORM = "norm.weight"


def check_can_fold(arch: Architecture, name: str, setting: str) -> None:
    """`setting` is the one that asked for it."""
    if arch.logit_cap is not None:
        raise UserError(
            f"{name} has a soft-cap on its logits, so no change of its weights equals a "
            f"temperature. Leave out `{setting}`, and apply a calibrator to its predictions."
        )


def folded_norm(
    arch: Architecture, weight: Float[Array, " embed"], temperature: float
) -> Float[Array, " embed"]:
    return (arch.norm_offset + weight.astype(jnp.float32)) / temperature - arch.norm_offset


def with_temperature(model: Model, temperature: float) -> Model:
    if temperature == 1:
        return model
    norm = folded_norm(model.spec.architecture, model.weights[NORM], temperature)
    return Model(model.spec, model.weights | {NORM: norm})
