"""A model in training. It makes one update at a time, on the pairs that it is given."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import response_logps
from catto_jax.inference.state_cache import StateCache
from catto_jax.inference.trunk import Trunk
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.lora import new_adapters
from catto_jax.models.sharding import on_every_device
from catto_jax.runtime.errors import Diverged
from catto_jax.store import NO_STORE
from catto_jax.training.checkpoints import restore_state
from catto_jax.training.diagnostics import gradient_figures
from catto_jax.training.objective import Metrics, Objective
from catto_jax.training.optimizers import AdamW, StepValues
from catto_jax.training.recipe import Recipe
from catto_jax.training.reference import Reference
from catto_jax.training.stages import StageContext
from catto_jax.training.step import (
    TrainState,
    Update,
    UpdateInputs,
    compiled_optimizer,
    state_shapes,
)
from catto_jax.training.throughput import Meter
from catto_jax.training.unpacking import PairTable, mean_counts, packed_sides, tabulate

Line = dict[str, Any]  # Of the log.


class Group(NamedTuple):
    """Pairs that share a table. It has one size, so that the update compiles once."""

    pairs: list[Example]  # Filled up with repeats of the first, which no batch holds.
    examples: list[Example]  # The same, without the responses that the objective does not read.
    batches: list[Batch]


class Packed(NamedTuple):
    """One update's data."""

    step: int
    objective: Objective
    pairs: Sequence[Example]
    groups: list[Group]


class Learner:
    """Holds the weights, the optimiser's state and the reference. `begin` or `restore` it first.

    Without a `folder`, a stage of training keeps nothing on disk.
    """

    state: TrainState

    def __init__(self, recipe: Recipe, folder: Path | None = None) -> None:
        self.recipe, self._folder, start = recipe, folder, recipe.start
        self._frozen = start.borrowed_weights() if recipe.spec.lora_rank else {}
        known_as = recipe.record.fingerprints["reference"], recipe.spec.dtype
        load = functools.partial(_load_reference, recipe, self._frozen)
        self.reference = Reference(load, recipe.store if recipe.reference else NO_STORE, known_as)
        self.frozen_states = None
        if recipe.settings.cache_states and recipe.spec.trunk_layers:
            self.frozen_states = StateCache(recipe.store, self.model_with({}), start.fingerprint)
        self.trunk = Trunk(self.model_with({}), self.frozen_states)
        self._update = Update(recipe.spec, recipe.optimizer)
        self._meter = Meter(recipe.spec, recipe.shape, recipe.settings.peak_tflops)
        self._finished = 0.0  # When the latest line was fetched.

    @property
    def model(self) -> Model:
        """The next update uses up its trained weights."""
        return self.model_with(self.state.weights)

    def model_with(self, weights: Weights) -> Model:
        return Model(self.recipe.spec, self._frozen | weights)

    def starting_weights(self) -> Weights:
        if self.recipe.spec.lora_rank:
            return new_adapters(self.recipe.spec, self.recipe.settings.seed)
        return self.recipe.start.trainable_weights()

    def begin(self, weights: Weights) -> None:
        """Uses up those starting weights."""
        optimizer = compiled_optimizer(self.recipe.spec, self.recipe.optimizer)
        self.state = optimizer.start(weights)

    def restore(self, checkpoints: Path, step: int) -> None:
        shapes = state_shapes(self.recipe.spec, self.recipe.optimizer)
        self.state = restore_state(checkpoints, step, shapes)

    def pack(self, step: int, pairs: Sequence[Example]) -> Packed:
        recipe, size = self.recipe, self.recipe.settings.batch_size
        objective = recipe.schedule.objectives[recipe.schedule.locate(step)[0]]

        def group(own: Sequence[Example]) -> Group:
            filled = [*own, *[own[0]] * (size - len(own))]
            examples = packed_sides(filled, objective.reads_rejected)
            batches = device_batches(recipe.spec, examples[: len(own)], recipe.shape)
            return Group(filled, examples, batches)

        groups = [group(pairs[first : first + size]) for first in range(0, len(pairs), size)]
        return Packed(step, objective, pairs, groups)

    def update(self, packed: Packed, *, checks_first: bool = False) -> Callable[[], Line]:
        """Gives the devices that update. What it returns waits for them, and gives its line.

        A loss or a gradient that is not finite raises there or, with `checks_first`, here, where
        the state is still as it was.
        """
        recipe, began = self.recipe, time.perf_counter()
        step, objective, pairs, groups = packed
        settings, weights = recipe.settings, recipe.schedule.weights(step)
        values = StepValues.of(settings, recipe.schedule.learning_rate(step))
        lacking = (self.reference.lacks(group.examples) for group in groups)
        runs_reference = objective.reads_reference and any(lacking)
        passes = [each for group in groups for each in self._passes(packed, group)]
        work, gradients = UpdateInputs(objective, self._frozen, passes), {}
        if settings.gradient_steps and step % settings.gradient_steps == 0:
            norm_of_sum = functools.partial(self._update.norm_of_sum, self.state, work)
            gradients = gradient_figures(norm_of_sum, weights, recipe.schedule.monitor.lead)
        metrics = self._update.gradient(self.state, work, weights)
        if checks_first:
            self._figures(packed, jax.device_get(metrics) | {"grad_norm": self._update.norm})
        self.state, metrics = self._update.apply(self.state, metrics, values)
        count = len(passes)

        def fetch() -> Line:
            fetched = jax.device_get(metrics)
            since, self._finished = max(began, self._finished), time.perf_counter()
            examples, seconds = (
                packed_sides(pairs, objective.reads_rejected),
                self._finished - since,
            )
            has_rate = isinstance(recipe.optimizer, AdamW)
            return {
                **self._figures(packed, fetched),
                **gradients,
                "learning_rate": values.learning_rate if has_rate else None,
                **{f"weights/{name}": weight for name, weight in weights.items()},
                **self._meter.read(
                    examples, count, float(fetched["slots"]), seconds, runs_reference
                ),
            }

        return fetch

    def free_gradient(self) -> None:
        """Until the next update, which otherwise reuses its memory."""
        self._update = Update(self.recipe.spec, self.recipe.optimizer)

    def require_finite(self, step: int, what: str, value: float, terms: Sequence[str] = ()) -> None:
        """`terms` are those that are known to be the cause."""
        if math.isfinite(value):
            return
        own = [term.name for term in self.recipe.schedule.own_terms if term.is_used]
        cause = f", in the term {terms[0]!r}" if terms else ""
        message = (
            f"Stopped at update {step}: the {what} became {value}, which is not finite{cause}."
        )
        if self._folder:
            message += f" Checkpoints from before it are kept in {self._folder}, if any were due."
        if suspects := [repr(name) for name in own if name in terms or not terms]:
            message += f" Check what {' and '.join(suspects)} can give on your data."
        where = " in a new `output_dir`" if self._folder else ""
        raise Diverged(f"{message} Try a lower `learning_rate`{where}.")

    def _passes(self, packed: Packed, group: Group) -> list[tuple[Batch, PairTable]]:
        recipe, objective = self.recipe, packed.objective
        batches = list(map(self.trunk, group.batches))
        stage, done = recipe.schedule.locate(packed.step)
        logps = functools.partial(response_logps, self.model, with_states=self.trunk)
        reads_reference = objective.reads_reference
        table = tabulate(
            group.pairs,
            recipe.shape,
            with_rejected=objective.reads_rejected,
            answer_tokens_only=recipe.settings.answer_tokens_only,
            mean_counts=mean_counts(packed.pairs, recipe.settings.answer_tokens_only),
            reference=self.reference.table(group.examples, batches) if reads_reference else None,
            inputs=stage.inputs(StageContext(packed.step, done, group.pairs, logps, self._folder)),
        )
        table = table._replace(
            reference=on_every_device(table.reference, recipe.spec.mesh),
            rows_per_pair=len(group.pairs) / len(packed.pairs),
        )
        return [(batch, table) for batch in batches]

    def _figures(self, packed: Packed, metrics: Metrics) -> Line:
        """Raises if the update's loss or gradient was not finite."""
        step = packed.step
        line: Line = {"step": step, "loss": float(metrics["loss"])}
        line |= self.recipe.with_ties(packed.objective.named(metrics), step - 1)
        line["grad_norm"] = float(metrics["grad_norm"])
        names = (term.name for term in packed.objective.terms)
        faulty = [name for name in names if not math.isfinite(line[f"{name}_loss"])]
        self.require_finite(step, "loss", line["loss"], faulty)
        self.require_finite(step, "gradient", line["grad_norm"])
        return line


def _load_reference(recipe: Recipe, frozen: Weights) -> Model:
    """The starting weights or another model's, never a checkpoint's."""
    reference = recipe.reference
    assert reference
    is_start = recipe.starts_as_reference
    spec = dataclasses.replace(
        reference.spec,
        max_length=recipe.longest_pair,
        attention=recipe.spec.attention,
        trunk_layers=recipe.spec.trunk_layers if is_start else 0,
    )
    return Model(spec, frozen if is_start and frozen else reference.borrowed_weights())
