"""Data as a Python caller gives it."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from catto_jax.data.readers import frames
from catto_jax.data.readers.rows import is_null
from catto_jax.data.readers.storage import InMemory, Source
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import BadKeyword

# What a data flag takes; rows, such as dicts or a `datasets.Dataset`; or columns, such as a dict
# of arrays or a data frame.
Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Mapping[str, Any] | InMemory


def as_source(data: Data, name: str) -> Source:
    """Rows are copied as plain Python values. `name` is what messages call them."""
    if isinstance(data, InMemory):
        return data
    if isinstance(data, str | os.PathLike) and os.fspath(data):
        return os.fspath(data)
    if (frame := frames.as_frame(data, name)) is not None:
        data = frames.rows_of(frame, name)
    if isinstance(data, Mapping):
        columns = _plain(data)
        lengths = {len(each) if isinstance(each, list) else -1 for each in columns.values()}
        if len(lengths) != 1 or -1 in lengths:
            raise BadKeyword(
                f"{name} is a mapping of {', '.join(columns)[:200]}. Give one split, a list of "
                "rows, or columns of one length."
            )
        data = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise BadKeyword(f"`{name}={data!r:.80}`: give a list of dicts, a Dataset or a path.")
    rows = [_plain(dict(row) if frames.is_series(row) else row) for row in data]
    return InMemory(name, _without_nan(rows))


def absolute(source: Source) -> Source:
    """One that works from any folder. Hub names and rows in memory stay as they are."""
    return str(Address.of(source).absolute()) if isinstance(source, str) else source


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return _plain(value.tolist())
    return math.nan if frames.is_missing_mark(value) else value


def _without_nan(rows: list[Any]) -> list[Any]:
    """An empty cell is null. To make room for one, pandas turns a column of integers to floats."""
    named = [row for row in rows if isinstance(row, dict)]
    gapped = {name for row in named for name, cell in row.items() if _is_nan(cell)}
    for name in gapped:
        filled = [row[name] for row in named if not is_null(row.get(name))]
        are_whole = all(type(cell) is float and cell.is_integer() for cell in filled)
        for row in (row for row in named if name in row):
            row[name] = None if is_null(row[name]) else int(row[name]) if are_whole else row[name]
    return rows


def _is_nan(cell: Any) -> bool:
    return cell is not None and is_null(cell)
