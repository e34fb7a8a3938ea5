"""Running a sweep: all runs are checked first, and one that fails does not stop the rest."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from catto_jax import files, flagfile, folders, hosts
from catto_jax.data.records import Pair
from catto_jax.errors import OUT_OF_MEMORY, Busy, LostProcess, Preempted, UserError
from catto_jax.options import DataOptions, ModelOptions, SweepOptions
from catto_jax.recipes.sweep import results
from catto_jax.recipes.sweep.grid import Run, runs_of
from catto_jax.recipes.sweep.measures import measures
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import read_inputs
from catto_jax.training.run import train

_INPUTS = (
    *("train_data", "eval_data", "reference_model", "lora_layers"),
    *(field.name for kind in (DataOptions, ModelOptions) for field in dataclasses.fields(kind)),
)

_log = logging.getLogger(__name__)


def sweep(options: SweepOptions) -> dict[str, Any]:
    folder = files.shared_path(options.output_dir)
    with hosts.sharing_errors():
        runs = runs_of(options)
        own = runs[options.shard_index :: options.num_shards]
        _check(runs, folder, options.fit_temperature_on)
    with contextlib.ExitStack() as locks:
        hosts.on_leader(lambda: _claim(folder, options, locks))
        for number, run in enumerate(own, 1):
            _log.info("Run %d of %d: %s", number, len(own), run.name)
            _attempt(run, folder, options.fit_temperature_on)
            hosts.on_leader(lambda: results.write_tables(folder, runs))
        result = hosts.on_leader(lambda: results.write_all(folder, runs, flagfile.render(options)))
    if own and all(run.name in result["failed"] for run in own):
        raise UserError(f"Every run failed; {result['results']} says why.")
    return result


def _check(runs: Sequence[Run], folder: Path, fit_on: str) -> None:
    """Opens each distinct model and file once, and compares each run with what its folder holds."""
    distinct = {tuple(getattr(run.options, name) for name in _INPUTS): run for run in runs}
    for run in distinct.values():
        held_out = read_inputs(run.options).held_out
        if fit_on and (fit_on not in held_out or isinstance(held_out[fit_on][1][0], Pair)):
            raise UserError(
                f"--fit_temperature_on={fit_on} must name a set of questions in --eval_data "
                f"({', '.join(held_out) or 'which is empty'})."
            )
    for run in runs:
        place = RunFolder(run.options.output_dir)
        outcome = results.read_outcome(folder, run)
        if outcome["status"] == "failed" or not (old := place.record()):
            continue
        auto = run.options.dtype == "auto"
        new = dataclasses.replace(run.options, dtype=old.options.dtype) if auto else run.options
        place.check_flags(old.options, new)
        if outcome["status"] == "finished" and outcome["length"] != _length(run):
            raise UserError(
                f"{place.path} is finished, with another --max_steps or --num_train_epochs. "
                "Name a new --output_dir, or put that flag in the grid."
            )


def _length(run: Run) -> list[float]:
    return [run.options.max_steps, 0 if run.options.max_steps else run.options.num_train_epochs]


def _claim(folder: Path, options: SweepOptions, locks: contextlib.ExitStack) -> None:
    """Shards share the folder, so each locks a name of its own."""
    folders.stamp(folder, "sweep")
    locks.enter_context(folders.locked(folder / ".shards" / str(options.shard_index), folder))


def _attempt(run: Run, folder: Path, fit_on: str) -> None:
    before = hosts.on_leader(lambda: _status(run, folder))
    if before == "finished" and not files.shared_path(run.options.output_dir).exists():
        return  # Its folder was cleared away, or is on the machine that ran it.
    try:
        finished = train(run.options)
    except (Preempted, LostProcess, Busy):
        raise
    except (UserError, RuntimeError) as error:
        foreseen = isinstance(error, UserError) or "RESOURCE_EXHAUSTED" in str(error)
        if before == "finished" or not foreseen:
            raise
        reason = str(error) if isinstance(error, UserError) else OUT_OF_MEMORY
        _log.warning("%s failed: %s", run.name, reason)
        hosts.on_leader(lambda: results.write_outcome(folder, run, status="failed", error=reason))
        return
    hosts.on_leader(
        lambda: results.write_outcome(
            folder, run, status="finished", length=_length(run), measures=measures(finished, fit_on)
        )
    )


def _status(run: Run, folder: Path) -> str:
    """A failed run is tried again: from its checkpoint, or anew if it has none."""
    status, place = results.read_outcome(folder, run)["status"], RunFolder(run.options.output_dir)
    if status == "failed" and not place.saved_step:
        files.remove(place.metrics)
    return status
