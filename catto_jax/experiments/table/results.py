"""From the cells of `table` to its tables, figures and files."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from catto_jax.experiments.table.averages import Averages
from catto_jax.reports import comparison, overlays
from catto_jax.reports.by_set import SetResults
from catto_jax.reports.columns import Row, heading, table
from catto_jax.reports.comparison import Comparison, Drawing
from catto_jax.reports.overlays import Panel, Point
from catto_jax.reports.tables import Table
from catto_jax.runtime import files

_ENDS = ("", "_low", "_high")


def compared(
    cells: pd.DataFrame,
    averages: Averages,
    baseline: str,
    notes: Mapping[str, str],
    summary: dict[str, Any],
) -> Comparison:
    """Tables of models by sets, and then one for each set, with its one of the `notes`."""
    models = pd.DataFrame({"Model": averages.figures.index}, averages.figures.index)
    tables, lines = {}, {}
    for name, own in cells.groupby("set", sort=False):
        on_set = SetResults(own.assign(recipe=own["name"]), models)
        links = own.set_index("name")["predictions"].dropna().to_dict()
        tables[name] = on_set.table([notes.get(name, "")], baseline, links)
        if bins := on_set.reliability():
            lines[name] = bins
    if len(tables) > 1:
        grids = {
            f"{heading(key)}, by set": _by_set(key, cells, averages, baseline)
            for key in averages.measures
        }
        tables = grids | tables

    panels, drawings = {}, {}
    for key in ("ece", "accuracy", "brier"):
        found = cells.dropna(subset=key)
        found = found.reindex(columns=["name", "set", key, f"{key}_low", f"{key}_high"])
        if not found.empty:
            panels[heading(key)] = Panel([Point(*row) for row in found.to_numpy()])
    if panels:
        draw = functools.partial(overlays.against, panels, "", list(models.index))
        drawings["sets"] = Drawing("Figures", "Each model on each set", draw)
    if lines:
        draw = functools.partial(overlays.reliability, lines, labels=list(models.index))
        drawings["reliability"] = Drawing("Figures", "Reliability", draw, overlays.DOTS)
    return Comparison(cells, summary, tables, drawings)


def _by_set(key: str, cells: pd.DataFrame, averages: Averages, baseline: str) -> Table:
    """One measure, with a row for each model and a column for each set, as papers show it."""
    on = {f"on {name}": own.set_index("name") for name, own in cells.groupby("set", sort=False)}
    headings = {column: column.removeprefix("on ") for column in on} | {"average": "Average"}

    def figures(model: str, name: str) -> dict[str, Any]:
        places = (on | {"average": averages.figures}).items()
        return {at + end: own.loc[model].get(name + end) for at, own in places for end in _ENDS}

    models = averages.figures.index
    rows = [Row([model], figures(model, key)) for model in models]
    differences = [
        Row([f"{model} − {baseline}"], figures(model, f"{key}_difference"), signed=True)
        for model in models.drop(baseline)
        if f"{key}_difference" in cells
    ]
    notes = ["Ranges are 95% intervals, and differences are paired.", *averages.caveats(key)]
    return table(["Model"], [rows, differences], headings, notes)


def write(
    result: Comparison,
    cells: Sequence[Mapping[str, Any]],
    averages: Averages,
    folder: Path,
    flag_file: str,
) -> None:
    """The rows come from the `cells`, since a frame's counts turn to floats beside a gap."""
    frame = result.frame
    rows = [{"model": each["name"]} | {k: each.get(k) for k in frame.columns[1:]} for each in cells]
    comparison.write_tables(result, folder, {"results": rows, "averages": averages.rows()})
    for name in ("sets", "reliability"):  # An earlier command's would stay, if none is drawn now.
        for kind in ("pdf", "png"):
            files.remove(folder / "figures" / f"{name}.{kind}")
    sizes = f"{frame['name'].nunique()} model(s) on {frame['set'].nunique()} set(s)."
    comparison.write_page(result, folder, "table", flag_file, [sizes])
