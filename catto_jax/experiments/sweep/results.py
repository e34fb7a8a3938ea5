"""A sweep's results: each run's outcome, and the tables and report made of them all."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from catto_jax.data.readers.slices import in_file_order
from catto_jax.experiments.sweep.grid import Run
from catto_jax.experiments.sweep.measures import context
from catto_jax.reports import ablation, tables
from catto_jax.reports.page import write_report
from catto_jax.reports.seeds import Setting, over_seeds
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.flag_files import as_text
from catto_jax.training.folder import FORMER_DEFAULTS, RunFolder

FORMAT_VERSION = 2  # Of the folder, and of an outcome. Version 1 had no `contents`.


def read_outcome(folder: Path, run: Run) -> dict[str, Any]:
    path = folder / "outcomes" / f"{run.name}.json"
    return outcome_in(path) if path.exists() else {"status": "pending"}


def outcome_in(path: Path) -> dict[str, Any]:
    outcome = files.read_json(path)
    if (version := outcome.get("format_version")) not in (1, FORMAT_VERSION):
        raise UserError(f"{path} was written by a newer catto_jax. Upgrade to open it.")
    if version == 1 and "flags" in outcome:  # They leave out what was then the default.
        outcome["flags"] = {k: as_text(v) for k, v in FORMER_DEFAULTS.items()} | outcome["flags"]
        outcome["flags"]["train_data"] = in_file_order(outcome["flags"]["train_data"])
    return outcome


def write_outcome(folder: Path, run: Run, **outcome: Any) -> None:
    stored = {"format_version": FORMAT_VERSION, **outcome}
    files.write_json(folder / "outcomes" / f"{run.name}.json", stored)


def write_tables(folder: Path, runs: Sequence[Run], fit_on: str) -> list[Setting]:
    """A row for each run in results.csv; a row for each setting, over its seeds, in the others."""
    outcomes = [_with_context(read_outcome(folder, run), run, fit_on) for run in runs]
    rows = [
        {"run": run.name, **_cells(run), "status": outcome["status"]}
        | outcome.get("measures", {})
        | {"error": outcome.get("error")}
        for run, outcome in zip(runs, outcomes, strict=True)
    ]
    files.write_text(folder / "results.csv", tables.as_csv(rows, last="error"))
    baselines = [
        {"run": run.name, "baseline": kind, **outcome["context"][kind]}
        for run, outcome in zip(runs, outcomes, strict=True)
        for kind in ("start", "even")
        if outcome["context"].get(kind)
    ]
    files.write_text(folder / "baselines.csv", tables.as_csv(baselines))

    settings = _settings(runs, outcomes)
    files.write_text(folder / "summary.csv", tables.as_csv([each.row() for each in settings]))
    shown = ablation.by_set(settings)
    files.write_text(folder / "results.md", tables.as_markdown(shown, ""))
    files.write_text(folder / "results.tex", tables.as_latex(shown, ""))
    return settings


def write_all(
    folder: Path, runs: Sequence[Run], fit_on: str, flags: str, warnings: Sequence[str]
) -> dict[str, Any]:
    """Also the report and its figures. Returns what `catto sweep` prints."""
    settings = write_tables(folder, runs, fit_on)
    outcomes = {run.name: read_outcome(folder, run) for run in runs}
    failed = {name: each["error"] for name, each in outcomes.items() if each["status"] == "failed"}
    counts = collections.Counter(each["status"] for each in outcomes.values())
    files.write_text(folder / "sweep.cfg", flags)
    links = [[_link(run), outcomes[run.name]["status"]] for run in runs]
    write_report(
        folder / "report.html",
        title=f"Sweep: {folder.resolve().name}",
        notes=[
            f"{len(runs)} runs: {', '.join(f'{n} {status}' for status, n in counts.items())}.",
            *(f"{name} failed: {reason}" for name, reason in failed.items()),
            *warnings,
        ],
        evaluations={},
        runs={},
        more=[
            *ablation.sections(settings, folder / "figures"),
            ("Runs", [tables.Cells(["Run, linked to its own report", "Status"], links, 2)]),
        ],
        flags=flags,
    )
    return {
        "results": str(folder / "results.csv"),
        "report": str(folder / "report.html"),
        "finished": counts["finished"],
        "pending": counts["pending"],
        "failed": failed,
    }


def _with_context(outcome: dict[str, Any], run: Run, fit_on: str) -> dict[str, Any]:
    """An outcome of version 0.1 has none, so it is taken from what is left of the run's folder."""
    if outcome["status"] != "finished" or "context" in outcome:
        return {"context": {}} | outcome
    folder = RunFolder(run.options.output_dir)
    return outcome | {"context": context(folder, outcome["measures"], fit_on)}


def _link(run: Run) -> tables.Cell:
    has_report = RunFolder(run.options.output_dir).report.exists()
    return tables.Cell(run.name, link=f"{run.name}/report.html" if has_report else "")


def _cells(run: Run) -> dict[str, Any]:
    return {k: v if type(v) in (int, float) else as_text(v) for k, v in run.settings.items()}


def _settings(runs: Sequence[Run], outcomes: Sequence[dict[str, Any]]) -> list[Setting]:
    by_setting = collections.defaultdict(list)
    for run, outcome in zip(runs, outcomes, strict=True):
        by_setting[tuple(item for item in _cells(run).items() if item[0] != "seed")].append(outcome)
    return [over_seeds(dict(flags), seeds) for flags, seeds in by_setting.items()]
