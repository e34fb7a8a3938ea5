"""What a sweep's folder holds already, and whether today's flags and files still give it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.experiments.sweep import results
from catto_jax.experiments.sweep.grid import NAMING, Run
from catto_jax.methods.stages import REMEDY
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.training import resuming
from catto_jax.training.folder import FORMER_DEFAULTS, Record, RunFolder, with_former_slices
from catto_jax.training.job import prepare_job, read_inputs
from catto_jax.training.run import check_resume

_OF_THE_RECORD = ("fingerprints", "terms", "programs", "verbatim_chats")


def as_begun(runs: Sequence[Run], folder: Path) -> list[Run]:
    """With the defaults that the sweep began with, and the names that earlier grids gave them."""
    if folders.stamped_version(folder, "sweep") == 1:
        former = (resuming.with_defaults(run.options, FORMER_DEFAULTS) for run in runs)
        both = zip(runs, map(with_former_slices, former), strict=True)
        runs = [run._replace(options=options) for run, options in both]
    names = {
        files.digest(outcome["flags"]): path.stem
        for path in sorted((folder / "outcomes").glob("*.json"), key=str)
        if (outcome := results.outcome_in(path))["status"] == "finished"
    }
    taken, renamed = {run.name for run in runs}, []
    for run in runs:
        name = names.get(files.digest(run.deciding), run.name)
        if name not in taken and results.read_outcome(folder, run)["status"] == "pending":
            taken.add(name)
            options = dataclasses.replace(run.options, output_dir=str(folder / name))
            run = run._replace(name=name, options=options)
        renamed.append(run)
    return renamed


def contents_of(place: RunFolder, measured: Mapping[str, Any], fit_on: str) -> dict[str, Any]:
    """Hashes of all that a finished run was made from. They outlast its folder."""
    record = place.record()
    assert record
    stored = place.evaluations.glob(f"*/{record.options.max_steps}.json")
    sets = {p.parent.name: files.read_json(p)["data"] for p in stored}
    sets = {name: data for name, data in sets.items() if f"{name}/n" in measured}
    return {name: getattr(record, name) for name in _OF_THE_RECORD} | {
        "sets": sets,
        "fit_on": fit_on,
    }


def check(runs: Sequence[Run], own: Sequence[Run], folder: Path, fit_on: str) -> list[str]:
    """Refuses, before any run trains, what would put unlike runs in one table. Returns warnings.

    `own` are this shard's runs.
    """
    outcomes = {run.name: results.read_outcome(folder, run) for run in runs}
    unfinished = [run for run in own if outcomes[run.name]["status"] != "finished"]
    own_names, unknown = {run.name for run in own}, []
    distinct: dict[str, tuple[Run, Record | None]] = {}
    for run in runs:
        place, outcome = RunFolder(run.options.output_dir), outcomes[run.name]
        old = place.record() if outcome["status"] != "failed" else None
        resumed = old if run.name in own_names else None
        _check_flags(run, place, old, outcome, by_content=bool(resumed) or "contents" in outcome)
        named = [getattr(run.options, name) for name in (*NAMING, "max_steps", "eval_data")]
        if resumed:
            distinct[files.digest(resumed.fingerprints, resumed.programs, named)] = run, resumed
        elif "contents" in outcome:
            distinct[files.digest(outcome["contents"], bool(old), named)] = run, None
        elif outcome["status"] == "finished" and not old:
            unknown.append(run.name)
    has_new_runs = any(not RunFolder(run.options.output_dir).record() for run in unfinished)
    for run, resumed in distinct.values():
        if resumed:
            _check_resume(run, resumed, has_new_runs)
        else:
            _check_outcome(run, outcomes[run.name]["contents"], folder, fit_on)
    if not unknown or len(unknown) == len(runs):
        return []
    return [
        f"{len(unknown)} run(s) were finished by an earlier release and their folders are gone "
        f"(first: {unknown[0]}), so nothing shows that they had today's data. To train one again, "
        "delete its file in outcomes/."
    ]


def _check_flags(
    run: Run, place: RunFolder, old: Record | None, outcome: Mapping[str, Any], by_content: bool
) -> None:
    """`by_content`: the model and the data are compared themselves, so they may have moved."""
    if outcome["status"] == "pending" and old:
        options = resuming.with_defaults(run.options, old.options.recorded())
        dtype = old.options.dtype if options.dtype == "auto" else options.dtype
        resuming.check_flags(place, old.options, dataclasses.replace(options, dtype=dtype))
    if outcome["status"] == "finished":
        differing = {name for name, _ in outcome["flags"].items() ^ run.deciding.items()}
        if differing := differing - set(NAMING if by_content else ()):
            raise UserError(
                f"{place.path} was finished with another --{', --'.join(sorted(differing))}. "
                "Name a new `output_dir`, or put that flag in the grid."
            )


def _check_resume(run: Run, old: Record, has_new_runs: bool) -> None:
    place, setup = RunFolder(run.options.output_dir), run.setup()
    try:
        check_resume(setup, place, old)
    except Changed as error:
        raise Changed(place.path, error.differences, REMEDY) from None
    if old.verbatim_chats and has_new_runs:
        anew = prepare_job(
            setup, read_inputs(setup, old._replace(verbatim_chats=False)), None, None
        )
        if anew.record.fingerprints["tokens"] != old.fingerprints["tokens"]:
            raise UserError(
                f"{place.path} was begun when this model's chats gave other tokens, so new runs "
                "could not be compared with it. Keep `grid` to the runs that have begun, or name a "
                "new `output_dir`."
            )


def _check_outcome(run: Run, contents: Mapping[str, Any], folder: Path, fit_on: str) -> None:
    place, setup = RunFolder(run.options.output_dir), run.setup()
    then = Record(setup.options, **{name: contents[name] for name in _OF_THE_RECORD})
    job = prepare_job(setup, read_inputs(setup, then), None, None)
    differences = list(resuming.changed_contents(then, job.record))
    if not place.path.exists():  # Otherwise its own shard measures it again.
        now = {each.name: each.fingerprint for each in job.eval_sets}
        changed = [name for name, data in contents["sets"].items() if now.get(name, data) != data]
        differences += [f"the rows or settings of the set {name!r}" for name in changed]
        if contents["fit_on"] not in ("", fit_on) and fit_on:
            differences.append(f"`fit_temperature_on` was {contents['fit_on']!r}")
    if differences:
        again = f"{REMEDY}; to train it again, delete {folder / 'outcomes' / run.name}.json"
        raise Changed(place.path, differences, REMEDY if place.path.exists() else again)
