"""The training loop."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import optax
from tqdm import trange

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.methods.rcft.rcft import Rounds
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.lora import new_adapters
from catto_jax.models.weights import load_weights
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Diverged, Preempted
from catto_jax.training import preemption
from catto_jax.training.checkpoints import Saver, restore_state
from catto_jax.training.evaluation import Evaluations
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import Job
from catto_jax.training.logs import Logs, NoLogs
from catto_jax.training.observations import tabulate
from catto_jax.training.reference import Reference
from catto_jax.training.schedule import adamw_at, objective_at
from catto_jax.training.step import TrainState, Update, new_state
from catto_jax.training.throughput import Meter
from catto_jax.training.trunk import Trunk

_log = logging.getLogger(__name__)
_norm = jax.jit(optax.tree.norm)


class Trainer:
    """Takes a job from its latest checkpoint to its last update."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder, self.options = job, folder, job.record.options
        self.frozen = load_weights(job.policy.source, job.spec) if job.spec.lora_rank else {}
        self.reference = Reference(
            self._load_reference, job.cache, job.reference.fingerprint, job.spec.dtype
        )
        cache = job.cache / "start" / files.digest(job.policy.source.fingerprint, job.spec.dtype)
        self.trunk = Trunk(self._model({}), cache if self.options.cache_states else None)
        self.evaluations = Evaluations(
            folder.evaluations, job.eval_sets, self.reference, self.options.beta, self.trunk, cache
        )
        self.rounds = Rounds(job.rcft, self.options, folder.rcft, self.trunk)

    def run(self) -> Model:
        """Returns the trained model, which the last checkpoint also holds."""
        options, start = self.options, hosts.on_leader(lambda: self.folder.saved_step)
        state = self._starting_state(start)
        if options.precompute_ref_log_probs:
            self._precompute_reference(start)

        open_logs = Logs if hosts.is_leader() else NoLogs
        with (
            preemption.watch() as preempted,
            contextlib.closing(Saver(self.folder.checkpoints, options.save_total_limit)) as saver,
            contextlib.closing(open_logs(self.folder, start, options.max_steps)) as logs,
            contextlib.ExitStack() as profiler,
        ):
            for step in self.evaluations.steps():
                logs.evaluation(step, self.evaluations.at(step))
            if _due(start, options.eval_steps):  # A pre-emption skips it.
                self._evaluate(state, start, logs)
            for step, state, line in self._updates(state, start):  # noqa: B020
                logs.update(line)
                self._profile(profiler, step - start)
                last, stop = step == options.max_steps, preempted()
                if last or step >= self.job.order.steps_to_see_all:
                    self.reference.release()
                if not last and not stop and _due(step, options.eval_steps):
                    self._evaluate(state, step, logs)
                if last or stop or _due(step, options.save_steps):
                    self._require_finite(step, weights=float(_norm(state.weights)))
                    logs.sync()
                    self.reference.flush()
                    saver.save(step, state)
                if stop:
                    break
            saver.wait()  # So that the save's copy of the state is gone before more work starts.
            if not preempted():
                self._evaluate(state, options.max_steps, logs)
            if cause := preempted():
                raise Preempted(cause, int(state.step))
        return self._model(state.weights)

    def _updates(
        self, state: TrainState, start: int
    ) -> Iterator[tuple[int, TrainState, dict[str, Any]]]:
        """Each step with the state after it and its line for the log."""
        options, update = self.options, Update(self.job.spec)
        meter = Meter(self.job.spec, self.job.shape, options.peak_tflops)
        upcoming = self._pack(start + 1)
        for step in range(start + 1, options.max_steps + 1):
            began, (pairs, batches), adamw = time.perf_counter(), upcoming, adamw_at(options, step)
            batches = list(map(self.trunk, batches))
            uncached = self.reference.lacks(pairs)
            reference = self.reference.for_update(pairs, batches)
            bins = self.rounds.bins_at(step, self._model(state.weights))
            table = tabulate(pairs, reference, self.job.shape, self.rounds.options_of(pairs), bins)
            objective = objective_at(options, step)
            state, metrics = update(state, self.frozen, batches, table, objective, adamw)
            if step < options.max_steps:
                upcoming = self._pack(step + 1)  # On the host, while the devices work.
            values = {name: float(value) for name, value in jax.device_get(metrics).items()}
            self._require_finite(step, loss=values["loss"], gradient=values["grad_norm"])
            seconds = time.perf_counter() - began
            speed = meter.read(pairs, len(batches), values.pop("slots"), seconds, uncached)
            line = {
                "step": step,
                "loss": values.pop("loss"),
                **values,
                "learning_rate": adamw.learning_rate,
                **{f"weights/{name}": weight for name, weight in objective.weights.items()},
                "epoch": step * len(pairs) / len(self.job.order.examples),
                **speed,
            }
            yield step, state, line

    def _profile(self, profiler: contextlib.ExitStack, made: int) -> None:
        """Traces the leader's updates after the first, which holds the compiling."""
        if made == 1 and self.options.profile_steps and hosts.is_leader():
            scratch = profiler.enter_context(files.staged(self.folder.profile))
            profiler.enter_context(jax.profiler.trace(scratch))
        if made == 1 + self.options.profile_steps:
            profiler.close()

    def _starting_state(self, start: int) -> TrainState:
        """Evaluates the starting model on the way, unless that was done before."""
        self.evaluations.load(start)
        if not start:
            weights = self._starting_weights()
            self.evaluations.run(self._model(weights), 0)
            return new_state(self.job.spec, weights)
        if self.evaluations.lacks(0):
            self.evaluations.run(self._model(self._starting_weights()), 0)
        _log.info("Resuming after update %d.", start)
        return restore_state(self.folder.checkpoints, start, self.job.spec)

    def _starting_weights(self) -> Weights:
        if self.job.spec.lora_rank:
            return new_adapters(self.job.spec, self.options.seed)
        return load_weights(self.job.policy.source, self.job.spec, trainable=True)

    def _load_reference(self) -> Model:
        """From the starting files, never from a checkpoint. LoRA's frozen weights are those."""
        job = self.job
        shared = self.frozen if job.starts_as_reference else {}
        return Model(job.reference_spec, shared or load_weights(job.reference, job.reference_spec))

    def _precompute_reference(self, start: int) -> None:
        last = min(self.options.max_steps, self.job.order.steps_to_see_all)
        for step in trange(start + 1, last + 1, desc="reference", disable=None, leave=False):
            pairs, batches = self._pack(step)
            if self.reference.lacks(pairs):
                self.reference.for_update(pairs, list(map(self.trunk, batches)))
            if step == last or _due(step, self.options.save_steps):
                self.reference.flush()
        self.reference.release()

    def _evaluate(self, state: TrainState, step: int, logs: Logs) -> None:
        if self.evaluations.lacks(step):
            self.evaluations.run(self._model(state.weights), step)
            logs.evaluation(step, self.evaluations.at(step))

    def _pack(self, step: int) -> tuple[list[Example], list[Batch]]:
        pairs = self.job.order.batch(step)
        return pairs, device_batches(self.job.spec, pairs, self.job.shape)

    def _model(self, weights: Weights) -> Model:
        return Model(self.job.spec, self.frozen | weights)

    def _require_finite(self, step: int, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise Diverged(
                    f"Stopped at update {step}: the {name} became {value}, which is not finite. "
                    f"Checkpoints from before it are kept in {self.folder.checkpoints}, if any "
                    "were due. Try a lower --learning_rate in a new --output_dir."
                )


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
