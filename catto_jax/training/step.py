"""One update: add up the gradients of its batches, then take one AdamW step.

The number of batches differs between updates, so these are two compiled functions with a Python
loop between them. Each compiles once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.training.objective import Objective, pair_metrics
from catto_jax.training.observations import Pairs, observe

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


def add_gradients(
    spec: ModelSpec,
    total: Weights,
    weights: Weights,
    frozen: Weights,
    batch: Batch,
    pairs: Pairs,
    objective: Objective,
) -> tuple[Weights, Metrics]:
    """`total` plus one batch's share of the update's gradient, and its share of the metrics."""

    def loss(weights: Weights) -> tuple[Array, Metrics]:
        metrics = pair_metrics(
            objective,
            observe(
                Decoder(spec).bind(frozen | weights), batch, pairs, objective.answer_tokens_only
            ),
        )
        # A row's last token is the end of a response, so some target follows it.
        metrics["slots"] = jnp.where(batch.owners >= 0, batch.sources + 1.0, 0).max(axis=1).sum()
        return metrics["loss"], metrics

    _, pull_back, metrics = jax.vjp(loss, weights, has_aux=True)
    # Each layer's gradient is added where it belongs, so no second gradient is ever whole.
    sums = jax.tree.map(jax.new_ref, total)
    pull_back.with_refs(sums)(1.0)  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), metrics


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
    """The compiled update of one run. It keeps the gradient's memory from call to call."""

    def __init__(self, spec: ModelSpec) -> None:
        self._on_cpu, self._steps = spec.on_cpu, compiled_steps(spec)
        self._grads: Weights = {}

    def __call__(
        self,
        state: TrainState,
        frozen: Weights,
        batches: Sequence[Batch],
        pairs: Pairs,
        objective: Objective,
        adamw: AdamW,
    ) -> tuple[TrainState, Metrics]:
        """Uses up `state`. The metrics are those before the step."""
        grads, shares = self._steps.zeros(self._grads), []
        for batch in batches:
            grads, share = self._steps.accumulate(
                grads, state.weights, frozen, batch, pairs, objective
            )
            # A CPU allocates a call's scratch memory when it is queued, so queue one at a time.
            shares.append(jax.block_until_ready(share) if self._on_cpu else share)
        state, norm = self._steps.apply(state, grads, adamw)
        self._grads = grads
        return state, functools.reduce(optax.tree.add, shares) | {"grad_norm": norm}


def new_state(spec: ModelSpec, weights: Weights) -> TrainState:
    zeros = compiled_steps(spec).zeros
    step = jax.device_put(np.int32(0), state_shapes(spec).step.sharding)
    return TrainState(step, weights, zeros({}), zeros({}))


class Steps(NamedTuple):
    zeros: Callable[[Weights], Weights]  # In the memory of its argument, unless that is empty.
    accumulate: jax.stages.Wrapped  # `add_gradients`, for the spec.
    apply: jax.stages.Wrapped  # `apply_gradients`.


@functools.cache
def compiled_steps(spec: ModelSpec) -> Steps:
    shapes = state_shapes(spec)
    layout = jax.tree.map(lambda like: like.sharding, shapes)

    def zeros(_: Weights) -> Weights:
        return optax.tree.zeros_like(shapes.weights)

    def accumulate(*args: Any) -> tuple[Weights, Metrics]:
        return add_gradients(spec, *args)

    return Steps(
        jax.jit(zeros, donate_argnums=0, keep_unused=True, out_shardings=layout.weights),
        jax.jit(accumulate, donate_argnums=0, out_shardings=(layout.weights, None)),
        jax.jit(apply_gradients, donate_argnums=0, out_shardings=(layout, None)),
    )
