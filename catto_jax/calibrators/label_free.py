"""A temperature without labels: estimate the model's accuracy, and make confidence match it.

A base model gives two estimates, and each errs upwards in its own blind spot. The share of rows on
which the two models agree is too high where they share their mistakes. The base model's mean
confidence is too high where it is the stronger model, or overconfident. We take the lower.
It is too low where the base model is the weaker one, or errs independently of the model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax.calibrators.scaling import Logits, Params, with_temperature
from catto_jax.calibrators.solvers import solve_temperature

# These decide only whether to warn. No fit depends on them.
_LEAST_KAPPA = 0.4  # Below it, Cohen's kappa is by convention less than moderate.
_MOST_AGREEMENT = 0.95
_MOST_EXCESS = 0.1


class _Signs(NamedTuple):
    agreement: Float[Array, ""]
    chance_agreement: Float[Array, ""]  # From each model's taste in positions alone.
    confidence: Float[Array, ""]
    reference_confidence: Float[Array, ""]


@jax.jit
def fit(logits: Logits, reference: Logits) -> Params:
    signs = _signs(logits, reference)
    accuracy = jnp.minimum(signs.agreement, signs.reference_confidence)
    return {"temperature": temperature_for(logits, accuracy)}


def temperature_for(logits: Logits, accuracy: Float[Array, ""]) -> Float[Array, ""]:
    """The one at which mean confidence equals this accuracy."""
    return solve_temperature(lambda tau: accuracy - _mean_confidence(with_temperature(logits, tau)))


def reference_warnings(logits: Logits, reference: Logits) -> list[str]:
    """Signs that a reference is unsuitable, for any of the methods that use one.

    No warning is no proof: without labels, a weaker reference can look like a harder task.
    """
    agreement, chance, confidence, theirs = map(float, _signs(logits, reference))
    found = []
    if agreement - chance <= _LEAST_KAPPA * (1 - chance):
        found.append(
            f"The models agree on {agreement:.0%} of the rows, where chance gives {chance:.0%}. "
            "One of them may be guessing; if it is the reference, confidence will come out too low."
        )
    elif agreement > _MOST_AGREEMENT:
        found.append(
            f"The models agree on {agreement:.0%} of the rows, so the reference adds little but "
            "its own confidence. The result is only as well calibrated as that."
        )
    if theirs > confidence:
        found.append(
            f"The reference is surer than the model ({theirs:.0%} against {confidence:.0%}), "
            "unlike most base models. Check that the two are not swapped."
        )
    elif theirs > agreement + _MOST_EXCESS:
        found.append(
            f"The reference's mean confidence is {theirs:.0%}, but the models agree on only "
            f"{agreement:.0%} of the rows. It is the stronger model, or overconfident itself."
        )
    return found


@jax.jit
def _signs(logits: Logits, reference: Logits) -> _Signs:
    ours, theirs = logits.argmax(axis=1), reference.argmax(axis=1)
    shares = [jnp.bincount(picks, length=logits.shape[1]) / len(picks) for picks in (ours, theirs)]
    return _Signs(
        agreement=jnp.mean(ours == theirs, dtype=float),
        chance_agreement=jnp.sum(shares[0] * shares[1]),
        confidence=_mean_confidence(logits),
        reference_confidence=_mean_confidence(reference),
    )


def _mean_confidence(logits: Logits) -> Float[Array, ""]:
    return jax.nn.softmax(logits).max(axis=1).mean()
