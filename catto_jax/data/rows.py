"""A file, a folder or a Hub data set as rows of named fields.

JSON and delimited text are parsed with the standard library, which can name the line of a fault
and leaves values as they were typed. All else goes through `datasets`.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from catto_jax import files
from catto_jax.data.tables import field_name, read_table
from catto_jax.errors import UserError, first_line

_JSON = (".jsonl", ".json", ".ndjson")
_TABLES = (".csv", ".tsv", ".txt")
_ARROW = (".parquet", ".arrow")


@dataclasses.dataclass(frozen=True)
class Row:
    """Fields by normalised name, without those that are null."""

    where: str
    fields: dict[str, Any]

    def fault(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def first(self, *names: str) -> Any:
        """The value of the first of these fields that the row has, or None."""
        return next((self.fields[name] for name in names if name in self.fields), None)

    def missing(self, name: str) -> UserError:
        present = ", ".join(self.fields)[:300]
        return self.fault(
            f"no {name!r} field (the row has: {present}). "
            f"Add it, or name yours with --columns '{name}=YOUR_FIELD'."
        )

    def items(self, name: str, value: Any) -> list[Any]:
        """A field that must be a list. A table's cell holds it as JSON text."""
        value = from_cell(value)
        if not isinstance(value, list):
            raise self.fault(f'{name!r} is not a list. Write it as a JSON list, ["a", "b"].')
        return value


def from_cell(value: Any) -> Any:
    """The list that a text spells in JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def parse_columns(text: str) -> dict[str, str]:
    """`--columns 'ours=theirs,...'` as a mapping."""
    columns = {}
    for part in filter(str.strip, text.split(",")):
        ours, _, theirs = map(field_name, part.partition("="))
        if not ours or not theirs or theirs == "0":
            raise UserError(
                f"--columns: cannot read {part!r}. Write ours=theirs, as in question=text; "
                "in a file with no header, theirs is the column's number, from 1."
            )
        columns[ours] = theirs
    return columns


def read_rows(source: str, known: Collection[str], columns: Mapping[str, str]) -> list[Row]:
    """All the rows of a source, at least one.

    Args:
        source: A file, a folder or a Hub data set. The last two may end in `:split`.
        known: The field names that the caller reads, by which a table's header is found.
        columns: From some of those names to the ones in the source.
    """
    if unknown := sorted(set(columns) - set(known)):
        raise UserError(f"--columns: {unknown[0]!r} is none of {', '.join(sorted(known))}.")
    rows = []
    for where, raw in _read_source(source, {*known, *columns.values()}, columns):
        if not isinstance(raw, dict):
            raise UserError(f'{where}: not an object with named fields. Write {{"name": ...}}.')
        fields = {field_name(key): value for key, value in raw.items()}
        if len(fields) < len(raw):
            raise UserError(f"{where}: two field names differ only in case or spacing. Rename one.")
        fields |= {ours: fields[theirs] for ours, theirs in columns.items() if theirs in fields}
        row = Row(where, {name: value for name, value in fields.items() if value is not None})
        for ours, theirs in columns.items():
            if ours not in fields:
                raise row.fault(f"no {theirs!r} field, which --columns names. Check the name.")
        rows.append(row)
    if not rows:
        raise UserError(f"{source} has no rows. Give a file with at least one.")
    return rows


def read_ids(rows: list[Row]) -> list[str | int]:
    """Each row's `id`, or its number from 0 if it has none."""
    ids = [row.fields.get("id", "") for row in rows]
    return [
        n if id_ == "" else id_ if isinstance(id_, int) else str(id_) for n, id_ in enumerate(ids)
    ]


def _read_source(
    source: str, names: set[str], columns: Mapping[str, str]
) -> Iterator[tuple[str, Any]]:
    path, split = files.local_path(source), ""
    if not path.exists() and ":" in source:
        name, _, split = source.rpartition(":")
        path = files.local_path(name)
    saved = any((path / name).exists() for name in ("state.json", "dataset_dict.json"))
    if path.is_dir() and not saved:
        for file in _files_in(path, split):
            yield from _read_source(str(file), names, columns)
    elif path.is_file() and path.suffix.lower() in _TABLES:
        yield from read_table(path, names, any(name.isdigit() for name in columns.values()))
    elif path.is_file() and path.suffix.lower() in _JSON:
        yield from _read_json(path)
    elif path.is_file() and path.suffix.lower() not in _ARROW:
        raise UserError(f"{path}: unknown format. Use {', '.join(_JSON + _TABLES + _ARROW)}.")
    elif not path.exists() and (
        path.suffix.lower() in _JSON + _TABLES + _ARROW or path.is_absolute()
    ):
        raise UserError(f"{path} does not exist. Check the path.")
    else:
        for number, row in enumerate(_load_dataset(path, split), 1):
            yield f"{source}, row {number}", row


def _files_in(folder: Path, split: str) -> list[Path]:
    """A folder's data files. Where they belong to several splits, one must be named."""

    def words(file: Path) -> set[str]:
        return set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))

    found = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in _JSON + _TABLES + _ARROW
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    usual = {"train", "validation", "valid", "val", "dev", "eval", "test"}
    splits = sorted({word for file in found for word in words(file) & usual})
    if split:
        found = [file for file in found if set(re.findall("[a-z]+", split.lower())) <= words(file)]
    elif len(splits) > 1:
        raise UserError(
            f"{folder} holds several splits ({', '.join(splits)}). "
            f"Name one file, or one split, as in {folder}:{splits[-1]}."
        )
    if not found:
        raise UserError(f"{folder} has no {split or 'data'} files. Name a file.")
    return found


def _load_dataset(path: Path, split: str) -> Iterable[dict[str, Any]]:
    import datasets  # Slow to import, and most runs read JSON.

    try:
        if path.is_dir():
            loaded = datasets.load_from_disk(str(path))
        elif path.is_file():
            loaded = datasets.load_dataset(path.suffix.lower()[1:], data_files=str(path))
        else:
            name, _, subset = str(path).partition(":")
            loaded = datasets.load_dataset(name, subset or None)
    except Exception as error:  # Hub, Arrow and file errors share no base class.
        raise UserError(
            f"{path} is no file, folder or Hub data set that can be read ({first_line(error)}). "
            "Check the name."
        ) from None
    if isinstance(loaded, datasets.Dataset):
        return loaded
    if split in loaded or (not split and len(loaded) == 1):
        return loaded[split or next(iter(loaded))]
    raise UserError(f"{path} has the splits {', '.join(loaded)}. Name one, as in {path}:SPLIT.")


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, as in JSON Lines; an array at the top holds rows too."""
    text, decoder, gap = files.read_text(path), json.JSONDecoder(), re.compile(r"\s*")
    line, start, end = 1, 0, 0
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line}: not valid JSON ({error}). Correct or remove that row."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
