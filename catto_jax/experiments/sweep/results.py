"""From the outcomes of a sweep's runs to its result, and to its files."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from catto_jax.experiments.sweep.grid import GridRun
from catto_jax.experiments.sweep.outcomes import Outcome
from catto_jax.reports import comparison
from catto_jax.reports.by_set import NO_SET, OF_TRAINING, BySet
from catto_jax.reports.comparison import Comparison
from catto_jax.reports.tables import Cell, Table

_BASELINES = ("start", "even")


class Results:
    """`outcomes` and `same_as` are by the run's name."""

    def __init__(
        self, runs: Sequence[GridRun], outcomes: Mapping[str, Outcome], same_as: Mapping[str, str]
    ) -> None:
        self._runs = [(run, outcomes[run.name]) for run in runs]
        self._counts = collections.Counter(outcome["status"] for outcome in outcomes.values())
        keys = (key for outcome in outcomes.values() for key in outcome.get("measures", ()))
        sets = [*dict.fromkeys(key.split("/")[0] for key in keys if "/" in key)]
        cells = (
            cell | {"same_as": same_as[run.name]}
            for run, outcome in self._runs
            for cell in _cells(run, outcome, sets)
        )
        swept = list(runs[0].swept)
        self._cells = comparison.frame_of(cells, swept)
        self._view = BySet(self._cells, swept)

    def result(self, folder: Path | None) -> Comparison:
        summary: dict[str, Any] = comparison.paths_in(folder)
        summary |= {status: self._counts[status] for status in ("finished", "pending")}
        summary["failed"] = {run.name: each["error"] for run, each in self._runs if "error" in each}
        return Comparison(self._cells, summary, self._view.tables(), self._view.drawings())

    def write_tables(self, folder: Path) -> None:
        """results.csv has a row for each run, and summary.csv one for each setting."""
        measures = {run.name: outcome.get("measures", {}) for run, outcome in self._runs}
        sheets = {
            "results": [
                {"run": run.name, **run.swept, "status": outcome["status"], **measures[run.name]}
                | {"error": outcome.get("error")}
                for run, outcome in self._runs
            ],
            "baselines": [
                {"run": run.name, "baseline": kind, **figures}
                for run, outcome in self._runs
                for kind in _BASELINES
                if (figures := outcome.get("context", {}).get(kind))
            ],
            "summary": self._view.summary(
                pd.DataFrame([*measures.values()], [*measures], dtype=float)
            ),
        }
        comparison.write_tables(self.result(folder), folder, sheets)

    def write_page(self, folder: Path, flag_file: str, warnings: Sequence[str]) -> None:
        def link(name: str) -> Cell:
            report = f"{name}/report.html"
            return Cell(name, link=report if (folder / report).exists() else "")

        rows = [[link(run.name), Cell(outcome["status"])] for run, outcome in self._runs]
        links = Table(["Run, linked to its own report", "Status"], rows, 2)
        counts = ", ".join(f"{n} {status}" for status, n in self._counts.items())
        notes = [f"{len(rows)} runs: {counts}.", *warnings]
        comparison.write_page(
            self.result(folder), folder, "sweep", flag_file, notes, {"Runs": links}
        )


def _cells(run: GridRun, outcome: Outcome, sets: Sequence[str]) -> Iterator[dict[str, Any]]:
    """For each set that it was measured on or, if it has not finished, for each of the sweep's."""
    measures, context = outcome.get("measures", {}), outcome.get("context", {})
    of_run = {
        OF_TRAINING + key if key.endswith("loss") else key: value
        for key, value in measures.items()
        if "/" not in key
    }

    def of_set(name: str, figures: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        parts = ((*key.partition("/"), value) for key, value in figures.items())
        return {prefix + key: value for own, slash, key, value in parts if slash and own == name}

    for name in [each for each in sets if not measures or of_set(each, measures)] or [NO_SET]:
        cell = {"name": run.name, **run.swept, "set": name, "status": outcome["status"]}
        cell |= of_set(name, measures) | of_run
        for kind in _BASELINES:
            cell |= of_set(name, context.get(kind, {}), f"{kind}_")
        cell |= {
            key: context.get(key, {}).get(name) for key in ("reliability", "start_reliability")
        }
        yield cell | {"curves": context.get("curves"), "error": outcome.get("error")}
