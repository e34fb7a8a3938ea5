"""A temperature from a few labels and a reference, with its interval.

We take the right answer to be drawn from `softmax(sharpness × (share × ours + (1 - share) ×
theirs))`, a mix of the two models' logits. A mix says how accurate each model is, without labels.
The reference is roughly calibrated, so mixes in which its accuracy is near its confidence are the
likely ones, and the labels choose among those. The temperature then makes the model's mean
confidence equal its accuracy.

No mix need be true, so the posterior's own spread is too narrow. The interval rests on the labels
alone: it is the exact binomial one for the model's accuracy (Clopper and Pearson, 1934), and the
estimate is held inside it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc
from jaxtyping import Array, Float, Int

from catto_jax.calibrators.confidence import LOG_OF_ZERO
from catto_jax.calibrators.label_free import mean_confidence, temperature_for
from catto_jax.calibrators.method import FitInputs, Logits, Params
from catto_jax.calibrators.scaling import Temperature, with_temperature
from catto_jax.calibrators.solvers import solve_temperature

# The reference's accuracy less its mean confidence has a Cauchy prior with this quartile. Its
# heavy tails let the labels overrule a reference that is far off.
_QUARTILE = 0.03
_LEAST_SHARPNESS, _MOST_SHARPNESS = 0.01, 100.0
_CELLS, _ZOOMS = 24, 3  # Along each side of the grid, which closes in on the posterior.
_NEGLIGIBLE = 1e-5  # Of the posterior, in one line of the grid.
_TAIL = 0.025

Span = Float[Array, "2"]


class _Mix(NamedTuple):
    accuracy: Float[Array, "..."]
    reference_accuracy: Float[Array, "..."]
    log_likelihood: Float[Array, "..."]


class FewLabels(Temperature):
    ranks = {"temperature": 0, "temperature_low": 0, "temperature_high": 0}

    def __init__(self) -> None:
        self.needs_labels = self.needs_reference = self.needs_agreement = True

    def fit(self, rows: FitInputs) -> Params:
        return _fit(rows.values, rows.reference, rows.labels)


@jax.jit
def _fit(logits: Logits, reference: Logits, labels: Int[Array, " n"]) -> Params:
    """The posterior's median, and the ends of a 95% interval. A negative label is none."""
    ours, theirs = _in_margins(logits), _in_margins(reference)
    picks = jnp.stack([logits.argmax(axis=1), reference.argmax(axis=1), labels.clip(0)], axis=1)
    confidence = mean_confidence(reference)

    def mix(share: Array, log_sharpness: Array) -> _Mix:
        mixed = jnp.exp(log_sharpness) * (share * ours + (1 - share) * theirs)
        log_probs = jax.nn.log_softmax(jnp.where(jnp.isneginf(logits), -jnp.inf, mixed))
        picked = jnp.take_along_axis(log_probs, picks, axis=1)
        right = jnp.exp(picked).mean(axis=0)
        return _Mix(right[0], right[1], picked[:, 2].sum(where=labels >= 0))

    def zoom(spans: tuple[Span, Span], _: None) -> tuple[tuple[Span, Span], tuple[Array, Array]]:
        across, along = (jnp.linspace(low, high, _CELLS + 1) for low, high in spans)
        shares = _middles(across)
        grid = jax.lax.map(lambda share: jax.lax.map(lambda x: mix(share, x), along), shares)
        below = jnp.arctan((grid.reference_accuracy - confidence) / _QUARTILE)
        prior = jnp.abs(jnp.diff(below)) * (shares * (1 - shares))[:, None] + 1e-12
        posterior = jax.nn.softmax(jnp.log(prior) + _middles(grid.log_likelihood), axis=(0, 1))
        closer = _holding(across, posterior.sum(axis=1)), _holding(along, posterior.sum(axis=0))
        return closer, (_middles(grid.accuracy).ravel(), posterior.ravel())

    whole = jnp.array([0.0, 1.0]), jnp.log(jnp.array([_LEAST_SHARPNESS, _MOST_SHARPNESS]))
    accuracy, posterior = (each[-1] for each in jax.lax.scan(zoom, whole, length=_ZOOMS)[1])
    order = accuracy.argsort()
    reached = posterior[order].cumsum() - posterior[order] / 2
    median = temperature_for(logits, jnp.interp(0.5, reached, accuracy[order]))
    low, high = _interval(logits, labels)
    return {"temperature": median.clip(low, high), "temperature_low": low, "temperature_high": high}


def _interval(logits: Logits, labels: Int[Array, " n"]) -> tuple[Array, Array]:
    """The temperatures whose mean confidence the count of right answers does not rule out."""
    right = jnp.sum(logits.argmax(axis=1) == labels)
    wrong = jnp.sum(labels >= 0) - right

    def at_least(hits: Array, misses: Array, chance: Array) -> Array:
        return jnp.where(hits > 0, betainc(jnp.maximum(hits, 1), misses + 1, chance), 1)

    def accuracy(temperature: Array) -> Array:
        return mean_confidence(with_temperature(logits, temperature))

    low = solve_temperature(lambda tau: at_least(wrong, right, 1 - accuracy(tau)) - _TAIL)
    return low, solve_temperature(lambda tau: _TAIL - at_least(right, wrong, accuracy(tau)))


def _in_margins(logits: Logits) -> Logits:
    """In units of the top option's mean lead, so that half a share is an equal say."""
    shifted = jnp.maximum(logits - logits.max(axis=1, keepdims=True), LOG_OF_ZERO)
    return shifted / jnp.maximum(-jax.lax.top_k(shifted, 2)[0][:, 1].mean(), 1e-6)


def _middles(edges: Float[Array, "... edges"]) -> Float[Array, "... cells"]:
    return (edges[..., 1:] + edges[..., :-1]) / 2


def _holding(edges: Float[Array, " edges"], mass: Float[Array, " cells"]) -> Span:
    """The span of the cells that matter, and of one more on each side."""
    matters = mass > _NEGLIGIBLE
    ends = jnp.array([matters.argmax() - 1, _CELLS + 1 - matters[::-1].argmax()])
    return edges[ends.clip(0, _CELLS)]
