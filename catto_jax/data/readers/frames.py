"""A Python caller's rows, columns, frames and series, as rows of plain values."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from catto_jax.data.readers.cells import field_name, is_null
from catto_jax.runtime.errors import BadKeyword


def plain_rows(data: Any, name: str) -> list[Any]:
    """`name` is what messages call the data."""
    if isinstance(data, Mapping) and data and all(isinstance(x, pd.Series) for x in data.values()):
        data = _aligned(data, name)
    if isinstance(data, pd.Series):
        data = _as_frame(data, name)
    if isinstance(data, pd.DataFrame):
        data = _columns(data, name)
    if isinstance(data, Mapping):
        columns = _plain(data)
        lengths = {len(each) if isinstance(each, list) else -1 for each in columns.values()}
        if len(lengths) > 1 or -1 in lengths:
            raise BadKeyword(
                f"`{name}` is a mapping of {', '.join(columns)[:200]}. Give one split, a list of "
                "rows, or columns of one length."
            )
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        rows = [_plain(dict(row) if isinstance(row, pd.Series) else row) for row in data]
    else:
        raise BadKeyword(f"`{name}={data!r:.80}`: give a list of dicts, a Dataset or a path.")
    _replace_nan([row for row in rows if isinstance(row, dict)])
    return rows


def _aligned(columns: Mapping[str, pd.Series], name: str) -> pd.DataFrame:
    """pandas alone would fill the rows that one series lacks with NaN."""
    first, *others = (column.index for column in columns.values())
    is_reordered = first.is_unique and all(
        len(other) == len(first) and first.isin(other).all() for other in others
    )
    if not (is_reordered or all(map(first.equals, others))):
        raise BadKeyword(f"The series of `{name}` have different indexes. Give them the same.")
    return pd.DataFrame(columns, index=first)


def _as_frame(series: pd.Series, name: str) -> pd.DataFrame:
    if all(isinstance(row, Mapping) for row in series):
        return pd.DataFrame(series.tolist(), index=series.index, dtype=object)
    if not isinstance(series.name, str):
        raise BadKeyword(
            f"`{name}` is a Series with no field's name. For a column, give "
            "series.to_frame('question'); for one row, frame.iloc[[0]]."
        )
    return series.to_frame()


def _columns(frame: pd.DataFrame, name: str) -> dict[str, list[Any]]:
    """A named index is also a field. Any index that tells the rows apart gives their ids."""
    columns = {_joined(title, "."): column.tolist() for title, column in frame.items()}
    if len(columns) < frame.shape[1]:
        raise BadKeyword(f"`{name}` has two columns of one name. Rename one.")
    index = frame.index
    for level, title in enumerate(index.names):
        if title is not None and field_name(str(title)) not in map(field_name, columns):
            columns[str(title)] = index.get_level_values(level).tolist()
    labels = index.tolist()
    is_default = index.names == [None] and labels == list(range(len(labels)))
    if index.is_unique and not is_default and "id" not in map(field_name, columns):
        columns["id"] = [x if isinstance(x, int | float) else _joined(x, "/") for x in labels]
    return columns


def _joined(label: object, mark: str) -> str:
    """A label with several levels is a tuple."""
    parts = map(str, label if isinstance(label, tuple) else [label])
    return mark.join(filter(None, parts))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return _plain(value.tolist())
    return math.nan if value is pd.NA or value is pd.NaT else value


def _replace_nan(rows: list[dict[str, Any]]) -> None:
    """An empty cell is null. To make room for one, pandas turns a column of integers to floats."""
    gapped = {name for row in rows for name, x in row.items() if x is not None and is_null(x)}
    for name in gapped:
        filled = [row[name] for row in rows if not is_null(row.get(name))]
        are_whole = all(type(cell) is float and cell.is_integer() for cell in filled)
        for row in (row for row in rows if name in row):
            row[name] = None if is_null(row[name]) else int(row[name]) if are_whole else row[name]
