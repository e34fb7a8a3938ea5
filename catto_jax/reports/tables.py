"""Tables as CSV, Markdown and LaTeX. In each, a user's text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_GREEK = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "η": "eta",
    "θ": "theta", "κ": "kappa", "λ": "lambda", "μ": "mu", "π": "pi", "ρ": "rho", "σ": "sigma",
    "τ": "tau", "φ": "phi", "ω": "omega", "Δ": "Delta",
}  # fmt: skip
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    # At the start of a row, LaTeX would read these as arguments of the line break before them.
    "[": "{[}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
}
_LATEX_OPENING = [
    r"% Needs \usepackage{booktabs}. With graphicx too, a wide table shrinks to fit the line.",
    r"\providecommand{\fittable}[1]{\sbox0{#1}\ifdefined\resizebox\ifdim\wd0>\linewidth"
    r"\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi\makebox[\linewidth]{\usebox0}}",
]
_COLUMNS_ON_A_PAGE = 12  # What 1,200 pixels hold.


class Cell(NamedTuple):
    text: str
    below: str = ""  # In small print, such as an interval. Markdown has it in brackets.
    link: str = ""  # Only the page shows it.


class Table(NamedTuple):
    header: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    labels: int  # How many of the first columns name the row. The others hold figures.
    note: str = ""
    rules: Sequence[int] = ()  # The rows that begin a group.

    def side_by_side(self) -> Iterator[list[list[Cell]]]:
        """The header and the rows, in as few parts as fit a page. Each part repeats the labels."""
        lines = [list(map(_as_cell, line)) for line in (self.header, *self.rows)]
        count = max(len(self.header) - self.labels, 1)
        parts = math.ceil(count / max(_COLUMNS_ON_A_PAGE - self.labels, 3))
        width = math.ceil(count / parts)
        for start in range(self.labels, self.labels + count, width):
            yield [line[: self.labels] + line[start : start + width] for line in lines]


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """An apostrophe goes before any text that a spreadsheet would run as a formula.

    Any `error` is the last column.
    """

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if re.match(r"\s*[-=+@]", value) else value
        if isinstance(value, bool | list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return None if isinstance(value, float) and math.isnan(value) else value

    names = sorted(dict.fromkeys(name for row in rows for name in row), key="error".__eq__)
    text = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def as_markdown(tables: Mapping[str, Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    def line(cells: Sequence[str | Cell]) -> str:
        texts = (f"{c.text} ({c.below})" if c.below else c.text for c in map(_as_cell, cells))
        return f"| {' | '.join(map(escaped, texts))} |"

    parts = []
    for title, table in tables.items():
        rule = "|" + "---|" * table.labels + "---:|" * (len(table.header) - table.labels)
        body = "\n".join([line(table.header), rule, *map(line, table.rows)])
        parts += [f"## {escaped(title)}", body, escaped(table.note)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(tables: Mapping[str, Table]) -> str:
    """Table environments for the booktabs package."""

    def escaped(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))  # type: ignore[arg-type]

    def lines_of(row: Sequence[str | Cell]) -> Iterator[str]:
        cells = list(map(_as_cell, row))
        texts = " & ".join(escaped(cell.text) for cell in cells)
        if not any(cell.below for cell in cells):
            yield texts + r" \\"
            return
        yield texts + r" \\[-2pt]"
        yield " & ".join(c.below and rf"\scriptsize {escaped(c.below)}" for c in cells) + r" \\"

    lines = [*_LATEX_OPENING]
    for title, table in tables.items():
        columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
        caption = escaped(f"{title}. {table.note}")
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", r"\fittable{%"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *lines_of(table.header)]
        for index, row in enumerate(table.rows):
            if index in (0, *table.rules):
                lines.append(r"\midrule")
            lines += lines_of(row)
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _as_cell(cell: str | Cell) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell
