"""From the outcomes of a sweep's runs to its result, and to its files."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from catto_jax.experiments.sweep.grid import GridRun
from catto_jax.experiments.sweep.outcomes import Outcome
from catto_jax.reports import comparison, labels, overlays
from catto_jax.reports.by_set import SetResults
from catto_jax.reports.columns import PREFERENCE, heading, terms
from catto_jax.reports.comparison import Comparison, Drawing
from catto_jax.reports.overlays import Curve
from catto_jax.reports.tables import Cell, Table

_NO_SET = ""  # The `set` of a run that was measured on none.
_OF_TRAINING = "train_"  # Opens the name of each loss of a run's last update.
_BASELINES = ("start", "even")
_PLOTTED = (PREFERENCE, "ece", "accuracy", "brier")
_NO_START = "The starting model's figures are unknown, since the runs' folders are gone."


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
        names = [name for name in swept if name != "seed"]
        labelled = self._cells.assign(recipe=labels.labels_of(self._cells[names]))
        recipes = labelled.drop_duplicates("recipe").set_index("recipe")
        self._recipes = recipes[names].astype(object)
        # A seed that repeats another run would only make the spread look small.
        self._distinct = labelled.drop_duplicates(["recipe", "set", "same_as"]).drop(columns=swept)

    def result(self, folder: Path | None) -> Comparison:
        summary: dict[str, Any] = comparison.paths_in(folder)
        summary |= {status: self._counts[status] for status in ("finished", "pending")}
        summary["failed"] = {run.name: each["error"] for run, each in self._runs if "error" in each}
        tables, drawings, recipes = {}, {}, list(self._recipes.index)
        for name, cells in self._distinct.groupby("set", sort=False):
            on_set = SetResults(_with_own_losses(cells, name), self._recipes)
            title, stem = (name, f"{name}_") if name != _NO_SET else ("The last update", "")
            has_start = name == _NO_SET or any(on_set.figures.filter(like="start_").count())
            tables[title] = on_set.table([] if has_start else [_NO_START])
            keys = _PLOTTED if name != _NO_SET else ("loss", *terms(on_set.figures))
            for setting in on_set.varying():
                draw = functools.partial(on_set.against, setting, keys)
                drawings[stem + setting] = Drawing(title, f"{title}, against {setting}", draw)
            if lines := on_set.reliability():
                starts = on_set.start_reliability()
                draw = functools.partial(overlays.reliability, {name: lines}, starts, recipes)
                note = f"{overlays.DOTS} A setting's seeds are pooled."
                drawings[f"{stem}reliability"] = Drawing(title, "Reliability", draw, note)
        if panels := _curves(self._distinct.drop_duplicates("name").dropna(subset="curves")):
            note = "Each line is a mean over seeds. Terms are shown before their weights."
            draw = functools.partial(overlays.curves, panels, recipes)
            drawings["training"] = Drawing("Training", "Training curves", draw, note)
        # In a file's name, a dot would begin the suffix.
        drawings = {name.replace(".", "_"): each for name, each in drawings.items()}
        return Comparison(self._cells, summary, tables, drawings)

    def write_tables(self, folder: Path) -> None:
        """results.csv has a row for each run, and summary.csv one for each setting."""
        measures = {run.name: outcome.get("measures", {}) for run, outcome in self._runs}
        runs = self._distinct.drop_duplicates("name").set_index("name")[["recipe", "status"]]
        figures = pd.DataFrame([*measures.values()], [*measures], dtype=float)
        overall = SetResults(runs.join(figures), self._recipes)
        summary = pd.concat([self._recipes, overall.statuses, overall.figures], axis="columns")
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
            "summary": summary.to_dict("records"),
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
        _OF_TRAINING + key if key.endswith("loss") else key: value
        for key, value in measures.items()
        if "/" not in key
    }

    def of_set(name: str, figures: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        parts = ((*key.partition("/"), value) for key, value in figures.items())
        return {prefix + key: value for own, slash, key, value in parts if slash and own == name}

    for name in [each for each in sets if not measures or of_set(each, measures)] or [_NO_SET]:
        cell = {"name": run.name, **run.swept, "set": name, "status": outcome["status"]}
        cell |= of_set(name, measures) | of_run
        for kind in _BASELINES:
            cell |= of_set(name, context.get(kind, {}), f"{kind}_")
        cell |= {
            key: context.get(key, {}).get(name) for key in ("reliability", "start_reliability")
        }
        yield cell | {"curves": context.get("curves"), "error": outcome.get("error")}


def _with_own_losses(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Without a set, the last update's losses take the place of its figures."""
    losses = {k: k.removeprefix(_OF_TRAINING) for k in cells if k.startswith(_OF_TRAINING)}
    if name != _NO_SET:
        return cells.drop(columns=list(losses))
    return cells.drop(columns=list(losses.values()), errors="ignore").rename(columns=losses)


def _curves(runs: pd.DataFrame) -> dict[str, dict[str, Curve]]:
    """By heading, then by recipe: the mean over its seeds, at the first seed's updates."""
    panels: dict[str, dict[str, Curve]] = {}
    logged = terms(key for each in runs["curves"] for key in each)
    for key in ("loss", *logged, "rewards/margins", PREFERENCE):
        for recipe, seeds in runs.groupby("recipe", sort=False)["curves"]:
            if all(key in each for each in seeds):
                steps = seeds.iloc[0][key]["step"]
                values = [np.interp(steps, each[key]["step"], each[key]["value"]) for each in seeds]
                mean = {"step": steps, "value": np.mean(values, axis=0)}
                panels.setdefault(heading(key), {})[recipe] = mean
    return panels
