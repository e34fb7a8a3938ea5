"""pandas' frames and series as rows. pandas is imported only by a caller who has made one."""

import sys
from collections.abc import Mapping
from typing import Any

from catto_jax.data.readers.tables import field_name
from catto_jax.runtime.errors import BadKeyword


def is_series(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].Series)


def is_missing_mark(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def as_frame(data: Any, name: str) -> Any:
    """A frame as it is, or the one that a series or a dict of them makes. None for all else."""
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    if isinstance(data, Mapping) and data and all(map(is_series, data.values())):
        first, *others = (column.index for column in data.values())
        is_reordered = first.is_unique and all(
            len(other) == len(first) and first.isin(other).all() for other in others
        )
        if not (is_reordered or all(map(first.equals, others))):
            raise BadKeyword(f"The series of {name} have different indexes. Give them the same.")
        return pandas.DataFrame(data, index=first)
    if not is_series(data):
        return data if isinstance(data, pandas.DataFrame) else None
    if all(isinstance(row, Mapping) for row in data):
        return pandas.DataFrame(data.tolist(), index=data.index, dtype=object)
    if not isinstance(data.name, str):
        raise BadKeyword(
            f"{name} is a Series with no field's name. For a column, give "
            "series.to_frame('question'); for one row, frame.iloc[[0]]."
        )
    return data.to_frame()


def rows_of(frame: Any, name: str) -> list[dict[str, Any]]:
    """A named index is also a field. Any index that tells the rows apart gives their ids."""
    names = [_joined(column, ".") for column in frame.columns]
    if len(set(names)) < len(names):
        raise BadKeyword(f"{name} has two columns of one name. Rename one.")
    columns = {each: frame.iloc[:, i].tolist() for i, each in enumerate(names)}
    index = frame.index
    for level, title in enumerate(index.names):
        if title is not None and field_name(str(title)) not in map(field_name, columns):
            columns[str(title)] = index.get_level_values(level).tolist()
    labels = index.tolist()
    is_default = index.names == [None] and labels == list(range(len(labels)))
    if index.is_unique and not is_default and "id" not in map(field_name, columns):
        columns["id"] = [x if isinstance(x, int | float) else _joined(x, "/") for x in labels]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _joined(label: object, mark: str) -> str:
    """One of several levels is a tuple."""
    parts = map(str, label if isinstance(label, tuple) else [label])
    return mark.join(filter(None, parts))
