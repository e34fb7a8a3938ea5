"""`Trainer`: a model in training, for `train`'s loop or one of your own."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

from catto_jax.data.examples import usable_pairs
from catto_jax.data.packing import Batch, fingerprint
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import Data, as_source
from catto_jax.inference.forward import response_logps
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.state_cache import StateCache
from catto_jax.inference.trunk import Trunk
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.portable import saved_encoder
from catto_jax.models.sharding import on_every_device
from catto_jax.reports import overlays
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.runtime.settings import method_takes
from catto_jax.store import NO_STORE
from catto_jax.training import resuming
from catto_jax.training.checkpoints import Saver, restore_state
from catto_jax.training.diagnostics import Line, checked_figures
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.job import TRAINER_ROWS, Job, OpenEnded
from catto_jax.training.optimizers import AdamW, StepValues
from catto_jax.training.recipe import Group, Packed, Recipe, check_records, for_records
from catto_jax.training.reference import Reference
from catto_jax.training.settings import TrainerSettings
from catto_jax.training.stages import StageContext
from catto_jax.training.step import TrainState, Update, UpdateInputs, global_norm, state_shapes
from catto_jax.training.throughput import Meter
from catto_jax.training.trained import trained_model
from catto_jax.training.unpacking import PairTable, mean_counts, packed_sides, tabulate

_log = logging.getLogger(__name__)


class Trainer:
    """Trains a copy of the model, one update at a time. It keeps the optimiser's state.

    It takes `train`'s keywords for the loss, the optimiser, adapters, memory and the reading of
    rows. `model` is the reference in every update, unless `reference_model` names another. Every
    pass has room for a pair of `max_length`, so keep that small.

    A loop of your own needs `step`, `model`, `history`, `plot`, `save` and `restore`. The rest is
    for `train`, and may change.

    Attributes:
        history: The line of each update so far.
    """

    state: TrainState

    @method_takes(TrainerSettings)
    def __init__(self, given: TrainerSettings) -> None:
        self._set_up(OpenEnded(given))
        self.begin(self._recipe.starting_weights())

    @classmethod
    def of_job(cls, job: Job) -> "Trainer":
        """For `train`'s loop, which calls `update`. First `begin` it, or `load_checkpoint`."""
        trainer = cls.__new__(cls)
        trainer._set_up(job)
        return trainer

    def _set_up(self, recipe: Recipe) -> None:
        self._recipe, start = recipe, recipe.start
        self._frozen = start.borrowed_weights() if recipe.spec.lora_rank else {}
        hashes = recipe.record.fingerprints
        known_as = hashes["reference"] or hashes["model"], recipe.spec.dtype
        load = functools.partial(recipe.load_reference, self._frozen)
        self.reference = Reference(load, recipe.store, known_as)
        self.frozen_states = None
        if recipe.settings.cache_states and recipe.spec.trunk_layers:
            self.frozen_states = StateCache(recipe.store, self.model_with({}), start.fingerprint)
        self.trunk = Trunk(self.model_with({}), self.frozen_states)
        self.compiled = Update(recipe.spec, recipe.optimizer)
        self._meter = Meter(recipe.spec, recipe.shape, recipe.settings.peak_tflops)
        self._finished = 0.0  # When the latest line was fetched.
        self.history: list[Line] = []
        self._model: LanguageModel | None = start
        self._saved: dict[Path, int] = {}  # The step of its own that each folder holds.

    def __repr__(self) -> str:
        return f"Trainer(model={self._recipe.start.name!r}, updates={len(self.history)})"

    @property
    def model(self) -> LanguageModel:
        """The model as it is now, to score, sample or save. Later updates do not change it."""
        if not self._model:
            copied = self.model_with(jax.tree.map(jnp.copy, self.state.weights))
            self._model = trained_model(self._recipe, copied)
        return self._model

    def step(self, rows: Data) -> Line:
        """Makes one update on these pairs or questions, however many, and returns its line.

        Rows that `train` would leave out are left out, with a warning. If none is left, or the
        loss or its gradient is not finite, it raises and the trainer stays as it was.
        """
        recipe, step = self._recipe, len(self.history) + 1
        settings, source = recipe.settings, as_source(rows, "rows")
        records = read_records(source, settings, numbers=recipe.schedule.columns)
        check_records(records, recipe.schedule.held_out_objective)
        start = for_records(recipe.start, records, settings)
        seed = settings.seed + step - 1  # For the wrong options of questions.
        pairs, tally = usable_pairs(
            str(source), records, start.encoder, recipe.spec.max_length, NO_STORE, seed
        )
        start.check_tokens(pairs)
        hosts.require_alike({"The rows' hash": fingerprint(pairs)})
        if tally.places:
            _log.warning("Update %d: %s", step, tally)
        try:
            line = self.update(recipe.pack(step, pairs), checks_first=True)()
        finally:
            self.reference.forget_all()
        self.history.append(line := line | {"pairs": len(pairs)})
        recipe.start, self._model = start, None  # With the encoder that its rows have called for.
        return line

    def plot(self) -> Figure:
        """As a run's."""
        return overlays.run_curves(self.history)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Adds a checkpoint to a folder that is new, or that this trainer last saved or restored.

        It is a run's folder, so `catto export` and `catto table` take it.
        """
        place, step = RunFolder(os.fspath(folder)), len(self.history)
        if not step:
            raise UserError("This trainer has made no update, so there is nothing to save.")
        record = self._record(step)
        with place.claimed() as old:
            held, is_a_run = place.saved_step, old and old.settings.train_data != TRAINER_ROWS
            if is_a_run or held not in (0, self._saved.get(place.path.absolute())):
                raise UserError(
                    f"{place.path} holds another run, and was left as it is. "
                    "Restore it first, or name a new folder."
                )
            if held == step:
                return
            hosts.on_leader(lambda: self._describe(place, record))
            saver = Saver(place.checkpoints, record.settings.save_total_limit)
            saver.save(step, self.state)
            saver.close()
        self._saved[place.path.absolute()] = step

    def restore(self, folder: str | os.PathLike[str]) -> "Trainer":
        """Goes on from the folder's last checkpoint. Make the trainer as the saved one was made."""
        place = RunFolder(os.fspath(folder))
        if not (old := place.record()) or not (step := place.saved_step):
            raise UserError(f"{place.path} has no checkpoint. Name a folder that `save` wrote.")
        if len(history := place.history(step)) != step:
            raise UserError(f"{place.metrics} lacks some of the {step} updates. Restore that file.")
        try:
            resuming.check_resume(place, old, self._record(step), self._recipe)
        except Changed as error:
            raise UserError(
                f"{place.path} was not saved by a trainer like this one: "
                f"{'; '.join(error.differences)}. Make it with the same model, terms and keywords."
            ) from None
        self.load_checkpoint(place, step)
        if saved_encoder(place.description).takes_chats:
            start = self._recipe.start
            self._recipe.start = start.with_encoder(start.encoder.taught_chats())
        self.history, self._model = history, None
        self._saved = {place.path.absolute(): step}
        return self

    def _record(self, step: int) -> Record:
        recipe, record = self._recipe, self._recipe.record
        reference = recipe.reference.fingerprint if recipe.reference else None
        hashes = {"model": recipe.start.fingerprint, "reference": reference}
        return record._replace(
            settings=dataclasses.replace(record.settings, max_steps=step, save_model=False),
            fingerprints={**record.fingerprints, **hashes},
            optimizer=recipe.optimizer_signature(step),
        )

    def _describe(self, place: RunFolder, record: Record) -> None:
        place.describe(self._recipe.start)
        files.write_jsonl(place.metrics, self.history)
        place.write(record)

    def begin(self, weights: Weights) -> None:
        """Uses up those starting weights."""
        self.state = self.compiled.optimizer.start(weights)

    def load_checkpoint(self, folder: RunFolder, step: int) -> None:
        shapes = state_shapes(self._recipe.spec, self._recipe.optimizer)
        self.state = restore_state(folder.checkpoints, step, shapes)

    def model_with(self, trained: Weights) -> Model:
        return Model(self._recipe.spec, self._frozen | trained)

    @property
    def current(self) -> Model:
        """The next update uses up its trained weights."""
        return self.model_with(self.state.weights)

    def update(self, packed: Packed, *, checks_first: bool = False) -> Callable[[], Line]:
        """Gives the devices that update. What it returns waits for them, and gives its line.

        A loss or a gradient that is not finite raises there or, with `checks_first`, here, where
        the state is still as it was.
        """
        recipe, compiled, began = self._recipe, self.compiled, time.perf_counter()
        step, objective, pairs, groups = packed
        settings, weights = recipe.settings, recipe.schedule.weights(step)
        values = StepValues.of(settings, recipe.schedule.learning_rate(step))
        lacking = (self.reference.lacks(group.examples) for group in groups)
        runs_reference = objective.reads_kl or (objective.reads_reference and any(lacking))
        passes = [each for group in groups for each in self._passes(packed, group)]
        work, gradients = UpdateInputs(objective, self._frozen, passes), {}
        if settings.gradient_steps and step % settings.gradient_steps == 0:
            lead = recipe.schedule.monitor.lead
            gradients = compiled.term_gradients(self.state.weights, work, weights, lead)
        metrics = compiled.gradient(self.state.weights, work, weights)
        if checks_first:
            found = jax.device_get(metrics | {"grad_norm": global_norm(compiled.grads)})
            checked_figures(recipe, packed, found)
        self.state, metrics = compiled.apply(self.state, metrics, values)
        count = len(passes)

        def fetch() -> Line:
            fetched = jax.device_get(metrics)
            since, self._finished = max(began, self._finished), time.perf_counter()
            seconds, slots = self._finished - since, float(fetched["slots"])
            examples = packed_sides(pairs, objective.reads_rejected)
            has_rate = isinstance(recipe.optimizer, AdamW)
            return {
                **checked_figures(recipe, packed, fetched),
                **gradients,
                "learning_rate": values.learning_rate if has_rate else None,
                **{f"weights/{name}": weight for name, weight in weights.items()},
                **self._meter.read(examples, count, slots, seconds, runs_reference),
            }

        return fetch

    def _passes(self, packed: Packed, group: Group) -> list[tuple[Batch, PairTable]]:
        recipe, objective = self._recipe, packed.objective
        batches = list(map(self.trunk, group.batches))
        if objective.reads_kl:
            batches = list(map(self.reference.with_head, batches))
        stage, done = recipe.schedule.locate(packed.step)
        logps = functools.partial(response_logps, self.current, with_states=self.trunk)
        folder = recipe.folder.path if recipe.folder else None
        reads_reference = objective.reads_reference
        table = tabulate(
            group.pairs,
            recipe.shape,
            with_rejected=objective.reads_rejected,
            answer_tokens_only=recipe.settings.answer_tokens_only,
            means=mean_counts(packed.pairs, recipe.settings.answer_tokens_only),
            reference=self.reference.table(group.examples, batches) if reads_reference else None,
            inputs=stage.inputs(StageContext(packed.step, done, group.pairs, logps, folder)),
        )
        table = table._replace(
            reference=on_every_device(table.reference, recipe.spec.mesh),
            rows_per_pair=len(group.pairs) / len(packed.pairs),
        )
        return [(batch, table) for batch in batches]
