"""What is refused before any run trains: runs that are the same, and runs that are not alike."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax import __version__
from catto_jax.experiments.sweep import outcomes
from catto_jax.experiments.sweep.grid import NAMING, GridRun
from catto_jax.experiments.sweep.outcomes import Outcome
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.settings import ModelSettings
from catto_jax.runtime import files
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.runtime.progress import progress
from catto_jax.training import resuming
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.job import Job
from catto_jax.training.programs import Program, traced_form
from catto_jax.training.settings import TrainSettings
from catto_jax.training.terms import Term

# These change the speed and the rounding. A sweep may compare that, so they are never refused.
_OF_SPEED = {"mesh", "attention", "row_length", "remat", "cache_states", "precompute_ref_log_probs"}
_OF_THE_RECORD = ("fingerprints", "terms", "programs", "verbatim_chats")
_REMEDY = "give it the settings and the files that it began with"
_SHOWN = 8  # Names in one warning.


class Checked(NamedTuple):
    contents: dict[str, dict[str, Any]]  # By run: hashes of all that it is made from.
    same_as: dict[str, str]  # By run: the first that has its updates and its sets.
    programs: tuple[Program, ...]  # Every term that any run begins with.
    warnings: list[str]


def check(
    runs: Sequence[GridRun],
    stored: Mapping[str, Outcome],
    folder: Path | None,
    scratch: Path,
    fit_on: str,
) -> Checked:
    """Reads and checks all that each run needs. It writes only to `scratch` and to a cache."""
    contents, programs, open_model = {}, set[Program](), functools.cache(LanguageModel)
    unfinished = (name for name, each in stored.items() if each["status"] != "finished")
    has_new_runs = folder and any(not RunFolder(str(folder / name)).record() for name in unfinished)
    with progress("Checking", len(runs), unit="run") as advance:
        for run in runs:
            settings = run.settings
            if isinstance(settings.model, str):  # Its tokenizer and its hash are read once.
                model = open_model(settings.part(ModelSettings))
                settings = dataclasses.replace(settings, model=model)
            if not (settings.cache_dir and files.shared_path(settings.cache_dir).exists()):
                settings = dataclasses.replace(settings, cache_dir=str(scratch / "cache"))
            unbegun = dataclasses.replace(
                settings, output_dir=str(scratch / "run") if folder else ""
            )
            if folder and stored[run.name]["status"] != "failed":
                job = _going_on(run, unbegun, stored[run.name], folder, fit_on)
            else:
                job = Job(unbegun)
            if has_new_runs and job.record.verbatim_chats:
                _check_chats(job, unbegun, run.name)
            _check_fit(job, fit_on)
            contents[run.name] = _contents(job, fit_on)
            first = job.schedule.objectives.get(job.schedule.stages[0])
            programs.update(first.programs if first else ())
            advance(1)
    firsts: dict[str, str] = {}
    same_as = {
        name: firsts.setdefault(files.digest(each["key"], each["sets"]), name)
        for name, each in contents.items()
    }
    warnings = [*_check_effects(runs, same_as), *_unknown(stored, folder)]
    return Checked(contents, same_as, tuple(programs), warnings)


def _contents(job: Job, fit_on: str) -> dict[str, Any]:
    """A key holds traced programs, so it compares only with one of the same `key_maker`."""
    tracer = traced_form(Term("any", lambda pairs: pairs.chosen.logp))["tracer"]
    return {name: getattr(job.record, name) for name in _OF_THE_RECORD} | {
        "sets": {each.name: each.fingerprint for each in job.eval_sets},
        "fit_on": fit_on,
        "key": job.key,
        "key_maker": [__version__, tracer, job.spec.dtype],
    }


def _going_on(
    run: GridRun, unbegun: TrainSettings, outcome: Outcome, folder: Path, fit_on: str
) -> Job:
    """Refuses what would change a run that has begun, or finished, whatever is left of it."""
    place, then = RunFolder(str(folder / run.name)), outcome.get("contents")
    begun = place.record()
    if outcome["status"] == "finished":
        differing = {name for name, _ in outcome["flags"].items() ^ run.deciding.items()}
        # A model or data that can be compared itself may have moved.
        if differing := differing - set(NAMING if begun or then else ()):
            raise UserError(
                f"{place.path} was finished with another {_listed(sorted(differing))}. Name a new "
                "`output_dir`, or put that setting in the grid."
            )
    if begun or not then:
        try:
            return Job(dataclasses.replace(unbegun, output_dir=str(place.path)))
        except Changed as error:
            raise Changed(place.path, error.differences, _REMEDY) from None

    record = Record(unbegun, **{name: then[name] for name in _OF_THE_RECORD})
    job = Job(unbegun, like=record)
    now = _contents(job, fit_on)
    found = [*resuming.changed_contents(record._replace(settings=job.record.settings), job.record)]
    if not found and then.get("key_maker") == now["key_maker"] and then["key"] != now["key"]:
        found.append("the optimizer, or the schedule of a weight")
    changed = (name for name, data in then["sets"].items() if now["sets"].get(name, data) != data)
    found += [f"the rows or settings of the set {name!r}" for name in changed]
    if fit_on and then["fit_on"] not in ("", fit_on):
        found.append(f"`fit_temperature_on` was {then['fit_on']!r}")
    if found:
        again = f"to train it again, delete {outcomes.path_of(folder, run.name)}"
        raise Changed(place.path, found, f"{_REMEDY}; {again}")
    return job


def _check_chats(job: Job, unbegun: TrainSettings, name: str) -> None:
    anew = Job(unbegun, like=job.record._replace(verbatim_chats=False))
    if anew.record.fingerprints["tokens"] != job.record.fingerprints["tokens"]:
        raise UserError(
            f"The run {name} was begun when this model's chats gave other tokens, so new runs "
            "could not be compared with it. Keep `grid` to the runs that have begun, or name a "
            "new `output_dir`."
        )


def _check_fit(job: Job, fit_on: str) -> None:
    usable = [each.name for each in job.eval_sets if not (each.holds_pairs or each.generates)]
    if fit_on and fit_on not in usable:
        raise UserError(
            f"`fit_temperature_on={fit_on!r}` must name a set of questions with options in "
            f"`eval_data` ({', '.join(usable) or 'which has none'})."
        )


def _check_effects(runs: Sequence[GridRun], same_as: Mapping[str, str]) -> list[str]:
    """Refuses a setting that has no effect anywhere in the grid. Warns of other equal runs."""
    values = {run.name: run.recorded for run in runs}

    def differing(names: Sequence[str]) -> list[str]:
        keys = dict.fromkeys(key for name in names for key in values[name])
        return [key for key in keys if len({values[name].get(key) for name in names}) > 1]

    def has_no_effect(setting: str) -> bool:
        """Judged by the runs that differ in nothing else."""
        groups = collections.defaultdict(list)
        for name, own in values.items():
            groups[tuple(own.get(key) for key in swept if key != setting)].append(same_as[name])
        return {len({*each}) for each in groups.values() if len(each) > 1} == {1}

    swept, alike = differing([*values]), collections.defaultdict(list)
    for name, first in same_as.items():
        alike[first].append(name)
    if inert := [k for k in swept if k not in _OF_SPEED and (len(alike) == 1 or has_no_effect(k))]:
        raise UserError(
            f"`grid` would compare runs that are the same: {_listed(inert)} has no effect on their "
            "updates. Take it out of the grid, or turn on what it acts on."
        )
    return [
        f"These runs are the same, apart from rounding: {'; '.join(names[:_SHOWN])}"
        f"{f'; and {len(names) - _SHOWN} more' if names[_SHOWN:] else ''}. They differ only in "
        f"{_listed(differing(names))}, and never count as separate seeds."
        for names in alike.values()
        if len(names) > 1
    ]


def _unknown(stored: Mapping[str, Outcome], folder: Path | None) -> list[str]:
    unknown = [
        name
        for name, each in stored.items()
        if each["status"] == "finished" and "contents" not in each
        if folder and not (folder / name).exists()
    ]
    if not 0 < len(unknown) < len(stored):
        return []
    return [
        f"{len(unknown)} run(s) were finished by an earlier release and their folders are gone "
        f"(first: {unknown[0]}), so nothing shows that they had today's data. To train one again, "
        "delete its file in outcomes/."
    ]


def _listed(settings: Sequence[str]) -> str:
    return " or ".join(f"`{name}`" for name in settings)
