"""Running a sweep: all runs are checked first, and one that fails does not stop the rest."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from catto_jax.data.settings import DataSettings
from catto_jax.experiments.sweep import earlier, results
from catto_jax.experiments.sweep.effects import Reading, check_effects
from catto_jax.experiments.sweep.grid import Run, runs_of
from catto_jax.experiments.sweep.measures import context, measures
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.settings import ModelSettings
from catto_jax.runtime import files, flag_files, folders, hosts
from catto_jax.runtime.errors import (
    OUT_OF_MEMORY,
    Busy,
    CannotSave,
    Diverged,
    LostProcess,
    Preempted,
    UserError,
)
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import read_inputs
from catto_jax.training.programs import Program
from catto_jax.training.recipe import Setup
from catto_jax.training.run import train
from catto_jax.training.stages import Schedule

_SECONDS_BETWEEN_TABLES = 60
_INPUTS = (
    *(
        "train_data",
        "eval_data",
        "held_out_share",
        "reference_model",
        "lora_layers",
        "rcft_steps",
        "report_to",
    ),
    *(field.name for kind in (DataSettings, ModelSettings) for field in dataclasses.fields(kind)),
)

_log = logging.getLogger(__name__)


def sweep(options: SweepSettings) -> dict[str, Any]:
    folder, fit_on = files.shared_path(options.output_dir), options.fit_temperature_on
    with hosts.sharing_errors():
        runs = earlier.as_begun(runs_of(options), folder)
        own = runs[options.shard_index :: options.num_shards]
        warnings = check_effects(runs, _check_inputs(runs, fit_on))
        warnings += earlier.check(runs, own, folder, fit_on)
        programs = _programs(runs)
    with contextlib.ExitStack() as locks:
        hosts.on_leader(lambda: _claim(folder, options, locks))
        for warning in warnings if hosts.is_leader() else ():
            _log.warning("Warning: %s", warning)
        due, models = 0.0, dict[ModelSettings, LanguageModel]()
        for number, run in enumerate(own, 1):
            _log.info("Run %d of %d: %s", number, len(own), run.name)
            _attempt(run, folder, fit_on, programs, models)
            if hosts.anyone(time.monotonic() >= due):
                hosts.on_leader(lambda: results.write_tables(folder, runs, fit_on))
                due = time.monotonic() + _SECONDS_BETWEEN_TABLES
        flags = flag_files.render(options)
        result = hosts.on_leader(lambda: results.write_all(folder, runs, fit_on, flags, warnings))
    if own and all(run.name in result["failed"] for run in own):
        raise UserError(f"Every run failed; {result['results']} says why.")
    return result


def _check_inputs(runs: Sequence[Run], fit_on: str) -> dict[str, Reading]:
    """Opens each distinct model and file once, for each set of terms."""
    keys = [(*(getattr(run.options, name) for name in _INPUTS), *_used_terms(run)) for run in runs]
    readings = {}
    for key, run in dict(zip(keys, runs, strict=True)).items():
        inputs = read_inputs(run.setup())
        held_out, readings[key] = inputs.held_out, Reading.of(inputs)
        if fit_on and (
            fit_on not in held_out or held_out[fit_on].holds_pairs or held_out[fit_on].generates
        ):
            raise UserError(
                f"`fit_temperature_on={fit_on!r}` must name a set of questions with options in "
                f"`eval_data` ({', '.join(held_out) or 'which is empty'})."
            )
    return {run.name: readings[key] for key, run in zip(keys, runs, strict=True)}


def _used_terms(run: Run) -> tuple[str, ...]:
    """What decides the functions that a run's first stage computes."""
    options, own = run.options, run.own.weighted(run.options.term_weights).terms
    terms = (*Schedule(options).stages[0].terms, *own)
    return options.calibration, options.terms, *(term.name for term in terms if term.is_used)


def _programs(runs: Sequence[Run]) -> tuple[Program, ...]:
    """Every term that any run uses. Each run compiles them all in, so the update compiles once."""
    distinct = {_used_terms(run): run.setup() for run in runs}
    firsts = (
        Schedule(dataclasses.replace(each.options, max_steps=0), each.own.terms).objectives
        for each in distinct.values()
    )
    return tuple({p for each in firsts for objective in each.values() for p in objective.programs})


def _claim(folder: Path, options: SweepSettings, locks: contextlib.ExitStack) -> None:
    """Shards share the folder, so each locks a name of its own."""
    folders.stamp(folder, "sweep", results.FORMAT_VERSION)
    locks.enter_context(folders.locked(folder / ".shards" / str(options.shard_index), folder))


def _sharing_weights(setup: Setup, kept: dict[ModelSettings, LanguageModel]) -> Setup:
    """LoRA leaves a model's weights as they are, so one run hands them on to the next."""
    options = setup.model.options
    if not setup.options.lora_rank or options not in kept:
        kept.clear()
    if not setup.options.lora_rank:
        return setup
    _ = kept.setdefault(options, setup.model).weights
    return dataclasses.replace(setup, model=kept[options])


def _attempt(
    run: Run,
    folder: Path,
    fit_on: str,
    programs: Sequence[Program],
    models: dict[ModelSettings, LanguageModel],
) -> None:
    before = hosts.on_leader(lambda: _status(run, folder))
    if before == "finished" and not files.shared_path(run.options.output_dir).exists():
        return  # Its folder was cleared away, or is on the machine that ran it.
    try:
        setup = dataclasses.replace(run.setup(), spare=programs)
        finished = train(setup if before == "finished" else _sharing_weights(setup, models))
    except (Preempted, LostProcess, Busy, CannotSave):
        raise
    except (UserError, RuntimeError) as error:
        foreseen = isinstance(error, UserError) or "RESOURCE_EXHAUSTED" in str(error)
        # Of several processes, the others may not have met it, and would wait for ever.
        alike = jax.process_count() == 1 or isinstance(error, hosts.SharedError | Diverged)
        if before == "finished" or not (foreseen and alike):
            raise
        reason = str(error) if isinstance(error, UserError) else OUT_OF_MEMORY
        _log.warning("%s failed: %s", run.name, reason)
        hosts.on_leader(lambda: results.write_outcome(folder, run, status="failed", error=reason))
        return

    def record() -> None:
        place, measured = RunFolder(run.options.output_dir), measures(finished, fit_on)
        results.write_outcome(
            folder,
            run,
            status="finished",
            flags=run.deciding,
            contents=earlier.contents_of(place, measured, fit_on),
            measures=measured,
            context=context(place, measured, fit_on),
        )

    hosts.on_leader(record)


def _status(run: Run, folder: Path) -> str:
    """A failed run is tried again: from its checkpoint, or anew if it has none."""
    status, place = results.read_outcome(folder, run)["status"], RunFolder(run.options.output_dir)
    if status == "failed" and not place.saved_step:
        files.remove(place.metrics)
    return status
