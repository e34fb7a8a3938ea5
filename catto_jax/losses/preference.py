"""Losses on a pair of responses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

PerPair = Float[Array, "*batch"]
Scalar = float | Float[Array, ""]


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
    margin = _log_ratio(chosen, ref_chosen) - _log_ratio(rejected, ref_rejected)
    return jax.nn.softplus(-beta * margin)


def ipo_loss(
    *,
    chosen: PerPair,
    rejected: PerPair,
    ref_chosen: PerPair,
    ref_rejected: PerPair,
    beta: Scalar,
) -> PerPair:
    """IPO's `(margin - 1 / (2 beta))²` (Azar et al., 2023). The arguments are `dpo_loss`'s.

    TRL gives it each log-probability as a mean over the response's tokens, and not as a sum.
    """
    margin = _log_ratio(chosen, ref_chosen) - _log_ratio(rejected, ref_rejected)
    return jnp.square(margin - 1 / (2 * beta))


def hinge_loss(
    *,
    chosen: PerPair,
    rejected: PerPair,
    ref_chosen: PerPair,
    ref_rejected: PerPair,
    beta: Scalar,
) -> PerPair:
    """`max(0, 1 - beta * margin)` (Liu et al., 2023). The arguments are `dpo_loss`'s."""
    margin = _log_ratio(chosen, ref_chosen) - _log_ratio(rejected, ref_rejected)
    return jax.nn.relu(1 - beta * margin)


def robust_dpo_loss(
    *,
    chosen: PerPair,
    rejected: PerPair,
    ref_chosen: PerPair,
    ref_rejected: PerPair,
    beta: Scalar,
    label_smoothing: Scalar,
) -> PerPair:
    """DPO without the bias of noisy labels (Chowdhury et al., 2024).

    If a share `label_smoothing` of the pairs, below a half, is the wrong way round, the expected
    loss is DPO's on clean pairs. The other arguments are `dpo_loss`'s.
    """
    margin = _log_ratio(chosen, ref_chosen) - _log_ratio(rejected, ref_rejected)
    as_given, flipped = jax.nn.softplus(-beta * margin), jax.nn.softplus(beta * margin)
    noise = label_smoothing
    return ((1 - noise) * as_given - noise * flipped) / (1 - 2 * noise)


def apo_zero_loss(
    *,
    chosen: PerPair,
    rejected: PerPair,
    ref_chosen: PerPair,
    ref_rejected: PerPair,
    beta: Scalar,
) -> PerPair:
    """APO-zero (D'Oosterlinck et al., 2024). The arguments are `dpo_loss`'s.

    It raises the chosen response above the reference and lowers the rejected one below it, each
    by itself: `sigmoid(-beta * chosen's log-ratio) + sigmoid(beta * rejected's log-ratio)`.
    """
    raised, lowered = _log_ratio(chosen, ref_chosen), -_log_ratio(rejected, ref_rejected)
    return jax.nn.sigmoid(-beta * raised) + jax.nn.sigmoid(-beta * lowered)


def simpo_loss(
    *,
    chosen: PerPair,
    rejected: PerPair,
    beta: Scalar,
    gamma: Scalar,
    label_smoothing: Scalar = 0.0,
) -> PerPair:
    """SimPO's `-log sigmoid(beta * (chosen - rejected) - gamma)` (Meng et al., 2024).

    Args:
        chosen: The policy's log-probability of the chosen response, as a mean over its tokens.
        rejected: The same for the rejected response.
        beta: Scales a mean log-probability to a reward.
        gamma: The margin that the rewards should have.
        label_smoothing: The share of the label that goes to the rejected response.
    """
    lead = beta * (chosen - rejected) - gamma
    return (1 - label_smoothing) * jax.nn.softplus(-lead) + label_smoothing * jax.nn.softplus(lead)


def _log_ratio(logp: PerPair, ref_logp: PerPair) -> PerPair:
    return logp - jax.lax.stop_gradient(ref_logp)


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
