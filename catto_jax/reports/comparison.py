"""What `sweep` and `table` return, and the files that are written of it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from catto_jax.reports import plots, tables
from catto_jax.reports.page import write_report
from catto_jax.reports.sections import Block, Section
from catto_jax.reports.tables import Table
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

# A cell's entries that hold the data of figures, and no number.
_PLOTTED = ("reliability", "start_reliability", "curves")
_FIRST = ("n", "accuracy", "mean_confidence", "ece", "brier", "ece_noise_floor")


class Drawing(NamedTuple):
    """A figure, which is drawn when it is asked for."""

    section: str  # Of the report.
    caption: str
    draw: Callable[[], Figure]
    note: str = ""


def frame_of(cells: Iterable[Mapping[str, Any]], swept: Sequence[str] = ()) -> pd.DataFrame:
    """A row for each cell. The main figures are columns even where no cell has a value."""
    frame = pd.DataFrame(list(cells))
    first = ["name", *swept, "set", "status", *_FIRST]
    frame = frame.reindex(columns=[*dict.fromkeys([*first, *frame.columns, *_PLOTTED])])
    empty = [name for name in frame.columns if name != "error" and frame[name].isna().all()]
    frame = frame.astype(dict.fromkeys(empty, float))[sorted(frame.columns, key="error".__eq__)]
    return frame.copy()  # In one block, or pandas warns when a column is added.


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Runs or models, each measured on some sets.

    Attributes:
        summary: What the command prints.
        tables: By title, as the report shows them.
        drawings: By the name that `plot` takes, which is also that of its file.
    """

    _cells: pd.DataFrame
    summary: dict[str, Any]
    tables: Mapping[str, Table]
    drawings: Mapping[str, Drawing]

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each run or model on each set.

        Its columns are `name`, any swept settings, `set`, `status`, the figures and `error`.
        NAME_difference is from the baseline, which for a run is the model that it began from.
        """
        return self._cells.drop(columns=list(_PLOTTED))

    @property
    def markdown(self) -> str:
        return tables.as_markdown(self.tables)

    @property
    def latex(self) -> str:
        """It needs the booktabs package."""
        return tables.as_latex(self.tables)

    def plot(self, name: str = "") -> Figure:
        """The figure of that name among the `drawings`, or else the first."""
        if not self.drawings:
            raise UserError("Nothing has finished, so there is nothing to plot.")
        if name and name not in self.drawings:
            raise UserError(f"There is no figure {name!r}. Choose from {', '.join(self.drawings)}.")
        return self.drawings[name or next(iter(self.drawings))].draw()

    def __repr__(self) -> str:
        return self.markdown

    def _repr_markdown_(self) -> str:
        """What a notebook shows."""
        return self.markdown


def paths_in(folder: Path | None) -> dict[str, str | None]:
    """What a summary says of the files."""
    names = {"results": "results.csv", "report": "report.html"}
    return {key: str(folder / name) if folder else None for key, name in names.items()}


def write_tables(
    result: Comparison, folder: Path, sheets: Mapping[str, Sequence[Mapping[str, Any]]]
) -> None:
    """`sheets` has the rows of each CSV file, by its stem."""
    for stem, rows in sheets.items():
        files.write_text(folder / f"{stem}.csv", tables.as_csv(rows))
    files.write_text(folder / "results.md", result.markdown)
    files.write_text(folder / "results.tex", result.latex)


def write_page(
    result: Comparison,
    folder: Path,
    command: str,
    flag_file: str,
    notes: Sequence[str],
    last: Mapping[str, Table] = {},
) -> None:
    """The report, its figures, and the flag file that repeats the command. `last` ends the page."""
    sections: dict[str, list[Block]] = {title: [table] for title, table in result.tables.items()}
    for name, drawing in result.drawings.items():
        plots.save(figure := drawing.draw(), folder / "figures" / name)
        blocks = sections.setdefault(drawing.section, [])
        blocks += [{drawing.caption: figure}, *filter(None, [drawing.note])]
    ending: list[Section] = [(title, [table]) for title, table in last.items()]
    files.write_text(folder / f"{command}.cfg", flag_file)
    failures = (f"{name} failed: {reason}" for name, reason in result.summary["failed"].items())
    write_report(
        folder / "report.html",
        title=f"{command.capitalize()}: {folder.resolve().name}",
        notes=[*notes, *failures],
        sections=[*sections.items(), *ending],
        flags=flag_file,
    )
