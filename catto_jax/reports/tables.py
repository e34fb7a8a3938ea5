"""Tables as CSV, Markdown and LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, LaTeX would read these as arguments of the line break before them.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    labels: int  # How many of the first columns name the row. The others hold figures.


def as_csv(rows: Sequence[Mapping[str, Any]], last: str = "") -> str:
    """An apostrophe goes before any text that a spreadsheet would run as a formula."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]", value) else value

    names = sorted(dict.fromkeys(name for row in rows for name in row), key=last.__eq__)
    text = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def as_markdown(tables: Mapping[str, Cells], note: str) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    parts = []
    for title, (header, rows, labels) in tables.items():
        rule = "|" + "---|" * labels + "---:|" * (len(header) - labels)
        parts += [f"## {escaped(title)}", "\n".join([line(header), rule, *map(line, rows)])]
    return "\n\n".join([*parts, note]) + "\n"


def as_latex(tables: Mapping[str, Cells], note: str) -> str:
    """Table environments for the booktabs package."""

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))  # type: ignore[arg-type]

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs}."]
    for title, (header, rows, labels) in tables.items():
        columns = "l" * labels + "r" * (len(header) - labels)
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{escaped(f'{title}. {note}')}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(header), r"\midrule"]
        lines += [*map(line, rows), r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"
