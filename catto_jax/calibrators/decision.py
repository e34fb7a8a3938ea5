"""Decision calibration (Zhao et al., 2021).

Each round finds the soft linear partition of the beliefs in whose parts they are furthest from the
labels, and shifts each part by its mean error. A partition has as many parts as there are classes.
"""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from catto_jax.calibrators.method import MAX_MATRIX_CLASSES, FitInputs, Logits, Method, Params

Probs = Float[Array, "n classes"]
Square = Float[Array, "classes classes"]

_ROUNDS, _STEPS = 3, 100
_LEAST = 1e-6  # A shift may not take a probability below it.
_RIDGE = 1e-4  # Keeps the shift of an empty part at 0.


class Decision(Method):
    ranks = {"partitions": 3, "shifts": 3}
    is_per_class = True
    max_classes = MAX_MATRIX_CLASSES
    numpy_code = (
        "probs = softmax(logits)",
        'for partition, shift in zip(params["partitions"], params["shifts"]):',
        "    probs = np.maximum(probs + softmax(probs @ partition[:n]) @ shift[:, :n], 1e-6)",
        "    probs = probs / probs.sum()",
        "return probs",
    )

    def fit(self, rows: FitInputs) -> Params:
        return _fit(rows.values, rows.labels)

    def apply(self, values: Logits, params: Params) -> Logits:
        def one_round(probs: Probs, each: tuple[Square, Square]) -> tuple[Probs, None]:
            return _shifted(probs, *each, ~jnp.isneginf(values)), None

        rounds = (params["partitions"], params["shifts"])
        return jnp.log(jax.lax.scan(one_round, jax.nn.softmax(values), rounds)[0])


@jax.jit
def _fit(logits: Logits, labels: Int[Array, " n"]) -> Params:
    count, classes = logits.shape

    def one_round(probs: Probs, _: None) -> tuple[Probs, tuple[Square, Square]]:
        errors = jax.nn.one_hot(labels, classes) - probs
        partition = _worst_partition(probs, errors)
        parts = _parts(probs, partition)
        overlap = _dot(parts.T, parts) / count + _RIDGE * jnp.eye(classes)
        shift = jnp.linalg.solve(overlap, _dot(parts.T, errors) / count)
        return _shifted(probs, partition, shift, ~jnp.isneginf(logits)), (partition, shift)

    partitions, shifts = jax.lax.scan(one_round, jax.nn.softmax(logits), length=_ROUNDS)[1]
    return {"partitions": partitions, "shifts": shifts}


def _worst_partition(probs: Probs, errors: Probs) -> Square:
    def hidden_error(partition: Square) -> Array:
        return -jnp.square(_dot(_parts(probs, partition).T, errors) / len(probs)).sum()

    def step(_: Array, carry: tuple) -> tuple:
        change, state = adam.update(jax.grad(hidden_error)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], change), state

    adam, start = optax.adam(0.1), 5 * jnp.eye(probs.shape[1])  # Near "the likeliest class".
    return jax.lax.fori_loop(0, _STEPS, step, (start, adam.init(start)))[0]


def _shifted(probs: Probs, partition: Square, shift: Square, present: Array) -> Probs:
    moved = jnp.maximum(probs + _dot(_parts(probs, partition), shift), _LEAST) * present
    return moved / moved.sum(axis=1, keepdims=True)


def _parts(probs: Probs, partition: Square) -> Probs:
    return jax.nn.softmax(_dot(probs, partition))


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")
