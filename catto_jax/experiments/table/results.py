"""A table's files: CSV for programs, and Markdown, LaTeX and a page for readers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from catto_jax.experiments.table.settings import TableSettings
from catto_jax.reports import model_table, overlays, plots, tables
from catto_jax.reports.model_table import Result, Row
from catto_jax.reports.page import write_report
from catto_jax.reports.sections import Section
from catto_jax.reports.summary import Summary
from catto_jax.runtime import files, flag_files

# These are columns even where no cell has a value.
_FIRST = ("n", "accuracy", "mean_confidence", "ece", "brier", "ece_noise_floor")


def write_all(
    folder: Path, rows: Sequence[Row], about_sets: str, options: TableSettings
) -> dict[str, Any]:
    """Returns what `catto table` prints."""
    cells = [_cell(row.model, name, cell) for row in rows for name, cell in row.cells.items()]
    files.write_text(folder / "results.csv", tables.as_csv(cells, last="error"))
    files.write_text(folder / "averages.csv", tables.as_csv(_averages(rows)))
    shown = model_table.by_measure(rows, options.ks, about_sets)
    note = model_table.general_note(rows)
    files.write_text(folder / "results.md", tables.as_markdown(shown, note))
    files.write_text(folder / "results.tex", tables.as_latex(shown, note))
    files.write_text(folder / "table.cfg", flags := flag_files.render(options))

    sections: list[Section] = [(heading, [table]) for heading, table in shown.items()]
    for kind in ("pdf", "png"):  # An earlier command's would stay, if this one draws none.
        files.remove(folder / "figures" / f"reliability.{kind}")
    if panels := model_table.reliability(rows):
        plots.save(figure := overlays.reliability(panels), folder / "figures" / "reliability")
        sections.append(("Reliability", [{"Accuracy against confidence": figure}, overlays.DOTS]))
    failed = {f"{c['model']} on {c['set']}": c["error"] for c in cells if c["error"]}
    write_report(
        folder / "report.html",
        title=f"Table: {folder.resolve().name}",
        notes=[
            f"{len(rows)} model(s) on {len(rows[0].cells)} set(s). {note}",
            *(f"{name} failed: {reason}" for name, reason in failed.items()),
        ],
        evaluations={},
        runs={},
        more=sections,
        flags=flags,
    )
    return {
        "results": str(folder / "results.csv"),
        "report": str(folder / "report.html"),
        "finished": len(cells) - len(failed),
        "failed": failed,
    }


def _cell(model: str, name: str, result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {"model": model, "set": name, **dict.fromkeys(_FIRST)}
    row |= {"status": "failed" if result.error else "finished"}
    row |= {"skipped": None if result.error else 0}
    row |= _columns(result.figures) | _columns(result.difference, "_difference")
    if "n_difference" in row:
        row["n_paired"] = row.pop("n_difference")
    row |= {f"even_{key}": value for key, value in result.even.items() if key in _FIRST}
    return row | {"predictions": result.predictions, "error": result.error}


def _averages(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {"model": row.model, "measure": key, "sets": ",".join(names)}
        | _estimate("average", row.average.figures, key)
        | _estimate("difference", row.average.difference, key)
        for row in rows
        for key, names in row.averaged.items()
        if names
    ]


def _columns(summary: Summary, suffix: str = "") -> dict[str, Any]:
    """Each number, followed by its interval if it has one."""
    columns: dict[str, Any] = {}
    for key, value in summary.items():
        if key in summary["intervals"]:
            columns |= _estimate(key + suffix, summary, key)
        elif isinstance(value, int | float):
            columns[key + suffix] = value
    return columns


def _estimate(name: str, summary: Summary, key: str) -> dict[str, Any]:
    low, high = summary["intervals"].get(key, (None, None))
    return {name: summary.get(key), f"{name}_low": low, f"{name}_high": high}
