"""A cost matrix from a file."""

import re

import numpy as np
from jaxtyping import Float

from catto_jax import files
from catto_jax.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_costs(name: str) -> Float[np.ndarray, "classes actions"]:
    """A JSON list of rows, or a table. A table may have a title, and names for rows and columns."""
    path = files.local_path(name)
    text = files.read_text(path)
    if text.lstrip().startswith("["):
        text = re.sub(r"\]\s*,\s*\[", "\n", "".join(text.split())).strip("[]")
    delimiter = next((each for each in "\t;,|" if each in text), None)
    rows: list[list[float]] = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip(' "') for cell in line.rstrip(f" {delimiter or ''}").split(delimiter)]
        numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        if not any(cells) or not (rows or any(numeric)):
            continue
        values = cells[not numeric[0] :]
        if not cells[0] or not all(numeric[1:]) or len(values) != len(rows[0] if rows else values):
            raise UserError(
                f"{path}, row {number}: give each true class a row, with a number for every "
                "action. Names of rows and columns must be words."
            )
        rows.append([float(cell.replace(",", ".")) for cell in values])
    if len(rows) < 2 or not np.isfinite(rows).all():
        raise UserError(f"{path} holds no cost matrix. Write one as [[0, 1], [5, 0]].")
    return np.array(rows)
