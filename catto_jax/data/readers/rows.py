"""A source's rows as named fields, whatever the user called them."""

import dataclasses
import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from catto_jax.data.readers.cells import (
    by_field_name,
    field_name,
    from_cell,
    is_null,
    parse_cell,
    plain_label,
)
from catto_jax.data.readers.slices import unsliced
from catto_jax.data.readers.storage import Source, read_source
from catto_jax.data.readers.tables import Cells
from catto_jax.data.ready_made import Verbatim, read_ready_made
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError

_TRUTH = dict.fromkeys(("false", "no", "n", "f", "0", "wrong", "incorrect"), 0)
_TRUTH |= dict.fromkeys(("true", "yes", "y", "t", "1", "correct", "right"), 1)

_ABSENT = object()

IGNORE = "ignore"  # In `columns`, it takes the fields that are not to be read.
# Some rows may lack the field that `columns` names for it, since not every question has a passage.
_CONTEXT = "context"

Columns = Mapping[str, tuple[str, ...]]  # For one of our fields, the columns that hold it.


@dataclasses.dataclass(slots=True)
class Row:
    where: str
    fields: dict[str, Any]  # By normalised name, without those that are null.
    raw: dict[str, Any]  # As the source has them.
    columns: Columns = dataclasses.field(default_factory=dict)
    kept: Collection[str] = ()  # The fields that `keep` copies to the output.
    id: str | int = ""  # Set by `rows_with_ids`, since the whole source decides it.

    @property
    def names(self) -> set[str]:
        """Of its fields, with those that are null."""
        return {*map(field_name, self.raw), *self.columns} - {*self.columns.get(IGNORE, ())}

    @property
    def renamed(self) -> set[str]:
        """The source's fields and paths that `columns` puts to another use, or ignores."""
        theirs = {name for names in self.columns.values() for name in names}
        return theirs - self.columns.keys()

    @property
    def is_ready_made(self) -> bool:
        return isinstance(self.raw, Verbatim)

    @property
    def in_table(self) -> bool:
        return isinstance(self.raw, Cells)

    def text(self, value: Any) -> str:
        """One of its values as the model is to see it."""
        return str(value) if self.is_ready_made else str(value).strip()

    def parsed(self, value: Any) -> Any:
        """One of its values. Only in a table does text stand for a list or an object."""
        return parse_cell(value) if self.in_table else value

    def fault(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def columns_with(self, changes: Columns) -> str:
        """For a message: the `columns` that it was read with, after these changes."""
        parts = (f"{ours}={'+'.join(names)}" for ours, names in {**self.columns, **changes}.items())
        return f"`columns={','.join(parts)!r}`"

    def first(self, *names: str) -> Any:
        """The value of the first of these fields that the row has, or None."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        return None

    def nested(self, path: str) -> Any:
        """The value at a path such as `question.stem`, or None."""
        value = _follow(self.fields, path.split("."))
        return None if value is _ABSENT else value

    def series(self, *stems: str) -> list[Any]:
        """The values of numbered or lettered columns, such as `logit_a`, `logit_b`, ..."""
        return self.values_of(series_names(tuple(self.raw), stems))

    def values_of(self, names: Iterable[str]) -> list[Any]:
        return _as_list(map(self.fields.get, names))

    def truth(self, name: str) -> int | None:
        """A field that says true or false, as 1 or 0; None where it is absent or empty."""
        given = plain_label(self.fields.get(name, ""))
        if given and given not in _TRUTH:
            raise self.fault(
                f"{name!r} is {given[:40]!r}. Write true or false, correct or wrong, or 1 or 0."
            )
        return _TRUTH.get(given)

    def number(self, name: str, value: Any) -> float:
        """A value of the field `name`, also as a spreadsheet writes it."""
        try:
            if isinstance(value, str):
                value = unicodedata.normalize("NFKC", value)
                return float(value.replace(",", ".").replace("−", "-"))
            return float(value)
        except (TypeError, ValueError, OverflowError):
            hint = ", not a percentage" if "%" in str(value) else ""
            raise self.fault(
                f"{name!r} holds {str(value)[:40]!r}. Write a plain number such as 0.75{hint}."
            ) from None

    def missing(self, name: str) -> UserError:
        present = ", ".join(self.fields)[:300]
        return self.fault(
            f"no {name!r} field (the row has: {present}). "
            f"Add it, or name yours with `columns='{name}=YOUR_FIELD'`."
        )

    def items(self, name: str, value: Any) -> list[Any]:
        """A field that must be a list. A table's cell holds it as JSON text."""
        value = from_cell(value)
        if not isinstance(value, list):
            raise self.fault(f'{name!r} is not a list. Write it as a JSON list, ["a", "b"].')
        return value


def parse_columns(text: str) -> Columns:
    """From 'ours=theirs,...'. `a+b` makes a list, and `a.b` looks inside a."""
    columns: dict[str, tuple[str, ...]] = {}
    for part in filter(str.strip, text.split(",")):
        ours, _, theirs = part.partition("=")
        names = tuple(map(field_name, theirs.split("+")))
        if not ours.strip() or "" in names or names == ("0",):
            raise UserError(
                f"`columns`: cannot read {part!r}. Write ours=theirs, as in question=text; "
                "in a file with no header, theirs is the column's number, from 1."
            )
        if (ours := field_name(ours)) == IGNORE:
            names = (*columns.get(IGNORE, ()), *names)
        columns[ours] = names
    return columns


def read_rows(
    source: Source, known: Collection[str], columns: Columns, *, strict: bool = True
) -> Iterator[Row]:
    """The rows of the whole source, at least one. The caller takes its slice of what they give.

    Args:
        source: A file, a folder, a data set, or rows in memory.
        known: The field names that the caller reads, by which a table's header is found.
        columns: From some of those names to the ones in the source.
        strict: Whether a row must have the columns that `columns` names.
    """
    check_columns(columns, known)
    theirs = {name for ours, names in columns.items() if ours != IGNORE for name in names}
    # Numbers count the columns of a file with no header; from 0, they are pandas' own header.
    numbered = any(map(str.isdigit, theirs)) and "0" not in theirs
    outermost = {name.partition(".")[0] for name in theirs}
    whole = unsliced(source)
    if isinstance(whole, str) and (address := Address.of(whole)).ready_made:
        raw = read_ready_made(address)
    else:
        raw = read_source(whole, {*known, *theirs, *outermost}, numbered)
    row, lacks_context = None, strict and _CONTEXT in columns
    for row in named_rows(raw, columns, strict):
        lacks_context = lacks_context and _CONTEXT not in row.fields
        yield row
    if row is None:
        raise UserError(f"{source} has no rows. Give a file with at least one.")
    if lacks_context:
        raise _no_column(row, columns[_CONTEXT][0])


def check_columns(columns: Columns, known: Collection[str]) -> None:
    if unknown := sorted(set(columns) - {*known, IGNORE}):
        raise UserError(f"`columns`: {unknown[0]!r} is none of {', '.join(sorted(known))}.")


def named_rows(rows: Iterable[tuple[str, Any]], columns: Columns, strict: bool) -> Iterator[Row]:
    """From raw rows, each after its place."""
    for where, raw in rows:
        if not isinstance(raw, dict):
            raise UserError(f'{where}: not an object with named fields. Write {{"name": ...}}.')
        fields = dict(zip(map(field_name, raw), raw.values(), strict=True))
        if len(fields) < len(raw):
            raise UserError(f"{where}: two field names differ only in case or spacing. Rename one.")
        if columns:
            fields |= _mapped(Row(where, fields, raw), columns, strict)
            fields |= dict.fromkeys(set(columns.get(IGNORE, ())) - columns.keys())
        fields = {name: value for name, value in fields.items() if not is_null(value)}
        yield Row(where, fields, raw, columns)


def read_id(row: Row) -> str | int | None:
    """The row's `id`. One that `columns` makes of several fields is joined with slashes."""
    value = row.fields.get("id")
    if value is None or type(value) is int:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    return ("/".join(map(str, value)) if isinstance(value, list) else str(value)).strip() or None


@functools.lru_cache(maxsize=256)
def series_names(names: tuple[str, ...], stems: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that count up from one of the stems, if they are two or more, with no gap."""
    present = set(map(field_name, names))
    counts = (string.ascii_lowercase, range(len(names)), range(1, len(names) + 1))
    for stem, gap, count in itertools.product(stems, ("_", ""), counts):
        found = tuple(itertools.takewhile(present.__contains__, (f"{stem}{gap}{n}" for n in count)))
        alike = [name for name in present if re.fullmatch(rf"{stem}{gap}-?\d+", name)]
        if len(found) > 1 and set(alike) <= set(found):
            return found
    return ()


def _as_list(values: Iterable[Any]) -> list[Any]:
    """Empty cells at the end are options that this row lacks."""
    items = list(values)
    while items and (is_null(items[-1]) or isinstance(items[-1], str) and not items[-1].strip()):
        items.pop()
    return items


def _mapped(row: Row, columns: Columns, strict: bool) -> dict[str, Any]:
    mapped = {}
    for ours, theirs in columns.items():
        if ours == IGNORE:
            continue
        values = [
            row.fields[name] if name in row.fields else _follow(row.fields, name.split("."))
            for name in theirs
        ]
        absent = [name for name, value in zip(theirs, values, strict=True) if value is _ABSENT]
        if ours == _CONTEXT and len(theirs) > 1:
            parts = (x if isinstance(x, list) else [x] for x in map(row.parsed, values))
            found = [x for x in itertools.chain(*parts) if x is not _ABSENT and not is_null(x)]
            found = [x if isinstance(x, dict | list) else str(x) for x in found]
            mapped[ours] = found or None
        elif not absent:
            mapped[ours] = values[0] if len(values) == 1 else _as_list(values)
        elif strict and ours not in row.fields and ours != _CONTEXT:
            raise _no_column(row, absent[0])
    return mapped


def _no_column(row: Row, name: str) -> UserError:
    return row.fault(f"no {name!r} field, which `columns` names. Check the name.")


def _follow(value: Any, path: list[str]) -> Any:
    """In a list, a number picks an item, from 0, and a name picks that field of every item."""
    if not path or value is None:
        return value
    value = parse_cell(value)
    if isinstance(value, dict):
        named = by_field_name(value)
        for length in range(len(path), 0, -1):  # A name may itself hold dots.
            if (name := ".".join(path[:length])) in named:
                return _follow(named[name], path[length:])
    elif isinstance(value, list) and re.fullmatch("[0-9]{1,9}", path[0]):
        if int(path[0]) < len(value):
            return _follow(value[int(path[0])], path[1:])
    elif isinstance(value, list) and not any(isinstance(item, list) for item in value):
        items = [_follow(item, path) for item in value]
        if not any(item is _ABSENT for item in items):
            return items
    return _ABSENT
