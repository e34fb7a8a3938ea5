"""`train`'s loop round a `Trainer`."""

import contextlib
import itertools
import logging
from collections.abc import Callable

import jax

from catto_jax.models.decoder import Model
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Preempted
from catto_jax.runtime.progress import progress
from catto_jax.training import preemption
from catto_jax.training.checkpoints import Saver
from catto_jax.training.diagnostics import Line, require_finite
from catto_jax.training.evaluation import Evaluations
from catto_jax.training.job import Job
from catto_jax.training.logs import Logs
from catto_jax.training.probe import Probe, final_probe
from catto_jax.training.step import global_norm
from catto_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


def make_updates(job: Job) -> tuple[Model, list[Line], Evaluations, Probe | None]:
    """From the job's latest checkpoint to its last update. Without a folder it saves none.

    What it returns does not hold the optimiser's state, which an export has no room for. The model
    is without the probe's temperature.
    """
    settings, folder, order = job.settings, job.folder, job.feed.order
    trainer, start = (
        Trainer.of_job(job),
        hosts.on_leader(lambda: folder.saved_step) if folder else 0,
    )
    evaluations = _begin(job, trainer, start)
    if settings.precompute_ref_log_probs and not job.schedule.reads_kl:
        _precompute_reference(job, trainer, start)

    with contextlib.ExitStack() as held, contextlib.ExitStack() as profiler:
        ask, saver = preemption.never, None
        if folder:
            ask = held.enter_context(preemption.watch())
            saver = Saver(folder.checkpoints, settings.save_total_limit)
            held.callback(saver.close)
        logs = Logs(job, start, evaluations.results, held)
        # A pre-emption skips it. The last one comes after any temperature.
        if start < settings.max_steps and _due(start, settings.eval_steps):
            logs.evaluation(start, evaluations.run(trainer.current, start))

        # The host reads an update's metrics and signals while the devices make the next one.
        unread: list[Callable[[], Line]] = []
        preempted, upcoming = preemption.never(), None
        for step in range(start + 1, settings.max_steps + 1):
            unread.append(trainer.update(upcoming or job.pack(step, order.batch(step))))
            if job.feed.streams and settings.max_steps <= order.steps_to_see_all:
                trainer.reference.forget_new()
            if not (last := step == settings.max_steps):  # On the host, while the devices work.
                upcoming = job.pack(step + 1, order.batch(step + 1))
            stop = preempted()
            waits = last or stop or _waits_after(job, step, start)
            while len(unread) > (0 if waits else 1):
                line = unread.pop(0)()
                epoch = line["step"] * settings.batch_size / len(order.examples)
                logs.update(line | {"epoch": epoch})
            _profile(job, profiler, step - start)
            preempted = ask()
            stop = preempted() if waits else None
            if (last or step >= order.steps_to_see_all) and not job.schedule.reads_kl:
                trainer.reference.release()
            if not last and not stop and _due(step, settings.eval_steps):
                logs.evaluation(step, evaluations.run(trainer.current, step))
            if last or stop or _due(step, settings.save_steps):
                require_finite(job, step, "weights", float(global_norm(trainer.state.weights)))
                logs.sync()
                trainer.reference.flush()
                if saver:
                    saver.save(step, trainer.state)
            if stop:
                break

        trainer.compiled.grads = {}  # Frees their memory.
        if saver:
            saver.wait()  # So that the save's copy of the state is gone before more work.
        if not ask()():
            probe, end = final_probe(job, trainer), settings.max_steps
            temperature = probe.temperature if probe else None
            logs.evaluation(end, evaluations.run(trainer.current, end, temperature))
        if cause := ask()():
            raise Preempted(cause, int(trainer.state.step))
    trainer.reference.release()
    return trainer.current, logs.history, evaluations, probe


def _begin(job: Job, trainer: Trainer, start: int) -> Evaluations:
    """Evaluates the starting model on the way, unless that was done before."""
    if trainer.frozen_states:
        scored = (each.examples for each in job.eval_sets if not each.generates)
        trainer.frozen_states.require_room([*job.to_cache, *itertools.chain(*scored)])
    trainer.trunk.fill(job.to_cache)
    evaluations = Evaluations(job, start, trainer.reference, trainer.trunk)
    if start and job.folder:
        if evaluations.lacking(0):
            evaluations.run(trainer.model_with(job.starting_weights()), 0)
        if not job.schedule.reads_reference:  # Later there may be no room for it.
            evaluations.fill_reference(trainer.model_with({}))
        _log.info("Resuming after update %d.", start)
        trainer.load_checkpoint(job.folder, start)
    else:
        weights = job.starting_weights()
        evaluations.run(trainer.model_with(weights), 0)
        trainer.begin(weights)
    return evaluations


def _precompute_reference(job: Job, trainer: Trainer, start: int) -> None:
    reference, order = trainer.reference, job.feed.order
    last = min(job.settings.max_steps, order.steps_to_see_all)
    with progress("reference", last, start, unit="update") as advance:
        for step in range(start + 1, last + 1):
            _, objective, _, (group,) = job.pack(step, order.batch(step))
            if objective.reads_reference and reference.lacks(group.examples):
                reference.table(group.examples, list(map(trainer.trunk, group.batches)))
            if step == last or _due(step, job.settings.save_steps):
                reference.flush()
            advance(1)
    reference.release()


def _runs_ahead(job: Job) -> bool:
    return not job.spec.on_cpu


def _waits_after(job: Job, step: int, start: int) -> bool:
    """Whether the host lets the devices finish that update before it gives them more."""
    is_due = _due(step, job.settings.eval_steps) or _due(step, job.settings.save_steps)
    return is_due or step - start <= 1 + job.settings.profile_steps or not _runs_ahead(job)


def _profile(job: Job, profiler: contextlib.ExitStack, made: int) -> None:
    """Traces the leader's updates after the first, which holds the compiling."""
    if made == 1 and job.settings.profile_steps and job.folder and hosts.is_leader():
        scratch = profiler.enter_context(files.staged(job.folder.profile))
        profiler.enter_context(jax.profiler.trace(scratch))
    if made == 1 + job.settings.profile_steps:
        profiler.close()


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
