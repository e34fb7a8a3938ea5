"""The few numbers that are kept of each next token's distribution, and their gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logits = Float[Array, "*tokens vocab"]


class TokenStats(NamedTuple):
    """All that the losses need of the distribution over each next token."""

    target_logp: Float[Array, "*tokens"]
    rival_logp: Float[Array, "*tokens"]  # Of the likeliest token other than the target.
    sum_squared_probs: Float[Array, "*tokens"]
    mean_logp: Float[Array, "*tokens"]  # Over the vocabulary, for label smoothing.
    entropy: Float[Array, "*tokens"]
    kl: Float[Array, "*tokens"]  # KL(this ‖ the reference's), or 0 without a reference.
    imbalance: Float[Array, "*tokens"]  # `experts.imbalance`, or 0 in a model with none.


class Softmax(NamedTuple):
    """What the backward pass needs beside the logits and the statistics."""

    log_total: Float[Array, "*tokens"]
    rival: Int[Array, "*tokens"]
    reference_log_total: Float[Array, "*tokens"]


def summarize(
    logits: Logits, targets: Int[Array, "*tokens"], reference: Logits | None
) -> tuple[TokenStats, Softmax]:
    """The compiler leaves out those that nothing reads."""
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    target = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    others = jnp.where(ids == targets[..., None], -jnp.inf, logits)
    rival = others.max(axis=-1)
    # An argmax, written as the kind of reduction that every device does quickly.
    rival_id = jnp.where(others == rival[..., None], ids.astype(jnp.float32), 0).max(axis=-1)
    top = jnp.maximum(target, rival)
    weights = _exp(shifted := logits - top[..., None])
    total = weights.sum(axis=-1)
    squares = jnp.square(weights).sum(axis=-1) / jnp.square(total)
    entropy = jnp.log(total) - _weighted_sum(weights, shifted) / total
    log_total = reference_log_total = top + jnp.log(total)
    kl = jnp.zeros_like(top)
    if reference is not None:
        reference_top = reference.max(axis=-1)
        behind = reference - reference_top[..., None]
        reference_total = _exp(behind).sum(axis=-1)
        kl = _weighted_sum(weights, shifted - behind) / total + jnp.log(reference_total / total)
        reference_log_total = reference_top + jnp.log(reference_total)
    target, rival, mean = (x - top - jnp.log(total) for x in (target, rival, logits.mean(axis=-1)))
    stats = TokenStats(target, rival, squares, mean, entropy, kl, jnp.zeros_like(top))
    return stats, Softmax(log_total, rival_id.astype(jnp.int32), reference_log_total)


def pull_back(
    logits: Logits,
    reference: Logits | None,
    targets: Int[Array, "*tokens"],
    summary: tuple[TokenStats, Softmax],
    slopes: dict[str, Float[Array, "*tokens"]],
) -> Logits:
    """The gradient of the logits, in one pass. `slopes` has those of the statistics that are read.

    With respect to logit v, log p_k has the slope 1[v = k] - p_v, and Σp² has 2 p_v (p_v - Σp²).
    The entropy H has -p_v (log p_v + H), and the KL has p_v (log p_v - log q_v - KL).
    """
    targets, (stats, softmax), d = jax.tree.map(lambda x: x[..., None], (targets, summary, slopes))
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    probs = _exp(logps := logits - softmax.log_total)
    own = {
        "target_logp": ids == targets,
        "rival_logp": ids == softmax.rival,
        "mean_logp": 1 / logits.shape[-1],
    }
    of_probs = dict.fromkeys(own, -1) | {
        "sum_squared_probs": 2 * (probs - stats.sum_squared_probs),
        "entropy": -logps - stats.entropy,
        "kl": 0
        if reference is None
        else logps - reference + softmax.reference_log_total - stats.kl,
    }
    spread = probs * sum(slope * of_probs[name] for name, slope in d.items())
    return spread + sum(d[name] * own[name] for name in own if name in d)


def _weighted_sum(weights: Logits, values: Logits) -> Float[Array, "*tokens"]:
    """Without the `where`, XLA on a CPU picks a kernel that takes longer than the logits did."""
    return jnp.where(weights > 0, weights * values, 0).sum(axis=-1)


def _exp(x: Array) -> Array:
    """Zero where no float32 sum could notice: subnormal numbers are slow on a CPU."""
    return jnp.where(x > -40, jnp.exp(x), 0)
