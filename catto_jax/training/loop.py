"""The training loop."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import jax

from catto_jax.models.decoder import Model
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Preempted
from catto_jax.runtime.progress import progress
from catto_jax.training import preemption
from catto_jax.training.checkpoints import Saver
from catto_jax.training.evaluation import Evaluations
from catto_jax.training.job import Job
from catto_jax.training.learner import Learner, Line, Packed
from catto_jax.training.logs import Logs, open_logs
from catto_jax.training.step import (
    global_norm,
)

_log = logging.getLogger(__name__)


class Loop:
    """Takes a job from its latest checkpoint to its last update. Without a folder it saves none."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, job.settings
        self.folder = folder = job.folder
        self.history: list[Line] = []  # Of the updates that `run` made.
        self.learner = learner = Learner(job, folder.path if folder else None)
        if learner.frozen_states:
            scored = (each.examples for each in job.eval_sets if not each.generates)
            learner.frozen_states.require_room([*job.to_cache, *itertools.chain(*scored)])
        results = folder.evaluations if folder else None
        self.evaluations = Evaluations(job, results, learner.reference, learner.trunk)

    def run(self) -> Model:
        """Returns the trained model, which the last checkpoint also holds."""
        settings, folder, learner = self.settings, self.folder, self.learner
        start = hosts.on_leader(lambda: folder.saved_step) if folder else 0
        learner.trunk.fill(self.job.to_cache)
        self._begin(start)
        if settings.precompute_ref_log_probs:
            self._precompute_reference(start)

        with contextlib.ExitStack() as held, contextlib.ExitStack() as profiler:
            ask, saver = preemption.never, None
            if folder:
                ask = held.enter_context(preemption.watch())
                saver = Saver(folder.checkpoints, settings.save_total_limit)
                held.callback(saver.close)
            earlier = {step: self.evaluations.at(step) for step in self.evaluations.steps()}
            logs = held.enter_context(open_logs(folder, self.job, start, earlier))

            if _due(start, settings.eval_steps):  # A pre-emption skips it.
                self._evaluate(start, logs)
            # The host reads an update's metrics and signals while the devices make the next one.
            unread: list[Callable[[], Line]] = []
            preempted = preemption.never()
            for step, line in self._updates(start):
                unread.append(line)
                last, stop = step == settings.max_steps, preempted()
                waits = last or stop or self._waits_after(step, start)
                while len(unread) > (0 if waits else 1):
                    logs.update(unread.pop(0)())
                self._profile(profiler, step - start)
                preempted = ask()
                stop = preempted() if waits else None
                if last or step >= self.job.order.steps_to_see_all:
                    learner.reference.release()
                if not last and not stop and _due(step, settings.eval_steps):
                    self._evaluate(step, logs)
                if last or stop or _due(step, settings.save_steps):
                    norm = global_norm(learner.state.weights)
                    learner.require_finite(step, "weights", float(norm))
                    logs.sync()
                    learner.reference.flush()
                    if saver:
                        saver.save(step, learner.state)
                if stop:
                    break
            learner.free_gradient()
            if saver:
                saver.wait()  # So that the save's copy of the state is gone before more work.
            if not ask()():
                self._evaluate(settings.max_steps, logs)
            if cause := ask()():
                raise Preempted(cause, int(learner.state.step))
        self.history = logs.history
        return learner.model

    @property
    def _runs_ahead(self) -> bool:
        return not self.job.spec.on_cpu

    def _waits_after(self, step: int, start: int) -> bool:
        """Whether the host lets the devices finish that update before it gives them more."""
        settings = self.settings
        is_due = _due(step, settings.eval_steps) or _due(step, settings.save_steps)
        return is_due or step - start <= 1 + settings.profile_steps or not self._runs_ahead

    def _updates(self, start: int) -> Iterator[tuple[int, Callable[[], Line]]]:
        """Each step that the devices have been given, and what fetches its line for the log."""
        job, last, upcoming = self.job, self.settings.max_steps, None
        for step in range(start + 1, last + 1):
            fetch = self.learner.update(upcoming or self._pack(step))
            if job.feed.streams and last <= job.order.steps_to_see_all:
                self.learner.reference.forget_new()
            if step < last:
                upcoming = self._pack(step + 1)  # On the host, while the devices work.
            yield step, functools.partial(self._line, step, fetch)

    def _line(self, step: int, fetch: Callable[[], Line]) -> Line:
        return fetch() | {"epoch": step * self.settings.batch_size / len(self.job.order.examples)}

    def _profile(self, profiler: contextlib.ExitStack, made: int) -> None:
        """Traces the leader's updates after the first, which holds the compiling."""
        if made == 1 and self.settings.profile_steps and self.folder and hosts.is_leader():
            scratch = profiler.enter_context(files.staged(self.folder.profile))
            profiler.enter_context(jax.profiler.trace(scratch))
        if made == 1 + self.settings.profile_steps:
            profiler.close()

    def _begin(self, start: int) -> None:
        """Evaluates the starting model on the way, unless that was done before."""
        learner = self.learner
        self.evaluations.load(start)
        if not start or not self.folder:
            weights = learner.starting_weights()
            self.evaluations.run(learner.model_with(weights), 0)
            learner.begin(weights)
            return
        if self.evaluations.lacks(0):
            self.evaluations.run(learner.model_with(learner.starting_weights()), 0)
        _log.info("Resuming after update %d.", start)
        learner.restore(self.folder.checkpoints, start)

    def _precompute_reference(self, start: int) -> None:
        reference, trunk = self.learner.reference, self.learner.trunk
        last = min(self.settings.max_steps, self.job.order.steps_to_see_all)
        with progress("reference", last, start, unit="update") as advance:
            for step in range(start + 1, last + 1):
                _, objective, _, (group,) = self._pack(step)
                if objective.reads_reference and reference.lacks(group.examples):
                    reference.table(group.examples, list(map(trunk, group.batches)))
                if step == last or _due(step, self.settings.save_steps):
                    reference.flush()
                advance(1)
        reference.release()

    def _evaluate(self, step: int, logs: Logs) -> None:
        if self.evaluations.lacks(step):
            self.evaluations.run(self.learner.model, step)
            logs.evaluation(step, self.evaluations.at(step))

    def _pack(self, step: int) -> Packed:
        return self.learner.pack(step, self.job.order.batch(step))


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
