"""Raw rows that stay in their file, and are read by number."""

import array
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.readers import storage
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError


class OnDisk(NamedTuple):
    rows: int
    take: Callable[[Sequence[int]], Iterator[tuple[str, Any]]]  # Each row after its place.
    files: list[Path]  # That hold them.


def on_disk(source: storage.Source) -> OnDisk | None:
    """The whole of one JSON Lines file, or of what `datasets` maps. None for any other source."""
    if not isinstance(source, str) or (address := Address.of(source)).ready_made:
        return None
    path, split = storage.path_and_split(address.place)
    if path.is_file() and path.suffix.lower() in (".jsonl", ".ndjson"):
        return None if split else _of_lines(path)
    return _of_dataset(address.place, path, split) if storage.is_dataset(path) else None


def _of_lines(path: Path) -> OnDisk | None:
    storage.check_lines(path)
    at_start = _size_and_time(path)
    starts, numbers, start = array.array("q"), array.array("q"), 0
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            if not line.isspace():
                starts.append(start)
                numbers.append(number)
            start += len(line)
    name = str(path)

    def take(rows: Sequence[int]) -> Iterator[tuple[str, Any]]:
        if _size_and_time(path) != at_start:
            raise UserError(
                f"{name} changed while the run was reading it. Put it back as it was, and "
                "start the run again to resume it."
            )
        with path.open("rb") as stream:
            for row in rows:
                where = f"{name}, line {numbers[row]}"
                stream.seek(starts[row])
                try:
                    yield where, json.loads(stream.readline())
                except (ValueError, RecursionError) as error:
                    hint = "If the file is not one row to a line, pass `stream='never'`."
                    raise UserError(f"{storage.not_json(where, error)} {hint}") from None

    return OnDisk(len(starts), take, [path]) if starts and _opens_with_a_row(path) else None


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _opens_with_a_row(path: Path) -> bool:
    """Under this suffix too, files hold arrays, and rows that take several lines."""
    with path.open("rb") as stream:
        try:
            return isinstance(json.loads(next(x for x in stream if not x.isspace())), dict)
        except (ValueError, RecursionError):
            return False


def _of_dataset(name: str, path: Path, split: str) -> OnDisk:
    dataset = storage.load_dataset(path, split)

    def take(rows: Sequence[int]) -> Iterator[tuple[str, Any]]:
        columns = dataset[list(rows)]
        for row, *values in zip(rows, *columns.values(), strict=True):
            yield f"{name}, row {row + 1}", dict(zip(columns, values, strict=True))

    return OnDisk(len(dataset), take, [Path(each["filename"]) for each in dataset.cache_files])
