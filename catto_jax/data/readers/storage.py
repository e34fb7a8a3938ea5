"""What a source is, and its raw rows, each with its place.

JSON and delimited text are parsed with the standard library, which can name the line of a fault
and leaves values as they were typed. All else goes through `datasets`.
"""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.data.readers.splits import files_in, words_in
from catto_jax.data.readers.tables import read_table
from catto_jax.runtime import files
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError, first_line

MAX_LINE_CHARACTERS = 2**24

_JSON = (".jsonl", ".json", ".ndjson")
_TABLES = (".csv", ".tsv", ".txt")
_ARROW = (".parquet", ".arrow")
SUFFIXES = _JSON + _TABLES + _ARROW


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """Rows that a Python caller holds. Messages call them by `name`."""

    name: str
    rows: Sequence[Any]

    def __str__(self) -> str:
        return self.name


Source = str | InMemory  # A string spells an `Address`.
# What a caller may give: a source; rows, such as dicts or a `datasets.Dataset`; or columns, such as
# a dict of arrays or a data frame.
Data = Source | os.PathLike[str] | Iterable[Mapping[str, Any]] | Mapping[str, Any]


def as_source(data: Data, name: str) -> Source:
    """Rows are copied as plain Python values. `name` is what messages call them."""
    if isinstance(data, InMemory):
        return data
    if isinstance(data, str | os.PathLike) and os.fspath(data):
        return os.fspath(data)
    from catto_jax.data.readers.frames import plain_rows  # pandas is slow to import.

    return InMemory(name, plain_rows(data, name))


def absolute(source: Source) -> Source:
    """One that works from any folder. Hub names and rows in memory stay as they are."""
    return str(Address.of(source).absolute()) if isinstance(source, str) else source


def read_source(source: Source, names: set[str], numbered: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(source, InMemory):
        yield from ((f"{source}, row {n}", row) for n, row in enumerate(source.rows, 1))
        return
    path, split = path_and_split(source)
    is_text = path.is_file() and path.suffix.lower() in (*_TABLES, *_JSON)
    if is_text and split and split.lower() not in words_in(Path(path.name)):
        raise UserError(
            f"{path} is one file, so ':{split}' picks nothing. Leave that out or, for some of its "
            "rows, write a slice such as [:200]."
        )
    if path.is_file() and path.suffix.lower() in {*_TABLES, *_JSON} - {".json"}:
        check_lines(path)
    if is_dataset(path):
        for number, row in enumerate(load_dataset(path, split), 1):
            yield f"{source}, row {number}", row
    elif path.is_dir():
        for file in files_in(path, split, SUFFIXES):
            yield from read_source(str(file), names, numbered)
    elif not path.is_file():
        raise UserError(f"{path} does not exist. Check the path.")
    elif path.suffix.lower() in _TABLES:
        yield from read_table(path, names, numbered)
    elif path.suffix.lower() in _JSON:
        yield from _read_json(path)
    else:
        raise UserError(f"{path}: unknown format. Use {', '.join(SUFFIXES)}.")


def path_and_split(source: str) -> tuple[Path, str]:
    if (path := files.local_path(source)).exists() or ":" not in source:
        return path, ""
    name, _, split = source.rpartition(":")
    return files.local_path(name), split


def is_dataset(path: Path) -> bool:
    """Whether it is for `datasets` to read: a file of Arrow's, a saved folder or a Hub name."""
    if path.is_dir():
        return is_saved_dataset(path)
    if path.is_file():
        return path.suffix.lower() in _ARROW
    return path.exists() or not (path.suffix.lower() in SUFFIXES or path.is_absolute())


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote that folder."""
    return any((path / name).exists() for name in ("state.json", "dataset_dict.json"))


def check_lines(path: Path) -> None:
    """Before the file is held in memory. Not for a .json file, which is often one long line."""
    with path.open(encoding="utf-8", errors="replace") as stream:
        lengths = map(len, iter(functools.partial(stream.readline, MAX_LINE_CHARACTERS + 2), ""))
        for number, length in enumerate(lengths, 1):
            if length > MAX_LINE_CHARACTERS + 1:
                raise UserError(
                    f"{path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Put each row on a line of its own, and shorten or remove this one."
                )


def load_dataset(path: Path, split: str) -> Any:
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
        if subsets := re.search(r"available configs: (.*)", str(error)):
            raise UserError(
                f"{path} has the subsets {subsets[1][:300]}. Name one, as in {path}:SUBSET:SPLIT."
            ) from None
        raise UserError(
            f"{path} is no file, folder or Hub data set that can be read ({first_line(error)}). "
            "Check the name."
        ) from None
    if isinstance(loaded, datasets.Dataset):
        return loaded
    if split in loaded or (not split and len(loaded) == 1):
        return loaded[split or next(iter(loaded))]
    raise UserError(f"{path} has the splits {', '.join(loaded)}. Name one, as in {path}:SPLIT.")


def not_json(where: str, error: Exception) -> UserError:
    return UserError(f"{where}: not valid JSON ({error}). Correct or remove that row.")


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, as in JSON Lines; an array at the top holds rows too."""
    text, decoder, gap = files.read_text(path), json.JSONDecoder(), re.compile(r"\s*")
    name, line, start, end = str(path), 1, 0, 0
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise not_json(f"{path}, line {line}", error) from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
