"""One update: add up the gradients of its batches, then take one AdamW step.

The number of batches differs between updates, so these are two compiled functions with a Python
loop between them. Each compiles once.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.training.objective import Objective, pair_metrics

Metrics = dict[str, Float[Array, ""]]


class TrainState(NamedTuple):
    """What a checkpoint holds. It names no class of Optax or Flax, so it outlives their changes."""

    step: Int[Array, ""]
    weights: Weights  # The trainable ones, in float32.
    mu: Weights
    nu: Weights


class AdamW(NamedTuple):
    """The optimiser's settings for one update."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float


def state_shapes(spec: ModelSpec) -> TrainState:
    """The state's shapes and layouts, with no values."""
    weights = trainable_shapes(spec)
    step = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding_for(spec.mesh, (), ()))
    return TrainState(step, weights, weights, weights)  # type: ignore[arg-type]


def batch_gradients(
    spec: ModelSpec,
    weights: Weights,
    frozen: Weights,
    batch: Batch,
    reference: Float[Array, "pairs 2"],
    objective: Objective,
) -> tuple[Weights, Metrics]:
    """One batch's share of the update's gradient and of its metrics."""

    def loss(weights: Weights) -> tuple[Array, Metrics]:
        stats = Decoder(spec).bind(frozen | weights)(batch)
        metrics = pair_metrics(objective, stats, batch.owners, reference)
        return metrics["loss"], metrics

    return jax.grad(loss, has_aux=True)(weights)


def apply_gradients(state: TrainState, grads: Weights, adamw: AdamW) -> tuple[TrainState, Array]:
    """Clips by the global norm and steps. Returns the new state and the norm before clipping."""
    norm = optax.tree.norm(grads)
    grads = optax.tree.scale(jnp.minimum(1, adamw.max_grad_norm / norm), grads)
    # As in transformers, norms and biases do not decay.
    decays = {path: not path.endswith(("norm.weight", ".bias")) for path in grads}
    optimizer = optax.adamw(
        adamw.learning_rate,
        b1=adamw.beta1,
        b2=adamw.beta2,
        eps=adamw.epsilon,
        weight_decay=adamw.weight_decay,
        mask=decays,
    )
    _, *stateless = optimizer.init(state.weights)
    moments = optax.ScaleByAdamState(state.step, state.mu, state.nu)
    changes, (moments, *_) = optimizer.update(grads, (moments, *stateless), state.weights)
    weights = optax.apply_updates(state.weights, changes)
    return TrainState(moments.count, weights, moments.mu, moments.nu), norm


class Update:
    """The compiled update of one model spec."""

    def __init__(self, spec: ModelSpec) -> None:
        shapes = state_shapes(spec)
        layout = jax.tree.map(lambda like: like.sharding, shapes)

        def accumulate(total: Weights, *args: object) -> tuple[Weights, Metrics]:
            grads, metrics = batch_gradients(spec, *args)  # type: ignore[arg-type]
            return optax.tree.add(total, grads), metrics

        self._on_cpu, self._step_layout = spec.on_cpu, layout.step
        self._zeros = jax.jit(
            lambda: optax.tree.zeros_like(shapes.weights), out_shardings=layout.weights
        )
        self._accumulate = jax.jit(
            accumulate, donate_argnums=0, out_shardings=(layout.weights, None)
        )
        self._apply = jax.jit(apply_gradients, donate_argnums=0, out_shardings=(layout, None))

    def new_state(self, weights: Weights) -> TrainState:
        step = jax.device_put(jnp.int32(0), self._step_layout)
        return TrainState(step, weights, self._zeros(), self._zeros())

    def __call__(
        self,
        state: TrainState,
        frozen: Weights,
        batches: Sequence[Batch],
        reference: Float[Array, "pairs 2"],
        objective: Objective,
        adamw: AdamW,
    ) -> tuple[TrainState, Metrics]:
        """Uses up `state`. The metrics are those before the step."""
        grads, shares = self._zeros(), []
        for batch in batches:
            grads, share = self._accumulate(
                grads, state.weights, frozen, batch, reference, objective
            )
            # A CPU allocates a call's scratch memory when it is queued, so queue one at a time.
            shares.append(jax.block_until_ready(share) if self._on_cpu else share)
        state, norm = self._apply(state, grads, adamw)
        return state, functools.reduce(optax.tree.add, shares) | {"grad_norm": norm}


compiled_update = functools.cache(Update)
