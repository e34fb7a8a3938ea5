"""Going on with a sweep that an earlier release, or an earlier grid, began."""

from collections.abc import Sequence
from pathlib import Path

from catto_jax.data.readers.slices import in_file_order
from catto_jax.experiments.sweep import outcomes
from catto_jax.experiments.sweep.grid import GridRun
from catto_jax.runtime import files, folders
from catto_jax.runtime.flag_files import as_text
from catto_jax.training import resuming
from catto_jax.training.folder import FORMER_DEFAULTS, RunFolder, with_former_slices


def as_begun(runs: Sequence[GridRun], folder: Path) -> list[GridRun]:
    """With the defaults that the sweep began with, and the names that earlier grids gave them."""
    if folders.stamped_version(folder, "sweep") == 1:
        former = (resuming.with_defaults(run.settings, FORMER_DEFAULTS) for run in runs)
        both = zip(runs, map(with_former_slices, former), strict=True)
        runs = [run._replace(settings=settings) for run, settings in both]
    stored = {p.stem: outcomes.read(p) for p in sorted(folder.glob("outcomes/*.json"), key=str)}
    names = {
        files.digest(_deciding(each)): name for name, each in stored.items() if "flags" in each
    }
    taken, renamed = {run.name for run in runs}, []
    for run in runs:
        name = names.get(files.digest(run.deciding), run.name)
        if name not in taken and run.name not in stored:
            taken.add(name)
            run = run._replace(name=name)
        renamed.append(run)
    return renamed


def outcome_of(folder: Path, name: str, fit_on: str = "") -> outcomes.Outcome:
    """As today's version has it. What the first lacked comes from the run's folder, if any."""
    outcome = outcomes.read(outcomes.path_of(folder, name))
    if outcome["status"] != "finished":
        return outcome
    if "context" not in outcome:
        place, step = RunFolder(str(folder / name)), outcome["measures"]["step"] or 0
        sets = dict.fromkeys(key.split("/")[0] for key in outcome["measures"] if "/" in key)
        before, after = (outcomes.stored_sets(place, each, sets) for each in (0, step))
        outcome = outcomes.measured(before, after, place.history(step), fit_on) | outcome
    return outcome | {"flags": _deciding(outcome)}


def _deciding(outcome: outcomes.Outcome) -> dict[str, str]:
    """Version 1 left out what was then the default."""
    if outcome["format_version"] > 1:
        return dict(outcome["flags"])
    values = {name: as_text(value) for name, value in FORMER_DEFAULTS.items()} | outcome["flags"]
    return values | {"train_data": in_file_order(values["train_data"])}
