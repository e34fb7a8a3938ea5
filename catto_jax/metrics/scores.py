"""Proper scoring rules. Each returns one value a row, and lower is better."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped


def brier_score(
    *, probs: Float[Array, "*n classes"], labels: Int[Array, "*n"]
) -> Float[Array, "*n"]:
    """`Σ_k (p_k - 1[k = label])²`, from 0 to 2."""
    return jnp.square(probs - jax.nn.one_hot(labels, probs.shape[-1])).sum(axis=-1)


def top_brier_score(
    *, confidence: Float[Array, "*n"], correct: Shaped[Array, "*n"]
) -> Float[Array, "*n"]:
    """`(confidence - correct)²`, the Brier score of DACA's and LitCab's tables."""
    return jnp.square(confidence - jnp.asarray(correct, float))


def negative_log_likelihood(
    *, logits: Float[Array, "*n classes"], labels: Int[Array, "*n"]
) -> Float[Array, "*n"]:
    """`-log p_label` in nats. A class that a row lacks has the logit `-inf`."""
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]
