"""Per-token calibration terms.

They take a few statistics of the next-token distribution, so no caller has to hold its logits.
docs/methods.md says how each formula is known, and which are ours.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def correctness_surrogate(
    *,
    target_prob: Float[Array, "*tokens"],
    rival_prob: Float[Array, "*tokens"],
    scale: float | Float[Array, ""] = 1.0,
) -> Float[Array, "*tokens"]:
    """CATTO's smooth stand-in for "the top token is right": `z = sigmoid(p_y - max_{v≠y} p_v)`.

    The margin lies in [-1, 1], so `z` lies in [0.27, 0.73]. The gradient flows through it.

    Args:
        target_prob: The probability of the token that came next.
        rival_prob: The largest probability among all other tokens.
        scale: Multiplies the margin, which widens that range. That is our own addition.
    """
    return jax.nn.sigmoid(scale * (target_prob - rival_prob))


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


def bce_loss(
    *, target_logp: Float[Array, "*tokens"], rival_logp: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """Binary cross-entropy between the top probability and whether the top token is the target.

    Where a wrong top token's probability rounds to 1, the target's stands in for all the rest.
    """
    rest = -jnp.expm1(rival_logp)
    of_rest = jnp.where(rest > 1e-6, jnp.log(jnp.maximum(rest, 1e-6)), target_logp)
    return -jnp.where(target_logp > rival_logp, target_logp, of_rest)


def rcft_loss(
    *,
    probs: Float[Array, "*n options"],
    bin_accuracy: Float[Array, "*n"],
    where: Bool[Array, "*n options"],
) -> Float[Array, "*n"]:
    """RCFT's `‖p - q‖²` (Xiao et al., 2025). The target `q` is constant in the gradient.

    `q` gives the top option the accuracy of its confidence bin, and shares out the rest in the
    order of `p`.

    Args:
        probs: `p`, over a question's options.
        bin_accuracy: How often the top option is right among questions of like confidence.
        where: The options that a question has.
    """
    p, accuracy = jax.lax.stop_gradient((probs, bin_accuracy[..., None]))
    others = where & (jax.nn.one_hot(p.argmax(axis=-1), p.shape[-1]) == 0)
    second = jnp.where(others, p, 0).max(axis=-1, keepdims=True)
    # An accuracy of 1 leaves nothing to share, and a second probability of 0 nothing to order.
    sharpness = jnp.log(3) / jnp.maximum(second * (1 - accuracy), 1e-30)
    shares = jnp.where(others, jnp.tanh(sharpness * p) + 1, 0)
    rest = (1 - accuracy) * shares / jnp.maximum(shares.sum(axis=-1, keepdims=True), 1)
    return jnp.where(where, jnp.square(probs - jnp.where(others, rest, accuracy)), 0).sum(axis=-1)


def smoothed_cross_entropy(
    *,
    target_logp: Float[Array, "*tokens"],
    mean_logp: Float[Array, "*tokens"],
    smoothing: float | Float[Array, ""],
) -> Float[Array, "*tokens"]:
    """Cross-entropy with a label of which a share `smoothing` is spread over the vocabulary."""
    return -(1 - smoothing) * target_logp - smoothing * mean_logp
