"""Linear maps of logits, fitted to bring them close to a target distribution.

A label is the target that puts everything on one class, so the same fits serve with labels and with
a reference model. A class that a row lacks has the logit `-inf`, and keeps it.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from catto_jax.calibrators.solvers import minimize, solve_temperature
from catto_jax.losses import kl_alignment_loss

Logits = Float[Array, "n classes"]
Params = dict[str, Array]


def with_temperature(logits: Logits, temperature: Float[Array, ""]) -> Logits:
    return jnp.where(jnp.isneginf(logits), -jnp.inf, _zeroed(logits) / temperature)


def with_weights(logits: Logits, params: Params) -> Logits:
    """`W x + b`, where `weights` is `W` or only its diagonal."""
    weights, x = params["weights"], _zeroed(logits)
    mixed = x * weights[None] if weights.ndim == 1 else jnp.dot(x, weights.T, precision="highest")
    return jnp.where(jnp.isneginf(logits), -jnp.inf, mixed + params["bias"][None])


@jax.jit
def fit_temperature(logits: Logits, target: Logits, counted: Float[Array, " n"]) -> Params:
    """The loss is convex in 1/τ, so its slope changes sign once."""
    logits = jax.nn.log_softmax(logits)
    slope = jax.grad(lambda tau: _mean_kl(with_temperature(logits, tau), target, counted))
    return {"temperature": solve_temperature(slope)}


@functools.partial(jax.jit, static_argnames="diagonal")
def fit_weights(
    logits: Logits,
    target: Logits,
    counted: Float[Array, " n"],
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


def _mean_kl(logits: Logits, target: Logits, counted: Float[Array, " n"]) -> Float[Array, ""]:
    return jnp.average(kl_alignment_loss(logits=logits, reference_logits=target), weights=counted)


def _zeroed(logits: Logits) -> Logits:
    return jnp.where(jnp.isneginf(logits), 0, logits)
