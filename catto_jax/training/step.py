"""One update: add up the gradients of its batches, then take one step of the optimiser.

The number of batches differs between updates, so these are two compiled functions with a Python
loop between them. Each compiles once.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.attention import filled_slots
from catto_jax.models.block import FIXED
from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.training.objective import Coefficients, Metrics, Objective, Programs, pair_metrics
from catto_jax.training.optimizers import Optimizer, State, StepValues
from catto_jax.training.unpacking import PairTable, observe

global_norm = jax.jit(optax.tree.norm)


class TrainState(NamedTuple):
    """What a checkpoint holds."""

    step: Int[Array, ""]
    weights: Weights  # The trainable ones, in float32.
    optimizer: State


def state_shapes(spec: ModelSpec, optimizer: Optimizer) -> TrainState:
    """The state's shapes and layouts, with no values.

    An array of the optimiser's that has a weight's name and shape is split as that weight is.
    """
    weights, copied = trainable_shapes(spec), sharding_for(spec.mesh, (), ())

    def laid_out(path: Any, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        twins = (
            each.sharding
            for name, each in weights.items()
            if path[-1].key.endswith(name) and each.shape == like.shape
        )
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=next(twins, copied))

    state = jax.tree.map_with_path(laid_out, jax.eval_shape(optimizer.init, weights))
    return TrainState(jax.ShapeDtypeStruct((), jnp.int32, sharding=copied), weights, state)  # type: ignore[arg-type]


def add_gradients(
    spec: ModelSpec,
    programs: Programs,
    total: Weights,
    weights: Weights,
    frozen: Weights,
    batch: Batch,
    table: PairTable,
    coefficients: Coefficients,
) -> tuple[Weights, Metrics]:
    """`total` plus one batch's share of the update's gradient, and its share of the metrics."""

    def loss(weights: Weights) -> tuple[Array, Metrics]:
        pairs, present, routing = observe(Decoder(spec).bind(frozen | weights), batch, table)
        metrics = pair_metrics(programs, coefficients, pairs, present, table.answers)
        metrics = optax.tree.scale(table.rows_per_pair, metrics)
        metrics["slots"] = filled_slots(batch).sum(dtype=jnp.float32)
        if routing:
            metrics["loads"] = routing.picks().sum(axis=(1, 2))
        return metrics["loss"], metrics

    value, pull_back, metrics = jax.vjp(loss, weights, has_aux=True)
    # Each layer's gradient is added where it belongs, so no second gradient is ever whole.
    sums = jax.tree.map(jax.new_ref, total)
    pull_back.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), metrics


def apply_gradients(
    optimizer: Optimizer,
    state: TrainState,
    grads: Weights,
    loss: Float[Array, ""],
    values: StepValues,
) -> tuple[TrainState, Array]:
    """Clips by the global norm and steps. Returns the new state and the norm before clipping."""
    norm = optax.tree.norm(grads)
    grads = optax.tree.scale(jnp.minimum(1, values.max_grad_norm / norm), grads)
    changes, own = optimizer.update(
        grads, state.optimizer, state.weights, done=state.step, loss=loss, values=values
    )
    changes |= {path: 0 * each for path, each in changes.items() if path.endswith(FIXED)}
    return TrainState(state.step + 1, optax.apply_updates(state.weights, changes), own), norm


class UpdateInputs(NamedTuple):
    """What an update's gradient is of, beside the weights that are trained."""

    objective: Objective
    frozen: Weights
    passes: Sequence[tuple[Batch, PairTable]]


class Update:
    """The compiled update of one run. It keeps the gradient's memory from call to call."""

    def __init__(self, spec: ModelSpec, optimizer: Optimizer) -> None:
        self._on_cpu, self._gradients = spec.on_cpu, compiled_gradients(spec)
        self.optimizer = compiled_optimizer(spec, optimizer)
        self.grads: Weights = {}  # The last `gradient`.

    def gradient(
        self, trained: Weights, work: UpdateInputs, weights: Mapping[str, float], anew: bool = True
    ) -> Metrics:
        """Keeps the gradient of the terms so weighted or, unless `anew`, adds it to the last."""
        objective, frozen, passes = work
        grads, shares, self.grads = self.grads, [], {}  # Used up, even if this is interrupted.
        grads = self._gradients.zeros(grads) if anew else grads
        coefficients = objective.coefficients(weights)
        for batch, table in passes:
            grads, share = self._gradients.accumulate(
                objective.programs, grads, trained, frozen, batch, table, coefficients
            )
            # A CPU allocates a call's scratch memory when it is queued, so queue one at a time.
            shares.append(jax.block_until_ready(share) if self._on_cpu else share)
        self.grads = grads
        return functools.reduce(optax.tree.add, shares)

    def apply(
        self, state: TrainState, metrics: Metrics, values: StepValues
    ) -> tuple[TrainState, Metrics]:
        """Steps along the last `gradient`, whose metrics these are. Uses up `state`."""
        state, norm = self.optimizer.apply(state, self.grads, metrics["loss"], values)
        return state, metrics | {"grad_norm": norm}

    def term_gradients(
        self, trained: Weights, work: UpdateInputs, weights: Mapping[str, float], lead: str
    ) -> dict[str, float]:
        """The norm of each weighted term's gradient, and its cosine with the `lead` term's.

        A second gradient might not fit the devices, so the cosines come from norms alone: two
        vectors of length `n` whose sum has the length `s` have the cosine `s² / 2n² - 1`.
        """
        found, lead_norm = {}, 0.0
        for name in sorted(weights, key=lambda name: name != lead):
            self.gradient(trained, work, {name: weights[name]})
            found[f"grad_norms/{name}"] = norm = float(global_norm(self.grads))
            if name == lead:
                lead_norm = norm
            elif lead_norm and norm:
                self.gradient(trained, work, {lead: weights[lead] * norm / lead_norm}, anew=False)
                both = float(global_norm(self.grads))
                found[f"grad_cosines/{name}"] = min((both / norm) ** 2 / 2 - 1, 1.0)
        return found


class CompiledGradients:
    def __init__(self, spec: ModelSpec) -> None:
        shapes = trainable_shapes(spec)
        layout, copied = _layout(shapes), sharding_for(spec.mesh, (), ())

        def zeros(_: Weights) -> Weights:
            """In the memory of its argument, unless that is empty."""
            return optax.tree.zeros_like(shapes)

        def accumulate(*args: Any) -> tuple[Weights, Metrics]:
            return add_gradients(spec, *args)

        self.zeros = jax.jit(zeros, donate_argnums=0, keep_unused=True, out_shardings=layout)
        self.accumulate = jax.jit(
            accumulate, static_argnums=0, donate_argnums=1, out_shardings=(layout, copied)
        )


class CompiledOptimizer:
    def __init__(self, spec: ModelSpec, optimizer: Optimizer) -> None:
        layout = _layout(state_shapes(spec, optimizer))

        def start(weights: Weights) -> TrainState:
            """Uses up the weights."""
            return TrainState(jnp.int32(0), weights, optimizer.init(weights))

        def apply(*args: Any) -> tuple[TrainState, Array]:
            return apply_gradients(optimizer, *args)

        self.start = jax.jit(start, donate_argnums=0, out_shardings=layout)
        self.apply = jax.jit(apply, donate_argnums=0, out_shardings=(layout, None))


compiled_gradients = functools.cache(CompiledGradients)
compiled_optimizer = functools.lru_cache(maxsize=64)(CompiledOptimizer)


def _layout(shapes: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, shapes)
