"""Aligning one model's distribution with another's."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def kl_alignment_loss(
    *, logits: Float[Array, "*batch classes"], reference_logits: Float[Array, "*batch classes"]
) -> Float[Array, "*batch"]:
    """`KL(softmax(reference_logits) ‖ softmax(logits))` in nats, DACA's loss (Luo et al., 2025).

    The caller scales `logits`, and for DACA keeps the rows on which both models pick one class.

    Args:
        logits: Of the model that is being calibrated; `-inf` for a class that a row lacks.
        reference_logits: Of the model to align with, held fixed in the gradient. A class at `-inf`
            adds nothing, as `0 log 0 = 0`.
    """
    target = jax.nn.log_softmax(jax.lax.stop_gradient(reference_logits))
    log_ratio = jnp.where(jnp.isneginf(target), 0, target - jax.nn.log_softmax(logits))
    return jnp.sum(jnp.exp(target) * log_ratio, axis=-1)
