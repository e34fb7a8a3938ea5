"""The terms that settings ask for. Each is written as a user would write one."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax import losses
from catto_jax.training.pairs import Pairs, PerPair
from catto_jax.training.settings import TrainSettings
from catto_jax.training.terms import Term, Weight

Scalar = Float[Array, ""]
Share = Callable[[int], float]  # Of a weight, after so many updates.


def _against_reference(loss: Callable[..., Array], pairs: Pairs, **settings: Scalar) -> PerPair:
    chosen, rejected = pairs.chosen, pairs.rejected
    return loss(
        chosen=chosen.logp,
        rejected=rejected.logp,
        ref_chosen=chosen.ref_logp,
        ref_rejected=rejected.ref_logp,
        **settings,
    )


def _per_token(loss: Callable[..., Array], pairs: Pairs, beta: Scalar) -> PerPair:
    chosen, rejected = pairs.chosen, pairs.rejected
    return loss(
        chosen=chosen.logp / chosen.length,
        rejected=rejected.logp / rejected.length,
        ref_chosen=chosen.ref_logp / chosen.length,
        ref_rejected=rejected.ref_logp / rejected.length,
        beta=beta,
    )


def simpo(pairs: Pairs, **settings: Scalar) -> PerPair:
    chosen, rejected = (side.logp / side.length for side in (pairs.chosen, pairs.rejected))
    return losses.simpo_loss(chosen=chosen, rejected=rejected, **settings)


def _catto(
    loss: Callable[..., Array], side: str, pairs: Pairs, margin_scale: Scalar, stop_gradient: Scalar
) -> PerPair:
    response = getattr(pairs, side)
    z = losses.correctness_surrogate(
        target_prob=jnp.exp(response.token_logp),
        rival_prob=jnp.exp(response.rival_logp),
        scale=margin_scale,
    )
    z = jnp.where(stop_gradient, jax.lax.stop_gradient(z), z)
    correctness = z if side == "chosen" else 1 - z
    return response.mean(loss(confidence=response.confidence, correctness=correctness))


def brier(pairs: Pairs) -> PerPair:
    target, squares = jnp.exp(pairs.chosen.token_logp), pairs.chosen.sum_squared_probs
    return pairs.chosen.mean(losses.brier_loss(target_prob=target, sum_squared_probs=squares))


def bce(pairs: Pairs) -> PerPair:
    chosen = pairs.chosen
    return chosen.mean(losses.bce_loss(target_logp=chosen.token_logp, rival_logp=chosen.rival_logp))


def sft(pairs: Pairs, smoothing: Scalar, by_response: Scalar | float = 0.0) -> PerPair:
    chosen = pairs.chosen
    entropies = losses.smoothed_cross_entropy(
        target_logp=chosen.token_logp, mean_logp=chosen.mean_logp, smoothing=smoothing
    )
    return jnp.where(by_response, chosen.mean(entropies), chosen.token_mean(entropies))


def kl(pairs: Pairs) -> PerPair:
    chosen = pairs.chosen
    return chosen.mean(losses.kl_penalty(logp=chosen.token_logp, ref_logp=chosen.ref_token_logp))


def exact_kl(pairs: Pairs) -> PerPair:
    chosen, rejected = (side.mean(side.kl) for side in (pairs.chosen, pairs.rejected))
    return (chosen + rejected) / 2


def held_entropy(pairs: Pairs) -> PerPair:
    chosen, rejected = (
        side.mean((side.entropy - side.ref_entropy) ** 2) for side in (pairs.chosen, pairs.rejected)
    )
    return (chosen + rejected) / 2


def router_balance(pairs: Pairs) -> PerPair:
    last = pairs.chosen.mask.sum(axis=1, keepdims=True) - 1
    return jnp.take_along_axis(pairs.chosen.imbalance, last, axis=1)[:, 0]


_PREFERENCES: dict[str, Callable[..., PerPair]] = {
    "sigmoid": functools.partial(_against_reference, losses.dpo_loss),
    "ipo": functools.partial(_per_token, losses.ipo_loss),
    "hinge": functools.partial(_against_reference, losses.hinge_loss),
    "robust": functools.partial(_against_reference, losses.robust_dpo_loss),
    "sigmoid_norm": functools.partial(_per_token, losses.dpo_loss),
    "apo_zero": functools.partial(_against_reference, losses.apo_zero_loss),
    "simpo": simpo,
}
_OF_BOTH_SIDES = {
    "absolute": losses.absolute_calibration_loss,
    "expected": losses.expected_calibration_loss,
}
_OF_THE_CHOSEN = {"brier": brier, "bce": bce}


def standard_terms(settings: TrainSettings, ramp: Share, fade: Share) -> list[Term]:
    """With those of weight 0. `ramp` is λ's schedule, and `fade` the preference term's."""
    of_sft = {"smoothing": settings.sft_smoothing, "by_response": settings.sft_mean == "responses"}
    return [
        _preference_term(settings, fade),
        *_calibration_terms(settings, ramp),
        Term("sft", sft, settings.sft_weight, of_sft),
        Term("kl", kl, settings.kl_weight),
        Term("exact_kl", exact_kl, settings.exact_kl_weight),
        Term("held_entropy", held_entropy, settings.held_entropy_weight),
        Term("router_balance", router_balance, settings.router_balance_weight),
    ]


def preference_name(settings: TrainSettings) -> str:
    return "dpo" if settings.loss_type == "sigmoid" else settings.loss_type


def _preference_term(settings: TrainSettings, fade: Share) -> Term:
    kind, own = settings.loss_type, {"beta": settings.beta}
    if kind in ("robust", "simpo"):
        own["label_smoothing"] = settings.label_smoothing
    if kind == "simpo":
        own["gamma"] = settings.simpo_gamma
    weight = _scheduled(settings.dpo_weight, fade)
    return Term(preference_name(settings), _PREFERENCES[kind], weight, own)


def _scheduled(most: float, share: Share) -> Weight:
    return (lambda done: most * share(done)) if most else 0.0


def _calibration_terms(settings: TrainSettings, ramp: Share) -> list[Term]:
    def term(side: str, function: Callable[..., PerPair], **own: float) -> Term:
        most = settings.calibration_weight * getattr(settings, f"calibration_{side}_weight")
        return Term(f"calibration_{side}", function, _scheduled(most, ramp), own)

    if settings.calibration == "none":
        return []
    if settings.calibration in _OF_THE_CHOSEN:
        return [term("chosen", _OF_THE_CHOSEN[settings.calibration])]
    return [
        term(
            side,
            functools.partial(_catto, _OF_BOTH_SIDES[settings.calibration], side),
            margin_scale=settings.margin_scale,
            stop_gradient=float(settings.stop_surrogate_gradient),
        )
        for side in ("chosen", "rejected")
    ]
