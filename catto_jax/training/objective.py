"""The objective, a weighted sum of DPO, a calibration term and SFT, from token statistics."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from catto_jax import losses
from catto_jax.inference.forward import response_sums
from catto_jax.models.head import TokenStats
from catto_jax.options import TrainOptions

PerToken = Float[Array, "rows targets"]
IsChosen = Bool[Array, "rows targets"]


def _none(stats: TokenStats, chosen: IsChosen) -> PerToken:
    return jnp.zeros_like(stats.target_logp)


def _catto(loss: Callable[..., Array], stats: TokenStats, chosen: IsChosen) -> PerToken:
    target, rival = jnp.exp(stats.target_logp), jnp.exp(stats.rival_logp)
    z = losses.correctness_surrogate(target_prob=target, rival_prob=rival)
    return loss(confidence=jnp.maximum(target, rival), correctness=jnp.where(chosen, z, 1 - z))


def _brier(stats: TokenStats, chosen: IsChosen) -> PerToken:
    score = losses.brier_loss(
        target_prob=jnp.exp(stats.target_logp), sum_squared_probs=stats.sum_squared_probs
    )
    return jnp.where(chosen, score, 0)


CALIBRATION_TERMS: dict[str, Callable[[TokenStats, IsChosen], PerToken]] = {
    "none": _none,
    "absolute": functools.partial(_catto, losses.absolute_calibration_loss),
    "expected": functools.partial(_catto, losses.expected_calibration_loss),
    "brier": _brier,
}


class Objective(NamedTuple):
    """The objective's settings. They are traced, so changing them compiles nothing."""

    beta: float
    calibration_weight: float
    term: int  # An index into CALIBRATION_TERMS.
    dpo_weight: float = 1.0
    sft_weight: float = 0.0
    sft_smoothing: float = 0.0

    @classmethod
    def named(cls, calibration: str, **weights: float) -> "Objective":
        return cls(term=list(CALIBRATION_TERMS).index(calibration), **weights)

    @classmethod
    def of(cls, options: TrainOptions) -> "Objective":
        weights = {name: float(getattr(options, name)) for name in cls._fields if name != "term"}
        return cls.named(options.calibration, **weights)


def pair_metrics(
    objective: Objective,
    stats: TokenStats,
    owners: Int[Array, "rows targets"],
    reference: Float[Array, "pairs 2"],
) -> dict[str, Float[Array, ""]]:
    """This batch's share of each logged mean, `loss` among them.

    Means run over all the pairs in `reference`, also those that are packed in other batches. So
    the shares of an update's batches add up to the same means however the pairs were packed.
    """

    def per_response(values: PerToken) -> Float[Array, "pairs 2"]:
        return response_sums(values, owners, reference.size).reshape(reference.shape)

    terms = list(CALIBRATION_TERMS.values())
    per_token = jax.lax.switch(objective.term, terms, stats, owners % 2 == 0)
    lengths = per_response(jnp.ones_like(per_token))
    calibration = (per_response(per_token) / jnp.maximum(lengths, 1)).sum(axis=1)

    smoothed = losses.smoothed_cross_entropy(
        target_logp=stats.target_logp, mean_logp=stats.mean_logp, smoothing=objective.sft_smoothing
    )
    sft = (per_response(smoothed) / jnp.maximum(lengths, 1))[:, 0]

    logps = per_response(stats.target_logp)
    dpo = losses.dpo_loss(
        chosen=logps[:, 0],
        rejected=logps[:, 1],
        ref_chosen=reference[:, 0],
        ref_rejected=reference[:, 1],
        beta=objective.beta,
    )
    rewards = objective.beta * (logps - reference)
    per_pair = {
        "loss": objective.dpo_weight * dpo
        + objective.calibration_weight * calibration
        + objective.sft_weight * sft,
        "dpo_loss": dpo,
        "calibration_loss": calibration,
        "sft_loss": sft,
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": rewards[:, 0] - rewards[:, 1],
        "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).astype(jnp.float32),
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    present = lengths[:, 0] > 0
    return {name: jnp.where(present, values, 0).mean() for name, values in per_pair.items()}
