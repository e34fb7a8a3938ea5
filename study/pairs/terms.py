"""The study's own candidates, and its measures of learning, which every recipe shares."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import catto_jax as catto
from catto_jax import losses

PerPair = Float[Array, " pairs"]


def _reference_margin(pairs: catto.Pairs) -> PerPair:
    chosen, rejected = pairs.chosen, pairs.rejected
    return chosen.ref_logp / chosen.length - rejected.ref_logp / rejected.length


def _wins(pairs: catto.Pairs) -> PerPair:
    """By DPO's reward, whatever the loss. A sign has no gradient, so this trains nothing."""
    chosen, rejected = pairs.chosen, pairs.rejected
    return (1 + jnp.sign(chosen.logp - chosen.ref_logp - rejected.logp + rejected.ref_logp)) / 2


def won_agreed(pairs: catto.Pairs) -> PerPair:
    return _wins(pairs) * (_reference_margin(pairs) > 0)


def won_others(pairs: catto.Pairs) -> PerPair:
    return _wins(pairs) * (_reference_margin(pairs) <= 0)


def weighted_dpo(pairs: catto.Pairs) -> PerPair:
    """Agreement weights: a pair counts less, the more the reference already agrees with it."""
    chosen, rejected = pairs.chosen, pairs.rejected
    loss = losses.dpo_loss(
        chosen=chosen.logp,
        rejected=rejected.logp,
        ref_chosen=chosen.ref_logp,
        ref_rejected=rejected.ref_logp,
        beta=0.1,
    )
    return 2 * jax.nn.sigmoid(-5 * _reference_margin(pairs)) * loss


def mean_entropy(pairs: catto.Pairs) -> PerPair:
    """Holds each response's mean entropy, where the built-in term holds each token's."""
    sides = (pairs.chosen, pairs.rejected)
    return sum(side.mean(side.entropy - side.ref_entropy) ** 2 for side in sides) / 2


TERMS = [
    catto.Term("won_agreed", won_agreed),
    catto.Term("won_others", won_others),
    catto.Term("weighted_dpo", weighted_dpo, weight=0),
    catto.Term("mean_entropy", mean_entropy, weight=0),
]
