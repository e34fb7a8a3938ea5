"""The searches that the fits share, and the folds on which they are judged."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

MAX_TEMPERATURE = 1000.0  # And its inverse is the least.

_HALVINGS = 40
_MOST_ITERATIONS = 500
_FOLDS = 5
_MOST_ROWS = 20_000  # That cross-validation looks at.


def solve_temperature(rising: Callable[[Array], Array]) -> Float[Array, ""]:
    """The temperature at which a function turns from negative to positive, or the nearer limit."""
    reach = math.log(MAX_TEMPERATURE)

    def halve(i: Array, log_temperature: Array) -> Array:
        return log_temperature - jnp.sign(rising(jnp.exp(log_temperature))) * reach * 0.5 ** (i + 1)

    return jnp.exp(jax.lax.fori_loop(0, _HALVINGS, halve, jnp.zeros(())))


def minimize(loss: Callable[[Any], Array], start: Any) -> Any:
    """L-BFGS, until the gradient is as small as the floating-point type can show."""
    solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)
    eps = jnp.finfo(jax.tree.leaves(start)[0].dtype).eps

    def step(carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
        params, state, _ = carry
        value, grad = value_and_grad(params, state=state)
        change, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        going = (
            (optax.tree.get(state, "value") < value)
            & (optax.tree.norm(optax.tree.get(state, "grad")) > 0.1 * jnp.sqrt(eps))
            & (optax.tree.get(state, "count") < _MOST_ITERATIONS)
        )
        return optax.apply_updates(params, change), state, going

    carry = (start, solver.init(start), jnp.array(True))
    return jax.lax.while_loop(lambda carry: carry[2], step, carry)[0]


def folds(count: int) -> Iterator[tuple[Int[np.ndarray, " fitting"], Int[np.ndarray, " held"]]]:
    """Folds of one size, so that a fit compiles once. The remainder is always fitted on."""
    if count < _FOLDS:
        raise ValueError(f"cross-validation has {count} row(s) for {_FOLDS} folds")
    order = np.random.RandomState(0).permutation(count)[:_MOST_ROWS]
    size = len(order) // _FOLDS
    for fold in range(_FOLDS):
        turned = np.roll(order, -fold * size)
        yield turned[size:], turned[:size]
