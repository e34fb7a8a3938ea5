"""A cost matrix from a file."""

import contextlib
import csv
import json
import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

MAX_BYTES = 2**24

# A comma before three digits could mark thousands or decimals, so it makes no number.
_NUMBER = re.compile(r"(?i)[-+]?(\d+\.?\d*|\.\d+|\d+,(?!\d{3}$)\d+|0,\d+)(e[-+]?\d+)?")
_NAME = re.compile(r"(?i)(?!(inf|infinity|nan|null|none)$)[^\W\d].*")


def read_costs(name: str) -> Float[np.ndarray, "classes actions"]:
    """A JSON list of rows, or a table. A table may have a title, and names for rows and columns."""
    path = files.local_path(name)
    text = files.read_text(path, MAX_BYTES)
    with contextlib.suppress(ValueError, TypeError, RecursionError, csv.Error):
        rows = json.loads(text) if text.lstrip().startswith("[") else _table(path, text)
        costs = np.array(rows, float)
        if costs.ndim == 2 and min(costs.shape) >= 2 and np.isfinite(costs).all():
            return costs
    raise UserError(f"{path} holds no cost matrix. Write one as [[0, 1], [5, 0]].")


def _table(path: Path, text: str) -> list[list[float]]:
    delimiter = next((each for each in "\t;,|" if each in text), " ")
    lines = csv.reader(text.split("\n"), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[float]] = []
    named = 0  # How many columns the line above the numbers spans.
    for number, line in enumerate(lines, 1):
        cells = [cell.strip().replace("−", "-") for cell in line]
        while cells and not cells[-1]:
            cells.pop()
        if not cells or not (rows or any(map(_NUMBER.fullmatch, cells))):
            named = len(cells) if cells and delimiter != " " else named
            continue
        values = cells[bool(_NAME.fullmatch(cells[0])) :]
        short = len(cells) < named <= len(line) or (rows and len(values) != len(rows[0]))
        if short or not all(map(_NUMBER.fullmatch, values)):
            raise UserError(
                f"{path}, line {number}: give each true class a row, with a plain number such as "
                "1000 or 0.5 for every action. Names of rows and columns must be words."
            )
        rows.append([float(cell.replace(",", ".")) for cell in values])
    return rows
