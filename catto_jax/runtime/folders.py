"""Output folders: only one command writes to each, and never over something else."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from catto_jax.runtime import files
from catto_jax.runtime.errors import Busy, UserError

LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, shown: Path | None = None) -> Iterator[None]:
    """Makes the folder, keeps others out, and clears what a killed one left half-written."""
    files.make_folder(folder)
    with contextlib.ExitStack() as locks:
        try:
            if not files.is_remote(folder):  # A bucket has no locks.
                locks.enter_context(filelock.FileLock(folder / LOCK).acquire(blocking=False))
        except filelock.Timeout:
            raise Busy(
                f"Another run is using {shown or folder}. Wait, or name another `output_dir`."
            ) from None
        for leftover in files.leftovers(folder):
            files.remove(leftover)
        yield


def is_unused(folder: Path) -> bool:
    ours = {folder / LOCK, *files.leftovers(folder)}
    return not folder.exists() or (folder.is_dir() and not set(folder.iterdir()) - ours)


def stamp(folder: Path, command: str, version: int = 1) -> None:
    """Takes a folder that is new, empty or this command's own, as its `COMMAND.json` shows."""
    if is_unused(folder):
        content = {"format": f"catto {command}", "format_version": version}
        files.write_json(folder / f"{command}.json", content)
    elif not (found := stamped_version(folder, command)):
        raise UserError(f"{folder} holds something else, and was left as it is. Name a new folder.")
    elif found > version:
        raise UserError(f"{folder} was written by a newer catto_jax. Upgrade to open it.")


def stamped_version(folder: Path, command: str) -> int:
    """The format in which the command began that folder, or 0 if it did not."""
    marker = folder / f"{command}.json"
    content = files.read_json(marker) if marker.is_file() else {}
    return content["format_version"] if content.get("format") == f"catto {command}" else 0


@contextlib.contextmanager
def claimed(name: str, command: str) -> Iterator[Path]:
    """A local folder that `stamp` takes, and that no other process has."""
    folder = files.local_path(name)
    stamp(folder, command)
    with locked(folder):
        yield folder
