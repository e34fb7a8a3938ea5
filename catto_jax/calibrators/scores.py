"""Scores of any range, one or several, to the probability that an answer is right."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from catto_jax.calibrators.confidence import softened
from catto_jax.calibrators.method import Column, FitInputs, Method, Params
from catto_jax.calibrators.solvers import minimize

Scores = Float[Array, "n scores"]

_PRIOR_SPREAD = 2.5  # Of each weight. It keeps scores that are nearly alike from cancelling.


class Logistic(Method):
    """Logistic regression, on scores that are centred, scaled and drawn in at their tails."""

    ranks = {"centres": 1, "scales": 1, "weights": 1, "intercept": 0}
    takes = "scores"
    keeps_order = True

    def fit(self, rows: FitInputs) -> Params:
        return _fit(rows.values, rows.labels.astype(float))

    def apply(self, values: Scores, params: Params) -> Column:
        return jax.nn.sigmoid(_log_odds(values, params))

    def in_range(self, params: Params) -> bool:
        return bool(params["scales"].min() > 0)


def _log_odds(scores: Scores, params: Params) -> Column:
    features = jnp.arcsinh((scores - params["centres"][None]) / params["scales"][None])
    return features @ params["weights"] + params["intercept"]


@jax.jit
def _fit(scores: Scores, correct: Column) -> Params:
    low, centres, high = jnp.quantile(scores, jnp.array([0.25, 0.5, 0.75]), axis=0)
    spread = jnp.where(high > low, high - low, scores.std(axis=0))
    fixed = {"centres": centres, "scales": jnp.where(spread > 0, spread, 1)}

    def loss(line: Params) -> Array:
        fit = optax.sigmoid_binary_cross_entropy(_log_odds(scores, fixed | line), softened(correct))
        return fit.mean() + jnp.square(line["weights"] / _PRIOR_SPREAD).sum() / 2 / len(correct)

    return fixed | minimize(loss, {"weights": jnp.zeros_like(centres), "intercept": jnp.zeros(())})
