"""The objective: a weighted sum of named terms, each a function that gives a value a pair."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax import losses
from catto_jax.metrics.binned import bin_index
from catto_jax.options import TrainOptions
from catto_jax.training.observations import Observations, PerToken

PerPair = Float[Array, " pairs"]


class Objective(NamedTuple):
    """The objective's settings. They are traced, so changing them compiles nothing."""

    weights: dict[str, float]  # By the names in TERMS.
    calibration: int  # An index into CALIBRATION_TERMS.
    beta: float
    margin_scale: float
    sft_smoothing: float
    stop_surrogate_gradient: bool
    answer_tokens_only: bool

    @classmethod
    def of(cls, options: TrainOptions, **weights: float) -> "Objective":
        """A term that is not named has the weight 0."""
        return cls(
            {name: float(weight) for name, weight in (dict.fromkeys(TERMS, 0.0) | weights).items()},
            list(CALIBRATION_TERMS).index(options.calibration),
            float(options.beta),
            float(options.margin_scale),
            float(options.sft_smoothing),
            options.stop_surrogate_gradient,
            options.answer_tokens_only,
        )


def _none(objective: Objective, seen: Observations) -> PerToken:
    return jnp.zeros_like(seen.stats.target_logp)


def _catto(loss: Callable[..., Array], objective: Objective, seen: Observations) -> PerToken:
    target, rival = jnp.exp(seen.stats.target_logp), jnp.exp(seen.stats.rival_logp)
    z = losses.correctness_surrogate(
        target_prob=target, rival_prob=rival, scale=objective.margin_scale
    )
    z = jnp.where(objective.stop_surrogate_gradient, jax.lax.stop_gradient(z), z)
    return loss(confidence=jnp.maximum(target, rival), correctness=jnp.where(seen.chosen, z, 1 - z))


def _brier(objective: Objective, seen: Observations) -> PerToken:
    target, squares = jnp.exp(seen.stats.target_logp), seen.stats.sum_squared_probs
    return jnp.where(
        seen.chosen, losses.brier_loss(target_prob=target, sum_squared_probs=squares), 0
    )


def _bce(objective: Objective, seen: Observations) -> PerToken:
    target, rival = seen.stats.target_logp, seen.stats.rival_logp
    return jnp.where(seen.chosen, losses.bce_loss(target_logp=target, rival_logp=rival), 0)


CALIBRATION_TERMS: dict[str, Callable[[Objective, Observations], PerToken]] = {
    "none": _none,
    "absolute": functools.partial(_catto, losses.absolute_calibration_loss),
    "expected": functools.partial(_catto, losses.expected_calibration_loss),
    "brier": _brier,
    "bce": _bce,
}


def _dpo(objective: Objective, seen: Observations) -> PerPair:
    logps, reference = seen.sums(seen.stats.target_logp), seen.pairs.reference
    return losses.dpo_loss(
        chosen=logps[:, 0],
        rejected=logps[:, 1],
        ref_chosen=reference[:, 0],
        ref_rejected=reference[:, 1],
        beta=objective.beta,
    )


def _calibration(side: int, objective: Objective, seen: Observations) -> PerPair:
    terms = list(CALIBRATION_TERMS.values())
    return seen.means(jax.lax.switch(objective.calibration, terms, objective, seen))[:, side]


def _sft(objective: Objective, seen: Observations) -> PerPair:
    stats, smoothing = seen.stats, objective.sft_smoothing
    loss = losses.smoothed_cross_entropy(
        target_logp=stats.target_logp, mean_logp=stats.mean_logp, smoothing=smoothing
    )
    return seen.means(loss)[:, 0]


def _kl(objective: Objective, seen: Observations) -> PerPair:
    loss = losses.kl_penalty(logp=seen.stats.target_logp, ref_logp=seen.reference_logp)
    return seen.means(loss)[:, 0]


def _rcft(objective: Objective, seen: Observations) -> PerPair:
    probs, options, accuracies = seen.option_probs, seen.pairs.options, seen.pairs.bin_accuracies
    if probs is None or options is None or accuracies is None:
        return jnp.zeros(len(seen.pairs.reference))
    accuracy = accuracies[bin_index(probs.max(axis=1), len(accuracies))]
    return losses.rcft_loss(probs=probs, bin_accuracy=accuracy, where=options >= 0)


TERMS: dict[str, Callable[[Objective, Observations], PerPair]] = {
    "dpo": _dpo,
    "calibration_chosen": functools.partial(_calibration, 0),
    "calibration_rejected": functools.partial(_calibration, 1),
    "sft": _sft,
    "kl": _kl,
    "rcft": _rcft,
}


def pair_metrics(objective: Objective, seen: Observations) -> dict[str, Float[Array, ""]]:
    """This batch's share of each logged mean, `loss` among them.

    Means run over all the update's pairs, also those that are packed in other batches. So the
    shares of an update's batches add up to the same means however the pairs were packed.
    """
    terms = {name: term(objective, seen) for name, term in TERMS.items()}
    logps = seen.sums(seen.stats.target_logp)
    rewards = objective.beta * (logps - seen.pairs.reference)
    per_pair = {
        "loss": sum(objective.weights[name] * values for name, values in terms.items()),
        **{f"{name}_loss": values for name, values in terms.items()},
        "calibration_loss": terms["calibration_chosen"] + terms["calibration_rejected"],
        "rewards/chosen": rewards[:, 0],
        "rewards/rejected": rewards[:, 1],
        "rewards/margins": rewards[:, 0] - rewards[:, 1],
        "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).astype(jnp.float32),
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    present = seen.sums(jnp.ones_like(seen.stats.target_logp))[:, 0] > 0
    return {name: jnp.where(present, values, 0).mean() for name, values in per_pair.items()}
