"""A temperature without labels: estimate the model's accuracy, and make confidence match it.

A calibrated base model's mean confidence is its accuracy. We add the lead that the model has when
the two are pooled. The sum is too high where the base model is the stronger one, or overconfident,
and then it passes the share of rows on which the two agree. But it also passes that share where
they merely err on different rows. So we keep a part of that excess: the more, the less sure of
itself the base model is beside the model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax.calibrators.confidence import LOG_OF_ZERO
from catto_jax.calibrators.method import FitInputs, Logits, Params
from catto_jax.calibrators.scaling import Temperature, with_temperature
from catto_jax.calibrators.solvers import solve_temperature

_ROUNDS = 4  # Of pooling. Each about halves what the lead has left to move.

# These decide only whether to warn. No fit depends on them.
_LEAST_KAPPA = 0.4  # Below it, Cohen's kappa is by convention less than moderate.
_MOST_AGREEMENT = 0.95
_MOST_EXCESS = 0.1


class _Signs(NamedTuple):
    agreement: Float[Array, ""]
    chance_agreement: Float[Array, ""]  # From each model's taste in positions alone.
    confidence: Float[Array, ""]
    reference_confidence: Float[Array, ""]


class LabelFree(Temperature):
    def __init__(self) -> None:
        super().__init__("agreeing reference")

    def fit(self, rows: FitInputs) -> Params:
        return _fit(rows.values, rows.reference)


@jax.jit
def _fit(logits: Logits, reference: Logits) -> Params:
    signs = _signs(logits, reference)
    agreement, theirs = signs.agreement, signs.reference_confidence
    ours = theirs + _lead(logits, reference, jnp.minimum(agreement, theirs))
    trust = (signs.confidence - theirs) / jnp.maximum(signs.confidence - agreement, 1e-6)
    accuracy = ours - (1 - trust.clip(0, 1)) * jnp.maximum(ours - agreement, 0)
    return {"temperature": temperature_for(logits, accuracy)}


def temperature_for(logits: Logits, accuracy: Float[Array, ""]) -> Float[Array, ""]:
    """The one at which mean confidence equals this accuracy."""
    return solve_temperature(lambda tau: accuracy - mean_confidence(with_temperature(logits, tau)))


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
        confidence=mean_confidence(logits),
        reference_confidence=mean_confidence(reference),
    )


def _lead(logits: Logits, reference: Logits, level: Float[Array, ""]) -> Float[Array, ""]:
    """How much more often the model is right, if the reference's accuracy is `level`.

    The judge is the sum of their logits, each scaled to its own accuracy. So the lead goes to the
    one that is surer where they differ.
    """
    picks = jnp.stack([logits.argmax(axis=1), reference.argmax(axis=1)], axis=1)
    theirs = jax.nn.log_softmax(with_temperature(reference, temperature_for(reference, level)))

    def again(_: Array, lead: Array) -> Array:
        ours = with_temperature(logits, temperature_for(logits, level + lead))
        pooled = ours + jnp.maximum(theirs, LOG_OF_ZERO)

        def right(tau: Array) -> Float[Array, "2"]:
            probs = jax.nn.softmax(with_temperature(pooled, tau))
            return jnp.take_along_axis(probs, picks, axis=1).mean(axis=0)

        accuracies = right(solve_temperature(lambda tau: level - right(tau)[1]))
        return accuracies[0] - accuracies[1]

    return jax.lax.fori_loop(0, _ROUNDS, again, jnp.zeros_like(level))


def mean_confidence(logits: Logits) -> Float[Array, ""]:
    return jax.nn.softmax(logits).max(axis=1).mean()
