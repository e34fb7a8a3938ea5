"""What a run of preference tuning logs: rewards, and its confidence beside the reference's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from catto_jax import losses
from catto_jax.reports.columns import AGREED, DISAGREED, PREFERENCE
from catto_jax.training.builtin.symptoms import symptoms
from catto_jax.training.builtin.terms import Scalar, preference_name, simpo
from catto_jax.training.objective import Objective
from catto_jax.training.pairs import Pairs, PerPair, PerToken
from catto_jax.training.settings import TrainSettings
from catto_jax.training.terms import Term

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", PREFERENCE)
_SIDES = ("calibration_chosen_loss", "calibration_rejected_loss")
_OF_TOKENS = ("confidence", "token_accuracy", "entropy", "z")
_OF_REFERENCE = ("ref_confidence", "ref_token_accuracy", "ref_entropy")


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
    of_tokens = chosen.confidence, chosen.correct, chosen.entropy, z
    of_reference = chosen.ref_confidence, chosen.ref_correct, chosen.ref_entropy
    agreed = chosen.ref_logp / chosen.length > pairs.rejected.ref_logp / pairs.rejected.length
    return {
        **dict(zip(_REWARDS, rewards, strict=True)),
        "logps/chosen": chosen.logp,
        "logps/rejected": pairs.rejected.logp,
        **dict(zip(_OF_TOKENS, map(mean, of_tokens), strict=True)),
        **dict(zip(_OF_REFERENCE, map(mean, of_reference), strict=True)),
        AGREED: agreed,
        "disagreed": ~agreed,
        "disagreed_wins": ~agreed * rewards[-1],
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
        names += _OF_TOKENS
        if objective.reads_reference:
            names += [*_OF_REFERENCE, *[AGREED] * objective.reads_rejected]
        total = {"calibration_loss": sum(sides)} if sides else {}
        return total | {name: means[name] for name in names}

    def held_out(self, objective: Objective, means: Mapping[str, float]) -> dict[str, float]:
        """Sharpening alone wins the agreed pairs, so the others get a figure of their own."""
        logged = self.logged(objective, means)
        found = {k: v for k, v in logged.items() if k.endswith(("_loss", "accuracies", "margins"))}
        if PREFERENCE in found and means["disagreed"]:
            found[DISAGREED] = means["disagreed_wins"] / means["disagreed"]
        return found | ({AGREED: means[AGREED]} if objective.reads_rejected else {})

    def at_reference(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Every pair is a tie. The two are computed by different programs, which round apart."""
        is_reference_free = self.settings.loss_type == "simpo" and self.settings.dpo_weight
        tied = () if is_reference_free else (PREFERENCE, DISAGREED)
        return figures | {name: 0.5 for name in tied if name in figures}

    def label(self, term: str) -> str:
        return f"{term} ({self.settings.calibration})" if f"{term}_loss" in _SIDES else term

    def warnings(self, history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        return symptoms(history, self.settings)


def _is_reference_free(terms: Sequence[Term]) -> bool:
    """Whether a reward is SimPO's, and not DPO's."""
    return any(term.function is simpo for term in terms)
