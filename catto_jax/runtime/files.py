"""Reading text, and writing files that appear whole or not at all."""

import contextlib
import hashlib
import json
import math
import os
import runpy
import shutil
import tempfile
import traceback
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError, first_line

REMOTE = ("gs://",)  # What Orbax can write to as well.


def shared_path(name: str) -> Path:
    """A local path, or one in a bucket. There, each file appears whole when it is closed."""
    if not name.startswith(REMOTE):
        return local_path(name)
    from upath import UPath

    try:
        path = UPath(name, use_listings_cache=False)
        path.exists()
    except ImportError:
        raise UserError(f"{name} needs gcsfs. Install catto_jax with its [gcs] extra.") from None
    except Exception as error:  # Google's clients raise many kinds.
        raise UserError(
            f"{name} cannot be reached ({first_line(error)}). Check the name and your credentials."
        ) from None
    return cast(Path, path)


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def make_folder(path: Path) -> None:
    if not is_remote(path):  # A bucket has no folders to make.
        path.mkdir(parents=True, exist_ok=True)


def copy(source: Path, target: Path) -> None:
    """A file or a folder. config.json goes last, so that half a model never loads."""
    if source.is_dir():
        for child in sorted(source.iterdir(), key=lambda child: child.name == "config.json"):
            copy(child, target / child.name)
        return
    make_folder(target.parent)
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing)


def local_path(name: str) -> Path:
    """A path as the user typed it. A URL is refused: it would become a folder called `gs:`."""
    if "://" in name:
        raise UserError(
            f"{name}: only models, run folders and caches may be gs:// paths. "
            "Use a local or mounted path."
        )
    return Path(name).expanduser()


def output_file(name: str, *inputs: object, table: str = "") -> Path:
    """A file to write later, checked now so that no long work is lost to it.

    It may not be one of the `inputs` that are paths. `table` is the suffix of any that it may be.
    """
    path = local_path(name).resolve()
    places = [Address.of(each).place for each in inputs if isinstance(each, str)]
    read = [local_path(place).resolve() for place in places if place]
    if path in read or (path.exists() and not path.is_file()):
        raise UserError(f"{name} is the input, or not a plain file. Name another file to write.")
    if path.suffix.lower() in {".csv", ".tsv", ".parquet", ".xlsx"} - {table}:
        kind = "such " * bool(table)
        raise UserError(
            f"{name}: this command writes no {kind}tables. Its help says what it writes."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path.parent} cannot be written. Name a file in another folder.")
    return path


def new_folder(name: str) -> Path:
    """A folder to write later, here or in a bucket, which must hold nothing yet."""
    path = shared_path(name).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is in use, and was left as it is. Name a new or empty folder.")
    return path


def run_python(path: Path) -> dict[str, Any]:
    """Runs a file of the user's own, and returns the names that it defines."""
    try:
        return runpy.run_path(str(path))
    except Exception as error:  # The user's code may raise anything.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise UserError(
            f"{where}: {type(error).__name__}: {first_line(error)}. Correct it."
        ) from None


def read_text(path: Path, most_bytes: float = math.inf) -> str:
    """A UTF-8 file's text, without a byte-order mark and with any line ends as `\\n`."""
    if (size := path.stat().st_size) > most_bytes:
        raise UserError(
            f"{path} has {size:,} bytes, over the limit of {most_bytes:,} for such a file. "
            "Check that it is the right one."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a local scratch name, which becomes `path` if the block succeeds."""
    if is_remote(path):
        if path.is_dir():
            remove(path)
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, path.name)
            copy(Path(folder, path.name), path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch, old = (path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial") for _ in "12")
    try:
        yield scratch
        if scratch.is_dir() and path.is_dir():  # A rename replaces a file, but not a folder.
            path.rename(old)
        scratch.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # As when the disk is full.
            error.filename = str(path)
        raise
    finally:
        remove(scratch)
        remove(old)


def leftovers(folder: Path) -> list[Path]:
    """What a killed process left half-written in `folder`."""
    return list(folder.glob(".*.partial"))


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if is_remote(path) and path.exists():
        cast(Any, path).fs.rm(str(path), recursive=True)
    elif path.is_dir():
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


def write_bytes(path: Path, data: bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(data)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A name for content: equal parts give equal names, in every process."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
