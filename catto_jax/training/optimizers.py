"""The optimiser: AdamW as the settings describe it, or any Optax transformation.

Its state is a dict that names no class of Optax, so a checkpoint outlives their changes.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from catto_jax.models.decoder import Weights
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.training.settings import UpdateSettings

State = dict[str, Any]

# The settings that another optimiser takes the place of.
ADAMW_SETTINGS = (
    *("learning_rate", "warmup_steps", "lr_scheduler_type"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)


class StepValues(NamedTuple):
    """The settings' values for one update. They are traced, so changing them compiles nothing."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float

    @classmethod
    def of(cls, settings: UpdateSettings, learning_rate: float) -> "StepValues":
        moments = settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon
        return cls(
            learning_rate, *moments, settings.weight_decay, settings.max_grad_norm or math.inf
        )


@dataclasses.dataclass(frozen=True)
class AdamW:
    def init(self, weights: Weights) -> State:
        return {"mu": optax.tree.zeros_like(weights), "nu": optax.tree.zeros_like(weights)}

    def update(
        self,
        grads: Weights,
        state: State,
        weights: Weights,
        *,
        done: Array,
        values: StepValues,
        **_: Any,
    ) -> tuple[Weights, State]:
        optimizer = optax.adamw(
            values.learning_rate,
            b1=values.beta1,
            b2=values.beta2,
            eps=values.epsilon,
            weight_decay=values.weight_decay,
            # As in transformers, norms and biases do not decay.
            mask={path: "norm" not in path and not path.endswith(".bias") for path in grads},
        )
        stateless = optimizer.init(weights)[1:]
        moments = optax.ScaleByAdamState(done, state["mu"], state["nu"])
        changes, (moments, *_) = optimizer.update(grads, (moments, *stateless), weights)
        return changes, {"mu": moments.mu, "nu": moments.nu}


@dataclasses.dataclass(frozen=True, eq=False)
class Custom:
    """Each is compiled anew, since the same transformation may read a variable that has changed."""

    transformation: optax.GradientTransformation

    def init(self, weights: Weights) -> State:
        return _by_path(self.transformation.init(weights))

    def update(
        self, grads: Weights, state: State, weights: Weights, *, loss: Array, **_: Any
    ) -> tuple[Weights, State]:
        like = jax.eval_shape(self.transformation.init, weights)
        before = jax.tree.unflatten(
            jax.tree.structure(like), [state[key] for key in _by_path(like)]
        )
        update = optax.with_extra_args_support(self.transformation).update
        changes, after = update(grads, before, weights, value=loss)
        after = _by_path(after)
        return changes, {key: after[key].astype(old.dtype) for key, old in state.items()}

    def check(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> None:
        """Refuses what cannot update weights of these shapes. Compiles nothing."""

        def one_update(weights: Weights) -> Any:
            changes, _ = self.update(weights, self.init(weights), weights, loss=jnp.float32(1))
            return optax.apply_updates(weights, changes)

        try:
            jax.eval_shape(one_update, shapes)
        except Exception as error:  # The user's code may raise anything.
            raise UserError(
                f"The optimizer cannot make an update ({type(error).__name__}: "
                f"{first_line(error)}). Give an Optax transformation, such as optax.lion(1e-5), "
                "that needs only the gradient, the weights and the loss."
            ) from error

    def signature(self, shapes: dict[str, jax.ShapeDtypeStruct], steps: int) -> dict[str, Any]:
        """By which a resumed run knows it: its state's names, and its updates to tiny weights."""
        draw = np.random.RandomState(0)
        start: dict[str, Any] = {
            path: draw.randn(*np.minimum(like.shape, 2)).astype(np.float32)
            for path, like in sorted(shapes.items())
        }

        def update(state: State, done: Array) -> tuple[State, Array]:
            grads = jax.tree.map(lambda x: jnp.sin(x * (1 + done % 7)), start)
            weights = jax.tree.map(jnp.asarray, start)
            changes, state = self.update(grads, state, weights, loss=jnp.float32(1))
            return state, optax.tree.norm(changes)

        sizes = jax.jit(lambda: jax.lax.scan(update, self.init(start), jnp.arange(steps))[1])()
        noted = np.unique(np.round(1.2 ** np.arange(100))).astype(int)
        return {
            "state": sorted(jax.eval_shape(self.init, shapes)),
            "updates": np.nan_to_num(sizes)[noted[noted <= steps] - 1].tolist(),
            "at": noted[noted <= steps].tolist(),
        }


Optimizer = AdamW | Custom


def _by_path(tree: Any) -> State:
    """A key is the leaf's number, then the last name on its path: often a weight's."""
    return {
        f"{number}.{getattr(path[-1], 'key', '') if path else ''}": jnp.asarray(leaf)
        if np.isscalar(leaf)
        else leaf
        for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree))
    }
