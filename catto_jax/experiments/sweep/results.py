"""A sweep's results: each run's outcome, and the tables and report made of them all."""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from catto_jax.experiments.sweep.grid import Run
from catto_jax.options.flagfile import as_text
from catto_jax.reports import ablation, tables
from catto_jax.reports.page import write_report
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

_FORMAT_VERSION = 1


def read_outcome(folder: Path, run: Run) -> dict[str, Any]:
    path = folder / "outcomes" / f"{run.name}.json"
    if not path.exists():
        return {"status": "pending"}
    if (outcome := files.read_json(path)).get("format_version") != _FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer catto_jax. Upgrade to open it.")
    return outcome


def write_outcome(folder: Path, run: Run, **outcome: Any) -> None:
    stored = {"format_version": _FORMAT_VERSION, **outcome}
    files.write_json(folder / "outcomes" / f"{run.name}.json", stored)


def write_tables(folder: Path, runs: Sequence[Run]) -> None:
    """A row for each run in results.csv; a row for each setting, over its seeds, in the others."""
    outcomes = [read_outcome(folder, run) for run in runs]
    rows = [
        {"run": run.name, **_cells(run), "status": outcome["status"]}
        | outcome.get("measures", {})
        | {"error": outcome.get("error")}
        for run, outcome in zip(runs, outcomes, strict=True)
    ]
    files.write_text(folder / "results.csv", tables.as_csv(rows, last="error"))

    settings = _settings(runs, outcomes)
    files.write_text(folder / "summary.csv", tables.as_csv([each.row() for each in settings]))
    shown = ablation.by_set(settings)
    files.write_text(folder / "results.md", tables.as_markdown(shown, ablation.SPREAD_NOTE))
    files.write_text(folder / "results.tex", tables.as_latex(shown, ablation.SPREAD_NOTE))


def write_all(folder: Path, runs: Sequence[Run], flags: str) -> dict[str, Any]:
    """Also the report and its figures. Returns what `catto sweep` prints."""
    write_tables(folder, runs)
    outcomes = {run.name: read_outcome(folder, run) for run in runs}
    failed = {name: each["error"] for name, each in outcomes.items() if each["status"] == "failed"}
    counts = collections.Counter(each["status"] for each in outcomes.values())
    files.write_text(folder / "sweep.cfg", flags)
    write_report(
        folder / "report.html",
        title=f"Sweep: {folder.resolve().name}",
        notes=[
            f"{len(runs)} runs: {', '.join(f'{n} {status}' for status, n in counts.items())}.",
            *(f"{name} failed: {reason}" for name, reason in failed.items()),
        ],
        evaluations={},
        runs={},
        more=ablation.sections(_settings(runs, [*outcomes.values()]), folder / "figures"),
        flags=flags,
    )
    return {
        "results": str(folder / "results.csv"),
        "report": str(folder / "report.html"),
        "finished": counts["finished"],
        "pending": counts["pending"],
        "failed": failed,
    }


def _cells(run: Run) -> dict[str, Any]:
    return {k: v if type(v) in (int, float) else as_text(v) for k, v in run.settings.items()}


def _settings(runs: Sequence[Run], outcomes: Sequence[dict[str, Any]]) -> list[ablation.Setting]:
    by_setting = collections.defaultdict(list)
    for run, outcome in zip(runs, outcomes, strict=True):
        by_setting[tuple(item for item in _cells(run).items() if item[0] != "seed")].append(outcome)
    return [_over_seeds(dict(flags), seeds) for flags, seeds in by_setting.items()]


def _over_seeds(flags: dict[str, Any], outcomes: Sequence[dict[str, Any]]) -> ablation.Setting:
    finished = [each["measures"] for each in outcomes if each["status"] == "finished"]
    figures = {}
    for name in dict.fromkeys(name for each in finished for name in each):
        if None not in (values := [each.get(name) for each in finished]):
            spread = statistics.stdev(values) if len(values) > 1 else None
            figures[name] = statistics.fmean(values), spread
    return ablation.Setting(
        flags, collections.Counter(each["status"] for each in outcomes), figures
    )
