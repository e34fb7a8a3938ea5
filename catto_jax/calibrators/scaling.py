"""Linear maps of logits, fitted to bring them close to a target distribution.

A label is the target that puts everything on one class, so the same fits serve with labels and with
a reference model. A class that a row lacks has the logit `-inf`, and keeps it.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax import metrics
from catto_jax.calibrators.method import (
    MAX_MATRIX_CLASSES,
    Column,
    FitInputs,
    Logits,
    Method,
    Params,
)
from catto_jax.calibrators.solvers import MAX_TEMPERATURE, folds, minimize, solve_temperature
from catto_jax.losses import kl_alignment_loss

_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001, 0.0001)


class Identity(Method):
    ranks = {}
    needs_labels = False
    is_identity = True
    numpy_code = ("return softmax(logits)",)

    def fit(self, rows: FitInputs) -> Params:
        return {}

    def apply(self, values: Logits, params: Params) -> Logits:
        return jax.nn.log_softmax(values)


class Scaling(Method):
    """DACA's target is the agreeing reference: the rows on which both models pick one class."""

    def __init__(
        self, target: Literal["labels", "reference", "agreeing reference"] = "labels"
    ) -> None:
        self.needs_labels = target == "labels"
        self.needs_reference = target != "labels"
        self.needs_agreement = target == "agreeing reference"

    def target(self, rows: FitInputs) -> tuple[Logits, Column]:
        """With the weight of each row."""
        logits, every_row = rows.values, jnp.ones(len(rows.values))
        if self.needs_labels:
            return jnp.log(jax.nn.one_hot(rows.labels, logits.shape[1])), every_row
        agree = logits.argmax(axis=1) == rows.reference.argmax(axis=1)
        return rows.reference, agree.astype(float) if self.needs_agreement else every_row


class Temperature(Scaling):
    ranks = {"temperature": 0}
    keeps_order = True
    numpy_code = ('return softmax(logits / params["temperature"])',)

    def fit(self, rows: FitInputs) -> Params:
        return fit_temperature(rows.values, *self.target(rows))

    def apply(self, values: Logits, params: Params) -> Logits:
        return jax.nn.log_softmax(with_temperature(values, params["temperature"]))

    def in_range(self, params: Params) -> bool:
        return bool(params["temperature"] > 0)

    def warnings(self, params: Params) -> list[str]:
        if params["temperature"] > 0.99 * MAX_TEMPERATURE:
            return ["The temperature is at its upper limit: every answer becomes a guess."]
        if params["temperature"] < 1.01 / MAX_TEMPERATURE:
            return ["The temperature is at its lower limit: every answer becomes certain."]
        return []


class Vector(Scaling):
    ranks = {"weights": 1, "bias": 1}
    is_per_class = sees_offset = True
    numpy_code = ('return softmax(params["weights"][:n] * logits + params["bias"][:n])',)

    def fit(self, rows: FitInputs) -> Params:
        diagonal = self.ranks["weights"] == 1
        return fit_weights(rows.values, *self.target(rows), 0.0, diagonal=diagonal)

    def apply(self, values: Logits, params: Params) -> Logits:
        return jax.nn.log_softmax(with_weights(values, params))


class Matrix(Vector):
    ranks = {"weights": 2, "bias": 1}
    max_classes = MAX_MATRIX_CLASSES
    numpy_code = ('return softmax(params["weights"][:n, :n] @ logits + params["bias"][:n])',)


class Dirichlet(Matrix):
    """A penalised matrix on log-probabilities (Kull et al., 2019)."""

    ranks = {"weights": 2, "bias": 1, "penalty": 0}
    takes = "log_probs"
    sees_offset = False

    def fit(self, rows: FitInputs) -> Params:
        """Without a penalty, it takes the one that does best on held-out rows."""
        if (penalty := rows.penalty) is None:
            penalty = min(_PENALTIES, key=functools.partial(self._held_out_nll, rows))
        params = fit_weights(rows.values, *self.target(rows), penalty, diagonal=False)
        return params | {"penalty": jnp.asarray(penalty)}

    def _held_out_nll(self, rows: FitInputs, penalty: float) -> float:
        values, labels, total = rows.values, rows.labels, 0.0
        for fitting, held in folds(len(labels)):
            part = rows._replace(values=values[fitting], labels=labels[fitting], penalty=penalty)
            total += float(_total_nll(values[held], labels[held], self.fit(part)))
        return total


@jax.jit
def _total_nll(logits: Logits, labels: Array, params: Params) -> Float[Array, ""]:
    return metrics.negative_log_likelihood(logits=with_weights(logits, params), labels=labels).sum()


def with_temperature(logits: Logits, temperature: Float[Array, ""]) -> Logits:
    return jnp.where(jnp.isneginf(logits), -jnp.inf, _zeroed(logits) / temperature)


def with_weights(logits: Logits, params: Params) -> Logits:
    """`W x + b`, where `weights` is `W` or only its diagonal."""
    weights, x = params["weights"], _zeroed(logits)
    mixed = x * weights[None] if weights.ndim == 1 else jnp.dot(x, weights.T, precision="highest")
    return jnp.where(jnp.isneginf(logits), -jnp.inf, mixed + params["bias"][None])


@jax.jit
def fit_temperature(logits: Logits, target: Logits, counted: Column) -> Params:
    """The loss is convex in 1/τ, so its slope changes sign once."""
    logits = jax.nn.log_softmax(logits)
    slope = jax.grad(lambda tau: _mean_kl(with_temperature(logits, tau), target, counted))
    return {"temperature": solve_temperature(slope)}


@functools.partial(jax.jit, static_argnames="diagonal")
def fit_weights(
    logits: Logits,
    target: Logits,
    counted: Column,
    penalty: float = 0.0,
    *,
    diagonal: bool,
) -> Params:
    """`penalty` weighs the mean square of the bias, and that of the weights off the diagonal."""
    classes = logits.shape[1]
    # The search runs on standardised logits, where an offset common to all rows cannot slow it.
    mean = _zeroed(logits).mean(axis=0)
    spread = jnp.maximum((_zeroed(logits) - mean[None]).std(), 1e-6)

    def unpack(free: tuple[Array, Array]) -> Params:
        weights = free[0] / spread
        shift = weights * mean if diagonal else jnp.dot(weights, mean, precision="highest")
        return {"weights": weights, "bias": free[1] - shift}

    def loss(free: tuple[Array, Array]) -> Array:
        params = unpack(free)
        size = jnp.square(params["bias"]).mean()
        if not diagonal:
            off_diagonal = params["weights"] * (1 - jnp.eye(classes))
            size += jnp.square(off_diagonal).sum() / max(classes * (classes - 1), 1)
        return _mean_kl(with_weights(logits, params), target, counted) + penalty * size

    identity = jnp.ones(classes) if diagonal else jnp.eye(classes)
    return unpack(minimize(loss, (identity, jnp.zeros(classes))))


def _mean_kl(logits: Logits, target: Logits, counted: Column) -> Float[Array, ""]:
    return jnp.average(kl_alignment_loss(logits=logits, reference_logits=target), weights=counted)


def _zeroed(logits: Logits) -> Logits:
    return jnp.where(jnp.isneginf(logits), 0, logits)
