"""What `catto table` shows: for each measure, models by sets with an average."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from catto_jax.reports import overlays
from catto_jax.reports.expected import EVEN, EVEN_NOTE
from catto_jax.reports.summary import Summary
from catto_jax.reports.tables import Cell, Cells, number

OTHER_PICKS = {
    "accuracy_of_greedy": "Accuracy of the greedy answer",
    "accuracy_of_majority_vote": "Accuracy of the samples' majority vote",
}

_HEADINGS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "mean_confidence": "Mean confidence",
    "brier": "Brier score",
}
_NOTES = {
    "ece": (
        "Lower is better. The noise floor is the ECE that a perfectly calibrated model would "
        "score on this many questions. ECE is biased upwards, so its interval reaches lower."
    ),
    "brier": "Lower is better. It needs each option's probability, which generated answers lack.",
}
_PICKS_NOTE = (
    "The accuracy of keeping the most confident of k sampled answers. With options it is exact, "
    "from their probabilities. For generated answers it is the mean over every k of the samples."
)
_COUNTS_NOTE = (
    "The questions that each figure rests on. Skipped ones were too long, and are left out. An "
    "unread reply holds no answer, and counts as wrong. A cut one met the limit on new tokens. "
    "Ungraded ones are left out. One without a confidence counts in accuracy alone."
)
_COUNTED = {"skipped": "skipped", "ungraded": "ungraded", "no_confidence": "without a confidence"}
_ABSENT = "–"


class Result(NamedTuple):
    """One model's on one set, or its average."""

    figures: Summary = {}
    difference: Summary = {}  # These figures minus the first model's, on the same questions.
    even: Mapping[str, float] = {}
    reliability: overlays.Bins = {}
    predictions: str = ""  # Their file, from the table's folder.
    error: str = ""


class Row(NamedTuple):
    model: str
    cells: Mapping[str, Result]  # By set.
    average: Result
    averaged: Mapping[str, Sequence[str]]  # By measure, the sets in its average.


def by_measure(rows: Sequence[Row], ks: Sequence[int], about_sets: str) -> dict[str, Cells]:
    """`about_sets` says how the sets were asked, where accuracy could be misread without it."""
    notes = _NOTES | {"accuracy": about_sets}
    tables = {
        heading: _table(rows, key, notes.get(key, ""))
        for key, heading in _HEADINGS.items()
        if rows[0].averaged[key]
    }
    for k in ks:
        if rows[0].averaged[key := f"confidence_at_{k}"]:
            tables[f"Confidence@{k}"] = _table(rows, key, _PICKS_NOTE.replace(" k ", f" {k} "))
    tables |= {name: _table(rows, k, "") for k, name in OTHER_PICKS.items() if rows[0].averaged[k]}
    return tables | {"Questions": _counts(rows)}


def general_note(rows: Sequence[Row]) -> str:
    resampled = any(cell.figures.get("intervals") for row in rows for cell in row.cells.values())
    notes = ["Ranges are 95% intervals."] if resampled else []
    if len(rows) > 1:
        notes.append("Differences are paired, on the questions that both models answered.")
    return " ".join(notes)


def reliability(rows: Sequence[Row]) -> dict[str, dict[str, overlays.Bins]]:
    """By set, then by model."""
    panels = {
        name: {row.model: bins for row in rows if (bins := row.cells[name].reliability)}
        for name in rows[0].cells
    }
    return {name: lines for name, lines in panels.items() if lines}


def _table(rows: Sequence[Row], key: str, note: str) -> Cells:
    first, *others = rows
    groups = [[_line(row.model, row, key) for row in rows]]
    if key == "ece":
        groups.append([_line(f"Noise floor, {r.model}", r, "ece_noise_floor") for r in rows])
    if guesses := _guesses(rows, key):
        groups.append([guesses])
    paired = [row for row in others if any(key in c.difference for c in row.cells.values())]
    groups.append([_line(f"{r.model} − {first.model}", r, key, signed=True) for r in paired])

    averaged = first.averaged[key]
    header = ["Model", *(_heading(rows, name) for name in first.cells)]
    header.append(Cell("Average", f"{len(averaged)} set{'s' if len(averaged) > 1 else ''}"))
    lines = [line for group in groups for line in group]
    rules = [sum(map(len, groups[:i])) for i in range(1, len(groups))]
    notes = [note, EVEN_NOTE if guesses and key == "accuracy" else "", *_caveats(rows, key)]
    return Cells(header, lines, 1, " ".join(filter(None, notes)), rules)


def _heading(rows: Sequence[Row], name: str) -> str | Cell:
    counts = sorted({cell.figures["n"] for row in rows if (cell := row.cells[name]).figures})
    if not counts:
        return name
    return Cell(name, f"n = {counts[0]:,}" + (f" to {counts[-1]:,}" if counts[1:] else ""))


def _line(label: str, row: Row, key: str, signed: bool = False) -> list[str | Cell]:
    def cell(result: Result) -> str | Cell:
        summary = result.difference if signed else result.figures
        if summary.get(key) is None:
            return "failed" if result.error else _ABSENT
        ends = summary["intervals"].get(key, ())
        return Cell(number(summary[key], signed), " to ".join(number(e, signed) for e in ends))

    return [label, *map(cell, [*row.cells.values(), row.average])]


def _guesses(rows: Sequence[Row], key: str) -> list[str | Cell]:
    """On the questions of the first model that has the set. ECE's would be 0 throughout."""
    values = {
        name: next((even[key] for row in rows if key in (even := row.cells[name].even)), None)
        for name in rows[0].cells
    }
    if key == "ece" or all(value is None for value in values.values()):
        return []
    averaged = [values[name] for name in rows[0].averaged[key]]
    known = [value for value in averaged if value is not None]
    average = statistics.fmean(known) if known == averaged else None
    return [EVEN, *(_ABSENT if v is None else number(v) for v in [*values.values(), average])]


def _caveats(rows: Sequence[Row], key: str) -> Iterator[str]:
    if left_out := [name for name in rows[0].cells if name not in rows[0].averaged[key]]:
        yield f"The average leaves out {', '.join(left_out)}, where no model has this figure."
    if lacking := [row.model for row in rows if key not in row.average.figures]:
        yield f"A model that lacks one of the averaged sets gets no average: {', '.join(lacking)}."
    for name in rows[0].cells:
        skipped = [cell.figures.get("skipped", 0) for r in rows if (cell := r.cells[name]).figures]
        if any(skipped):
            yield f"Up to {max(skipped):,} question(s) of {name} were skipped as too long."


def _counts(rows: Sequence[Row]) -> Cells:
    def cell(result: Result) -> str | Cell:
        if not result.predictions:
            return "failed"
        found = result.figures
        counts = [f"{found[key]:,} {words}" for key, words in _COUNTED.items() if found.get(key)]
        for fault in filter(found.get, ("unread", "cut")):
            counts.append(f"{found[fault]:,} of {found['replies']:,} replies {fault}")
        return Cell(f"{found['n']:,}", ", ".join(counts), result.predictions)

    lines: list[list[str | Cell]] = [[row.model, *map(cell, row.cells.values())] for row in rows]
    return Cells(["Model", *rows[0].cells], lines, 1, _COUNTS_NOTE)
