"""The numeric fields of a row that a run's terms read."""

import dataclasses
import re
from collections.abc import Collection
from typing import TypeVar

from catto_jax.data.readers.cells import field_name
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import Pair, Question

_Record = TypeVar("_Record", Pair, Question, Pair | Question)

_LARGEST = 3e38  # In float32.
_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2},\d{3}")


def fields_of(names: Collection[str]) -> set[str]:
    """Those that a reader must know. A name may be a path into one, as `metadata.score` is."""
    return {part for name in map(field_name, names) for part in (name, name.partition(".")[0])}


def with_numbers(record: _Record, row: Row, names: Collection[str]) -> _Record:
    if not names:
        return record
    return dataclasses.replace(record, numbers=tuple((n, _read(row, n)) for n in sorted(names)))


def _read(row: Row, name: str) -> float:
    if (value := row.nested(field_name(name))) is None or not str(value).strip():
        raise row.fault(
            f"no value for {name!r}, which a term reads (the row has: "
            f"{', '.join(row.fields)[:300]}). Give every row a number there, or name your field "
            f"with {row.columns_with({field_name(name): ('YOUR_FIELD',)})}."
        )
    if isinstance(value, str) and _THOUSANDS.fullmatch(value.strip()):
        raise row.fault(
            f"{name!r} holds {value!r}, whose comma may mark thousands or decimals. Write the "
            "column with a decimal point, and with no other mark."
        )
    if not abs(number := row.number(name, value)) <= _LARGEST:
        raise row.fault(f"{name!r} holds {str(value)[:40]!r}. Write a finite number.")
    return number
