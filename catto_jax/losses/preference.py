"""Losses on a pair of responses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def dpo_loss(
    *,
    chosen: Float[Array, "*batch"],
    rejected: Float[Array, "*batch"],
    ref_chosen: Float[Array, "*batch"],
    ref_rejected: Float[Array, "*batch"],
    beta: float | Float[Array, ""],
) -> Float[Array, "*batch"]:
    """Direct preference optimisation (Rafailov et al., 2023), in nats a pair.

    The loss is `-log sigmoid(beta * margin)`. The margin is how much more the policy has raised
    the chosen response's log-probability above the reference's than the rejected one's.

    Args:
        chosen: log p(chosen | prompt) under the policy, summed over the response's tokens.
        rejected: The same for the rejected response.
        ref_chosen: `chosen` under the reference model, held fixed in the gradient.
        ref_rejected: `rejected` under the reference model, held fixed in the gradient.
        beta: How strongly the policy is tied to the reference.
    """
    ref_chosen, ref_rejected = jax.lax.stop_gradient((ref_chosen, ref_rejected))
    margin = (chosen - ref_chosen) - (rejected - ref_rejected)
    return jax.nn.softplus(-beta * margin)


def kl_penalty(
    *, logp: Float[Array, "*tokens"], ref_logp: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """`r - 1 - log r` for `r = p_ref / p`: an estimate of KL, were the tokens drawn from `p`.

    Past `log r = 20` it goes on in a straight line, so that it stays finite.
    """
    log_ratio = jax.lax.stop_gradient(ref_logp) - logp
    bounded = jnp.minimum(log_ratio, 20.0)
    return jnp.expm1(bounded) + jnp.exp(bounded) * (log_ratio - bounded) - log_ratio


def margin_loss(
    *, right: Float[Array, "*batch"], wrong: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """LitCab's `max(0, 1 + wrong - right)` (Liu et al., 2024), on two answers' scores."""
    return jax.nn.relu(1 + wrong - right)
