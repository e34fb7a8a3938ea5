"""Maps of one probability: that of the answer, which then stays the answer, or of one class."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from catto_jax.calibrators.method import Column, FitInputs, Logits, Method, Params
from catto_jax.calibrators.solvers import minimize, solve_temperature
from catto_jax.metrics.binned import bin_centres, bin_index, reliability

LOG_OF_ZERO = math.log(1e-12)  # Stands for a probability of 0, which no scaling could move.
_LEAD = 1e-4  # By which the answer stays ahead of the other classes.
_LEAST_SLOPE = 0.01
_EVIDENCE = 4.0  # Nats. By chance a free slope gains as much once in 200 fits.


def as_logits(confidence: Column) -> Float[Array, "n 2"]:
    """Class 0 is "wrong" and class 1 "right"."""
    return jnp.maximum(jnp.stack([jnp.log1p(-confidence), jnp.log(confidence)], 1), LOG_OF_ZERO)


class Platt(Method):
    ranks = {"slope": 0, "intercept": 0}
    keeps_order = True
    takes = "probability"
    numpy_code = (
        "odds = max(raw, 1e-12) / max(1 - raw, 1e-12)",
        'return softmax(np.array([0, params["slope"] * np.log(odds) + params["intercept"]]))[1]',
    )

    def fit(self, rows: FitInputs) -> Params:
        return _fit_platt(rows.values, rows.labels.astype(float))

    def apply(self, values: Column, params: Params) -> Column:
        return jax.nn.sigmoid(params["slope"] * _log_odds(values) + params["intercept"])


class Isotonic(Method):
    ranks = {"knots": 1, "values": 1}
    takes = "probability"
    numpy_code = ('return np.interp(raw, params["knots"], params["values"])',)

    def fit(self, rows: FitInputs) -> Params:
        """The rising map of least squared error. Only the two ends of each level are kept."""
        from scipy.optimize import isotonic_regression  # It is slow to import.

        knots, ties = np.unique(np.asarray(rows.values), return_inverse=True)
        counts, hits = np.bincount(ties), np.bincount(ties, np.asarray(rows.labels))
        edges = isotonic_regression(hits / counts, weights=counts).blocks
        # From whole counts, so that equal levels are exactly equal.
        levels = np.add.reduceat(hits, edges[:-1]) / np.add.reduceat(counts, edges[:-1])
        levels = np.repeat(levels, np.diff(edges))
        steps = np.diff(levels, prepend=-1, append=2) != 0
        ends = steps[:-1] | steps[1:]
        return {"knots": jnp.asarray(knots[ends]), "values": jnp.asarray(levels[ends])}

    def apply(self, values: Column, params: Params) -> Column:
        return jnp.interp(values, params["knots"], params["values"])

    def in_range(self, params: Params) -> bool:
        return _are_probabilities(params["values"]) and bool(np.all(np.diff(params["knots"]) > 0))


class Histogram(Method):
    ranks = {"values": 1}
    takes = "probability"
    numpy_code = ('return params["values"][max(int(np.ceil(raw * len(params["values"]))) - 1, 0)]',)

    def fit(self, rows: FitInputs) -> Params:
        return {"values": _accuracy_by_bin(rows.values, rows.labels, rows.bins)}

    def apply(self, values: Column, params: Params) -> Column:
        return params["values"][bin_index(values, len(params["values"]))]

    def in_range(self, params: Params) -> bool:
        return _are_probabilities(params["values"])


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def softened(correct: Column) -> Column:
    """Platt's targets, which keep a fit finite where the rows are separable."""
    right = correct.sum()
    return jnp.where(correct > 0, (right + 1) / (right + 2), 1 / (len(correct) - right + 2))


@jax.jit
def _fit_platt(confidence: Column, correct: Column) -> Params:
    """The slope is held at a small positive one, unless the rows show that it is negative.

    A falling line would reverse the order of the confidences, which few rows often suggest by
    chance.
    """
    log_odds, targets = _log_odds(confidence), softened(correct)

    def loss(line: Array) -> Array:
        return optax.sigmoid_binary_cross_entropy(line[0] * log_odds + line[1], targets).mean()

    free = minimize(loss, jnp.zeros(2))

    def with_least_slope(odds: Array) -> Array:
        return jnp.stack([_LEAST_SLOPE, jnp.log(odds)])

    held = with_least_slope(solve_temperature(jax.grad(lambda x: loss(with_least_slope(x)))))
    is_shown = len(correct) * (loss(held) - loss(free)) > _EVIDENCE
    slope, intercept = jnp.where((free[0] >= _LEAST_SLOPE) | is_shown, free, held)
    return {"slope": slope, "intercept": intercept}


@functools.partial(jax.jit, static_argnames="bins")
def _accuracy_by_bin(confidence: Column, correct: Array, bins: int) -> Float[Array, " bins"]:
    """The bins are of equal width. An empty one maps to its middle."""
    table = reliability(confidence=confidence, correct=correct, bins=bins)
    return jnp.where(table.counts > 0, table.accuracy, bin_centres(bins))


def with_confidence(logits: Logits, confidence: Column) -> Logits:
    """Log-probabilities that give the top class this confidence, and keep it on top.

    So confidence cannot fall below 1/classes. The other classes share the rest in their old
    proportions, evened out as far as is needed to keep them behind.
    """
    top = jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1], dtype=bool)
    others = ~top & ~jnp.isneginf(logits)
    count = others.sum(axis=1, keepdims=True)
    kept = jnp.minimum(jnp.maximum(confidence[:, None], 1 / (count + 1) + _LEAD), 1)

    shares, even = jax.nn.softmax(logits, where=others), 1 / jnp.maximum(count, 1)
    largest, allowed = shares.max(axis=1, keepdims=True), (1 - _LEAD) * kept / (1 - kept)
    blend = jnp.where(largest > allowed, (largest - allowed) / (largest - even), 0)
    rest = jnp.where(others, (1 - kept) * (shares + blend * (even - shares)), 0)
    return jnp.log(jnp.where(top, kept, rest))


def with_probability(logits: Logits, positive_class: int, probability: Column) -> Logits:
    """Log-probabilities that give one class this probability. The others keep their proportions."""
    is_positive = (jnp.arange(logits.shape[1]) == positive_class)[None]
    others = jnp.where(is_positive, -jnp.inf, logits)
    has_others = ~jnp.isneginf(others).all(axis=1, keepdims=True)
    kept = jnp.where(has_others, probability[:, None], 1)
    kept = jnp.where(jnp.isneginf(logits[:, positive_class, None]), 0, kept)
    rest = jnp.where(has_others, jnp.log1p(-kept) + jax.nn.log_softmax(others), -jnp.inf)
    return jnp.where(is_positive, jnp.log(kept), rest)


def _log_odds(confidence: Column) -> Column:
    return jnp.diff(as_logits(confidence))[:, 0]
