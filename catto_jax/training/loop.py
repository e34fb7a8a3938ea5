"""The training loop."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from tqdm import trange

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import response_logps
from catto_jax.inference.state_cache import StateCache
from catto_jax.inference.trunk import Trunk
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.lora import new_adapters
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Diverged, Preempted
from catto_jax.training import preemption
from catto_jax.training.checkpoints import Saver, restore_state
from catto_jax.training.diagnostics import TOKEN_FIGURES, gradient_figures
from catto_jax.training.evaluation import Evaluations
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import Job
from catto_jax.training.logs import Logs, open_logs
from catto_jax.training.objective import Metrics, Objective
from catto_jax.training.optimizers import AdamW, Settings
from catto_jax.training.reference import Reference
from catto_jax.training.stages import Moment
from catto_jax.training.standard_terms import preference_name
from catto_jax.training.step import (
    TrainState,
    Update,
    Work,
    compiled_optimizer,
    global_norm,
    state_shapes,
)
from catto_jax.training.throughput import Meter
from catto_jax.training.unpacking import packed_sides, tabulate

Line = dict[str, Any]  # Of the log.

_log = logging.getLogger(__name__)


class _Packed(NamedTuple):
    """One update's data."""

    objective: Objective
    pairs: list[Example]
    examples: list[Example]  # The pairs, without the responses that the objective does not read.
    batches: list[Batch]


class _Made(NamedTuple):
    """An update that the devices have been given."""

    step: int
    packed: _Packed
    metrics: Metrics
    gradients: dict[str, Any]
    began: float
    ran_reference: bool


class Trainer:
    """Takes a job from its latest checkpoint to its last update. Without a folder it saves none."""

    def __init__(self, job: Job, folder: RunFolder | None) -> None:
        self.job, self.folder, self.options = job, folder, job.options
        self.history: list[Line] = []  # Of the updates that `run` made.
        self.frozen = job.setup.model.borrowed_weights() if job.spec.lora_rank else {}
        hashes, dtype = job.record.fingerprints, job.spec.dtype
        self.reference = Reference(
            self._load_reference, job.cache if job.reference else None, (hashes["reference"], dtype)
        )
        cache = job.cache and job.cache / "start" / files.digest(hashes["model"], dtype)
        states = None
        if job.cache and self.options.cache_states and job.spec.trunk_layers:
            states = StateCache(job.cache, self._model({}), job.setup.model.fingerprint)
            scored = (each.examples for each in job.eval_sets if not each.generates)
            states.require_room([*job.to_cache, *itertools.chain(*scored)])
        self.trunk = Trunk(self._model({}), states)
        self.evaluations = Evaluations(
            job, folder.evaluations if folder else None, cache, self.reference, self.trunk
        )

    def run(self) -> Model:
        """Returns the trained model, which the last checkpoint also holds."""
        options, folder = self.options, self.folder
        start = hosts.on_leader(lambda: folder.saved_step) if folder else 0
        self.trunk.fill(self.job.to_cache)
        state = self._starting_state(start)
        if options.precompute_ref_log_probs:
            self._precompute_reference(start)

        with contextlib.ExitStack() as held, contextlib.ExitStack() as profiler:
            ask, saver = preemption.never, None
            if folder:
                ask = held.enter_context(preemption.watch())
                saver = Saver(folder.checkpoints, options.save_total_limit)
                held.callback(saver.close)
            earlier = {step: self.evaluations.at(step) for step in self.evaluations.steps()}
            logs = held.enter_context(open_logs(folder, options, start, earlier))

            if _due(start, options.eval_steps):  # A pre-emption skips it.
                self._evaluate(state, start, logs)
            # The host reads an update's metrics and signals while the devices make the next one.
            unread: list[Callable[[], Line]] = []
            preempted = preemption.never()
            for step, state, line in self._updates(state, start):  # noqa: B020
                unread.append(line)
                last, stop = step == options.max_steps, preempted()
                waits = last or stop or self._waits_after(step, start)
                while len(unread) > (0 if waits else 1):
                    logs.update(unread.pop(0)())
                self._profile(profiler, step - start)
                preempted = ask()
                stop = preempted() if waits else None
                if last or step >= self.job.order.steps_to_see_all:
                    self.reference.release()
                if not last and not stop and _due(step, options.eval_steps):
                    self._evaluate(state, step, logs)
                if last or stop or _due(step, options.save_steps):
                    self._require_finite(step, "weights", float(global_norm(state.weights)))
                    logs.sync()
                    self.reference.flush()
                    if saver:
                        saver.save(step, state)
                if stop:
                    break
            if saver:
                saver.wait()  # So that the save's copy of the state is gone before more work.
            if not ask()():
                self._evaluate(state, options.max_steps, logs)
            if cause := ask()():
                raise Preempted(cause, int(state.step))
        self.history = logs.history
        return self._model(state.weights)

    @property
    def _runs_ahead(self) -> bool:
        return not self.job.spec.on_cpu

    def _waits_after(self, step: int, start: int) -> bool:
        """Whether the host lets the devices finish that update before it gives them more."""
        options = self.options
        is_due = _due(step, options.eval_steps) or _due(step, options.save_steps)
        return is_due or step - start <= 1 + options.profile_steps or not self._runs_ahead

    def _updates(
        self, state: TrainState, start: int
    ) -> Iterator[tuple[int, TrainState, Callable[[], Line]]]:
        """Each step with the state after it, and what fetches its line for the log."""
        job, options = self.job, self.options
        update = Update(job.spec, job.setup.optimizer)
        meter = Meter(job.spec, job.shape, options.peak_tflops)
        upcoming, finished = None, 0.0

        def fetch(made: _Made) -> Line:
            nonlocal finished
            metrics = jax.device_get(made.metrics)
            began, finished = max(made.began, finished), time.perf_counter()
            examples, passes = made.packed.examples, len(made.packed.batches)
            slots, seconds = float(metrics["slots"]), finished - began
            speed = meter.read(examples, passes, slots, seconds, made.ran_reference)
            return self._line(made._replace(metrics=metrics)) | speed

        for step in range(start + 1, options.max_steps + 1):
            began = time.perf_counter()
            objective, pairs, examples, batches = packed = upcoming or self._pack(step)
            batches = list(map(self.trunk, batches))
            runs_reference = objective.reads_reference and self.reference.lacks(examples)
            stage, done = job.schedule.locate(step)
            logps = functools.partial(
                response_logps, self._model(state.weights), with_states=self.trunk
            )
            table = tabulate(
                pairs,
                job.shape,
                with_rejected=objective.reads_rejected,
                answer_tokens_only=options.answer_tokens_only,
                reference=self.reference.table(examples, batches)
                if objective.reads_reference
                else None,
                inputs=stage.inputs(
                    Moment(step, done, pairs, logps, self.folder.path if self.folder else None)
                ),
            )
            if job.feed.streams and options.max_steps <= job.order.steps_to_see_all:
                self.reference.forget_new()
            weights, rate = job.schedule.weights(step), job.schedule.learning_rate(step)
            work, gradients = Work(objective, self.frozen, batches, table), {}
            if _due(step, options.gradient_steps):
                norm_of_sum = functools.partial(update.norm_of_sum, state, work)
                gradients = gradient_figures(norm_of_sum, weights, preference_name(options))
            state, metrics = update(state, work, weights, Settings.of(options, rate))
            if step < options.max_steps:
                upcoming = self._pack(step + 1)  # On the host, while the devices work.
            made = _Made(step, packed, metrics, gradients, began, runs_reference)
            yield step, state, functools.partial(fetch, made)

    def _line(self, made: _Made) -> Line:
        """Raises if the update's loss or gradient was not finite."""
        job, step, metrics = self.job, made.step, made.metrics
        weights, rate = job.schedule.weights(step), job.schedule.learning_rate(step)
        line: Line = {"step": step, "loss": float(metrics["loss"])}
        line |= job.with_ties(made.packed.objective.named(metrics), step - 1)
        line |= {k: float(metrics[k]) for k in (*TOKEN_FIGURES, "grad_norm")} | made.gradients
        faulty = [name for name in weights if not math.isfinite(line[f"{name}_loss"])]
        self._require_finite(step, "loss", line["loss"], faulty)
        self._require_finite(step, "gradient", line["grad_norm"])
        return line | {
            "learning_rate": rate if isinstance(job.setup.optimizer, AdamW) else None,
            **{f"weights/{name}": weight for name, weight in weights.items()},
            "epoch": step * len(made.packed.pairs) / len(job.order.examples),
        }

    def _profile(self, profiler: contextlib.ExitStack, made: int) -> None:
        """Traces the leader's updates after the first, which holds the compiling."""
        if made == 1 and self.options.profile_steps and self.folder and hosts.is_leader():
            scratch = profiler.enter_context(files.staged(self.folder.profile))
            profiler.enter_context(jax.profiler.trace(scratch))
        if made == 1 + self.options.profile_steps:
            profiler.close()

    def _starting_state(self, start: int) -> TrainState:
        """Evaluates the starting model on the way, unless that was done before."""
        spec, optimizer = self.job.spec, self.job.setup.optimizer
        self.evaluations.load(start)
        if not start or not self.folder:
            weights = self._starting_weights()
            self.evaluations.run(self._model(weights), 0)
            return compiled_optimizer(spec, optimizer).start(weights)
        if self.evaluations.lacks(0):
            self.evaluations.run(self._model(self._starting_weights()), 0)
        _log.info("Resuming after update %d.", start)
        return restore_state(self.folder.checkpoints, start, state_shapes(spec, optimizer))

    def _starting_weights(self) -> Weights:
        if self.job.spec.lora_rank:
            return new_adapters(self.job.spec, self.options.seed)
        return self.job.setup.model.trainable_weights()

    def _load_reference(self) -> Model:
        """The starting weights or another model's, never a checkpoint's."""
        job, reference = self.job, self.job.reference
        assert reference
        is_start = job.starts_as_reference
        spec = dataclasses.replace(
            reference.spec,
            max_length=job.longest_pair,
            attention=job.spec.attention,
            trunk_layers=job.spec.trunk_layers if is_start else 0,
        )
        return Model(
            spec, self.frozen if is_start and self.frozen else reference.borrowed_weights()
        )

    def _precompute_reference(self, start: int) -> None:
        last = min(self.options.max_steps, self.job.order.steps_to_see_all)
        for step in trange(start + 1, last + 1, desc="reference", disable=None, leave=False):
            objective, _, examples, batches = self._pack(step)
            if objective.reads_reference and self.reference.lacks(examples):
                self.reference.table(examples, list(map(self.trunk, batches)))
            if step == last or _due(step, self.options.save_steps):
                self.reference.flush()
        self.reference.release()

    def _evaluate(self, state: TrainState, step: int, logs: Logs) -> None:
        if self.evaluations.lacks(step):
            self.evaluations.run(self._model(state.weights), step)
            logs.evaluation(step, self.evaluations.at(step))

    def _pack(self, step: int) -> _Packed:
        job = self.job
        objective, pairs = (
            job.schedule.objectives[job.schedule.locate(step)[0]],
            job.order.batch(step),
        )
        examples = packed_sides(pairs, objective.reads_rejected)
        return _Packed(objective, pairs, examples, device_batches(job.spec, examples, job.shape))

    def _model(self, weights: Weights) -> Model:
        return Model(self.job.spec, self.frozen | weights)

    def _require_finite(
        self, step: int, what: str, value: float, terms: Sequence[str] = ()
    ) -> None:
        """`terms` are those that are known to be the cause."""
        if math.isfinite(value):
            return
        own = [term.name for term in self.job.schedule.own_terms if term.is_used]
        cause = f", in the term {terms[0]!r}" if terms else ""
        message = (
            f"Stopped at update {step}: the {what} became {value}, which is not finite{cause}."
        )
        if self.folder:
            message += (
                f" Checkpoints from before it are kept in {self.folder.checkpoints}, if any were "
                "due."
            )
        if suspects := [repr(name) for name in own if name in terms or not terms]:
            message += f" Check what {' and '.join(suspects)} can give on your data."
        raise Diverged(f"{message} Try a lower --learning_rate in a new --output_dir.")


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
