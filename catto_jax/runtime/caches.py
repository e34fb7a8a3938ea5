"""Arrays kept to save work. Each file holds its own checksum, so damage is never taken for data."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from catto_jax.runtime import files, hosts

Arrays = dict[str, np.ndarray]

SUFFIX = ".arrays"
_CHECKSUM = 32  # Bytes of SHA-256, before the safetensors.

_log = logging.getLogger(__name__)


def save(folder: Path, name: str, arrays: Arrays) -> None:
    stored = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})
    files.write_bytes(folder / f"{name}{SUFFIX}", hashlib.sha256(stored).digest() + stored)


def load(path: Path) -> Arrays | None:
    """None if the file is absent or damaged."""
    if not path.exists():
        return None
    whole = path.read_bytes()
    if hashlib.sha256(stored := whole[_CHECKSUM:]).digest() == whole[:_CHECKSUM]:
        return safetensors.numpy.load(stored)
    _log.warning("%s is damaged. Its values are computed again.", path)
    files.remove(path)
    return None


def from_leader(arrays: Arrays) -> Arrays:
    """Those that the leader gives, in every process."""
    return safetensors.numpy.load(hosts.leaders_bytes(safetensors.numpy.save(arrays)))


def cached(folder: Path | None, name: str, compute: Callable[[], Arrays]) -> Arrays:
    """`name` is a hash of all that the arrays depend on. Without a folder nothing is kept."""
    if folder is None:
        return compute()
    if (arrays := load(folder / f"{name}{SUFFIX}")) is None:
        save(folder, name, arrays := compute())
    return arrays
