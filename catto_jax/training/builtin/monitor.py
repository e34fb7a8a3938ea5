"""What a run of preference tuning logs: rewards, and confidence beside accuracy."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from catto_jax import losses
from catto_jax.training.builtin.symptoms import symptoms
from catto_jax.training.builtin.terms import Scalar, preference_name, simpo
from catto_jax.training.objective import Objective
from catto_jax.training.pairs import Pairs, PerPair, PerToken
from catto_jax.training.settings import TrainSettings
from catto_jax.training.terms import Term

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
_SIDES = ("calibration_chosen_loss", "calibration_rejected_loss")
_OF_TOKENS = ("confidence", "token_accuracy", "z")


def pair_figures(
    pairs: Pairs,
    in_answer: Bool[Array, "pairs tokens"],
    *,
    beta: Scalar,
    reference_free: Scalar,
    margin_scale: Scalar,
) -> dict[str, PerPair]:
    """The figures of tokens are over the chosen answer alone.

    The end of a turn is always right and sure, so counting it would hide half of a letter's gap.
    """

    def mean(values: PerToken) -> PerPair:
        return jnp.where(in_answer, values, 0).sum(1) / jnp.maximum(in_answer.sum(1), 1)

    won, lost = (
        beta * jnp.where(reference_free, side.logp / side.length, side.logp - side.ref_logp)
        for side in (pairs.chosen, pairs.rejected)
    )
    chosen = pairs.chosen
    z = losses.correctness_surrogate(
        target_prob=jnp.exp(chosen.token_logp),
        rival_prob=jnp.exp(chosen.rival_logp),
        scale=margin_scale,
    )
    rewards = won, lost, won - lost, (1 + jnp.sign(won - lost)) / 2
    return {
        **dict(zip(_REWARDS, rewards, strict=True)),
        "logps/chosen": chosen.logp,
        "logps/rejected": pairs.rejected.logp,
        **dict(zip(_OF_TOKENS, map(mean, (chosen.confidence, chosen.correct, z)), strict=True)),
    }


@dataclasses.dataclass
class PreferenceMonitor:
    """An `objective.Monitor`."""

    settings: TrainSettings

    @property
    def lead(self) -> str:
        return preference_name(self.settings)

    def figures(self, terms: Sequence[Term]) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(
            pair_figures,
            beta=self.settings.beta,
            reference_free=_is_reference_free(terms),
            margin_scale=self.settings.margin_scale,
        )

    def logged(self, objective: Objective, means: Mapping[str, float]) -> dict[str, float]:
        sides = [value for name, value in means.items() if name in _SIDES]
        has_rewards = objective.reads_reference or _is_reference_free(objective.terms)
        names = [*_REWARDS] if objective.reads_rejected and has_rewards else []
        names += (
            ["logps/chosen", "logps/rejected"] if objective.reads_rejected else ["logps/chosen"]
        )
        total = {"calibration_loss": sum(sides)} if sides else {}
        return total | {name: means[name] for name in (*names, *_OF_TOKENS)}

    def at_reference(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Every pair is a tie. The two are computed by different programs, which round apart."""
        is_reference_free = self.settings.loss_type == "simpo" and self.settings.dpo_weight
        if "rewards/accuracies" not in figures or is_reference_free:
            return figures
        return figures | {"rewards/accuracies": 0.5}

    def label(self, term: str) -> str:
        return f"{term} ({self.settings.calibration})" if f"{term}_loss" in _SIDES else term

    def warnings(self, history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        return symptoms(history, self.settings)


def _is_reference_free(terms: Sequence[Term]) -> bool:
    """Whether a reward is SimPO's, and not DPO's."""
    return any(term.function is simpo for term in terms)
