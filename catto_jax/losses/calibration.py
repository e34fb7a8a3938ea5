"""Per-token calibration terms.

They take a few statistics of the next-token distribution, so no caller has to hold its logits.
docs/methods.md says which formulas are the CATTO paper's and which are ours.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def correctness_surrogate(
    *, target_prob: Float[Array, "*tokens"], rival_prob: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """CATTO's smooth stand-in for "the top token is right": `z = sigmoid(p_y - max_{v≠y} p_v)`.

    The margin lies in [-1, 1], so `z` lies in [0.27, 0.73]. The gradient flows through it.

    Args:
        target_prob: The probability of the token that came next.
        rival_prob: The largest probability among all other tokens.
    """
    return jax.nn.sigmoid(target_prob - rival_prob)


def absolute_calibration_loss(
    *, confidence: Float[Array, "*tokens"], correctness: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """CATTO's term `|c - t|`.

    Args:
        confidence: `c`, the largest probability over the vocabulary.
        correctness: `t`, the surrogate `z` on a chosen response and `1 - z` on a rejected one.
    """
    return jnp.abs(confidence - correctness)


def expected_calibration_loss(
    *, confidence: Float[Array, "*tokens"], correctness: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """`t(1 - c) + (1 - t)c`: the mean of `|c - outcome|` for an outcome that is 1 with chance `t`.

    The arguments are those of `absolute_calibration_loss`.
    """
    return correctness * (1 - confidence) + (1 - correctness) * confidence


def brier_loss(
    *, target_prob: Float[Array, "*tokens"], sum_squared_probs: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """The Brier score `Σ_v (p_v - 1[v = y])²`, a proper scoring rule, as `Σ_v p_v² - 2p_y + 1`.

    Args:
        target_prob: The probability of the right class.
        sum_squared_probs: The sum over all classes of the squared probability.
    """
    return sum_squared_probs - 2 * target_prob + 1


def smoothed_cross_entropy(
    *,
    target_logp: Float[Array, "*tokens"],
    mean_logp: Float[Array, "*tokens"],
    smoothing: float | Float[Array, ""],
) -> Float[Array, "*tokens"]:
    """Cross-entropy with a label of which a share `smoothing` is spread over the vocabulary."""
    return -(1 - smoothing) * target_logp - smoothing * mean_logp
