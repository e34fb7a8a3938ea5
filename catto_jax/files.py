"""Reading text, and writing files that appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from catto_jax.errors import UserError


def local_path(name: str) -> Path:
    """A path as the user typed it. A URL is refused: it would become a folder called `gs:`."""
    if "://" in name:
        raise UserError(f"{name}: remote paths are not supported. Use a local or mounted path.")
    return Path(name).expanduser()


def output_file(name: str, *inputs: str) -> Path:
    """A file to write later, checked now so that no long work is lost to it."""
    path = local_path(name).resolve()
    read = [local_path(each).resolve() for each in inputs if each]
    if path in read or (path.exists() and not path.is_file()):
        raise UserError(f"{name} is the input, or not a plain file. Name another file to write.")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise UserError(f"{name}: this command writes no tables. --help says what it writes.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path.parent} cannot be written. Name a file in another folder.")
    return path


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with any line ends as `\\n`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a scratch name beside `path`, and renames it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch, old = (path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial") for _ in "12")
    try:
        yield scratch
        if scratch.is_dir() and path.is_dir():  # A rename replaces a file, but not a folder.
            path.rename(old)
        scratch.replace(path)
    finally:
        remove(scratch)
        remove(old)


def leftovers(folder: Path) -> list[Path]:
    """What a killed process left half-written in `folder`."""
    return list(folder.glob(".*.partial"))


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with staged(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with staged(path) as scratch, scratch.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def write_arrays(path: Path, **arrays: Any) -> None:
    import safetensors.numpy  # Here, so that `catto --help` does not wait for NumPy.

    with staged(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None


def digest(*parts: object) -> str:
    """A name for content: equal parts give equal names, in every process."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
