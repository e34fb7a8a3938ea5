"""Delimited text as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from catto_jax.data.readers.cells import field_name
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

MAX_CELL_CHARACTERS = 2_000_000

_DELIMITERS = "\t,;|"
_SPACES = " "  # Any run of them, and only where no other delimiter serves.
_SPACED_CELL = re.compile(r'"(?:[^"]|"")*+"(?!\S)|\[[^\[\]]*+\](?!\S)|\S+')
_TITLE_LINES = 20


class Cells(dict[str, Any]):
    """A table's row. Its values are all text, whatever they stand for."""

    index: str | None = None  # A first cell under no name, as pandas and R write a row's label.


def read_table(path: Path, names: set[str], numbered: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place. Columns are named by the header, or `numbered` from 1."""
    text = files.read_text(path)
    if not text.strip():
        return
    lines = text.split("\n")
    if path.suffix.lower() == ".txt" and "answers" in names and (pairs := _two_line_blocks(lines)):
        for number, question, answers in pairs:
            yield f"{path}, line {number}", {"question": question, "answers": answers.split("; ")}
        return
    delimiter, start = (
        (_even_delimiter(path, lines), 0) if numbered else _header(path, lines, names)
    )
    records = _records(path, lines, start, delimiter, not numbered)
    header = [] if numbered else next(records)[1]
    header = [name.strip() for name in header]
    if len(set(filter(None, header))) < len(header) - header.count(""):
        raise UserError(f"{path}: the header repeats a name. Rename one column.")
    for where, cells in records:
        header = header or [str(number) for number in range(1, len(cells) + 1)]
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{where}: {len(cells)} cells where {len(header)} are expected. "
                f"Put quotes around any cell that holds {delimiter!r}."
            )
        named = Cells(zip(header, cells, strict=False))
        named.pop("", None)
        named.index = None if header[0] else cells[0].strip()
        yield where, named


def _two_line_blocks(lines: list[str]) -> list[tuple[int, str, str]]:
    """The CaT benchmark's layout, if the file has it: a question, its answers, an empty line."""
    runs = itertools.groupby(enumerate(lines, 1), lambda line: bool(line[1].strip()))
    blocks = [list(block) for filled, block in runs if filled]
    if len(blocks) < 2 or any(len(block) != 2 or "\t" in block[0][1] for block in blocks):
        return []
    return [(number, question, answers) for (number, question), (_, answers) in blocks]


def _header(path: Path, lines: list[str], names: set[str]) -> tuple[str, int]:
    """The delimiter and the line that give the most known names. Lines above are a title."""

    def known(choice: tuple[str, int]) -> int:
        cells = _split(lines[choice[1]], choice[0])
        return len(names & {field_name(cell).strip('"') for cell in cells})

    choices = [(d, i) for i in range(min(len(lines), _TITLE_LINES)) for d in _DELIMITERS]
    best = max(choices, key=known)
    if known(best) < 2:
        # The words of a title are no header, and rarely as many as the cells of the last row.
        width = len(_split(next(line for line in reversed(lines) if line.strip()), _SPACES))
        spaced = [
            (_SPACES, i)
            for i, line in enumerate(lines[:_TITLE_LINES])
            if set(line).isdisjoint(_DELIMITERS)
        ]
        fitting = [c for c in spaced if len(_split(lines[c[1]], _SPACES)) in (width, width - 1)]
        best = max([best, *fitting], key=known)
        if not known(best):  # Then the rows that do not fit are named.
            best = max([best, *(choice for choice in spaced if known(choice) > 1)], key=known)
    if not known(best):
        raise UserError(
            f"{path}: found no header with known field names. Name yours with `columns`, or "
            "number them if there is no header, as in `columns='answer=1,question=2'`."
        )
    return best


def _even_delimiter(path: Path, lines: list[str]) -> str:
    """For a file with no header: the delimiter that most of the opening lines hold."""
    opening = [line for line in lines[:_TITLE_LINES] if line.strip()]
    counts = {d: sum(d in line for line in opening) for d in _DELIMITERS}
    best = max(counts, key=counts.__getitem__)
    widths = {len(_split(line, _SPACES)) for line in opening}
    # Between spaces, a comma may be a decimal mark.
    undelimited = not any(re.search(r"[\t;|]|(?<!\d),|,(?!\d+(?!\S))", line) for line in opening)
    if undelimited and min(widths) > 1 and (len(widths) == 1 or not counts[best]):
        return _SPACES
    if not counts[best]:
        raise UserError(f"{path}: found no columns. Separate them with tabs, commas or spaces.")
    return best


def _split(line: str, delimiter: str) -> list[str]:
    """Between spaces, a cell with spaces of its own is in quotes or is a list."""
    return _SPACED_CELL.findall(line) if delimiter == _SPACES else line.split(delimiter)


def _spaced_records(path: Path, lines: list[str], start: int) -> list[tuple[str, list[str]]]:
    records = [
        (f"{path}, line {number}", [_unquote(cell) for cell in _split(line, _SPACES)])
        for number, line in enumerate(lines[start:], start + 1)
        if line.strip()
    ]
    (_, header), *rows = records
    # R and pandas print each row's number, under no name.
    if rows and all(len(cells) == len(header) + 1 and cells[0].isdigit() for _, cells in rows):
        header.insert(0, "")
    return records


def _records(
    path: Path, lines: list[str], start: int, delimiter: str, start_is_header: bool
) -> Iterator[tuple[str, list[str]]]:
    """The cells of each record from line `start` on, without the empty records."""
    if delimiter == _SPACES:
        yield from _spaced_records(path, lines, start)
        return
    body = lines[start:]
    if delimiter == "\t" and len({line.count("\t") for line in body if line.strip()}) == 1:
        # One record a line. Corpora in this form leave quotes bare, and a CSV parser would join
        # the lines between two of them.
        for number, line in enumerate(body, start + 1):
            if line.strip():
                yield f"{path}, line {number}", [_unquote(cell) for cell in line.split("\t")]
        return
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    stream = io.StringIO("\n".join(body))
    # A cell's first space is text, unless the header too has one after each delimiter.
    spaced = start_is_header and body[0].count(delimiter) == body[0].count(f"{delimiter} ")
    reader = csv.reader(stream, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{path}, line {number}", cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Check that row's quotes.") from None


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell
