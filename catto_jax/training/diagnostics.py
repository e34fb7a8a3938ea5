"""Figures that show why a term helps or hurts: confidence beside accuracy, and who pulls where."""

from collections.abc import Mapping
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from catto_jax import losses
from catto_jax.training.pairs import PerToken, Responses

TOKEN_FIGURES = ("confidence", "token_accuracy", "z")


class NormOfSum(Protocol):
    def __call__(self, weights: Mapping[str, float], *, anew: bool) -> float:
        """Adds the gradient of the terms so weighted to the sum so far, and gives its norm."""


def token_figures(
    chosen: Responses,
    answers: Int[Array, "pairs 2"],
    present: Bool[Array, " pairs"],
    margin_scale: float,
) -> dict[str, Float[Array, ""]]:
    """This batch's share of each mean, over the span of each chosen response that `answers` gives.

    The end of a turn is always right and sure, so counting it would hide half of a letter's gap.
    """
    place = jnp.arange(chosen.mask.shape[1])[None]
    counted = chosen.mask & (answers[:, :1] <= place) & (place < answers[:, 1:]) & present[:, None]

    def share(values: PerToken) -> Float[Array, ""]:
        return (jnp.where(counted, values, 0).sum(1) / jnp.maximum(counted.sum(1), 1)).mean()

    z = losses.correctness_surrogate(
        target_prob=jnp.exp(chosen.token_logp),
        rival_prob=jnp.exp(chosen.rival_logp),
        scale=margin_scale,
    )
    return dict(zip(TOKEN_FIGURES, map(share, (chosen.confidence, chosen.correct, z)), strict=True))


def gradient_figures(
    norm_of_sum: NormOfSum, weights: Mapping[str, float], preference: str
) -> dict[str, float]:
    """The norm of each weighted term's gradient, and its cosine with the preference term's.

    A second gradient might not fit the devices, so the cosines come from norms alone: two vectors
    of length `n` whose sum has the length `s` have the cosine `s² / 2n² - 1`.
    """
    found, lead = {}, 0.0
    for name in sorted(weights, key=lambda name: name != preference):
        found[f"grad_norms/{name}"] = norm = norm_of_sum({name: weights[name]}, anew=True)
        if name == preference:
            lead = norm
        elif lead and norm:
            both = norm_of_sum({preference: weights[preference] * norm / lead}, anew=False)
            found[f"grad_cosines/{name}"] = min((both / norm) ** 2 / 2 - 1, 1.0)
    return found
