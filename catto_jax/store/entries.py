"""An entry as a file, or as a line of a journal.

Its checksum covers its place as well as its value, so one that was copied elsewhere fails too.
"""

import hashlib
import json
from collections.abc import Container
from typing import Any

import numpy as np
import safetensors.numpy

Arrays = dict[str, np.ndarray]

_CHECKSUM_BYTES = 32
_ARRAYS, _JSON = b"A", b"J"


def holds_arrays(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(x, np.ndarray) for x in value.values())


def encode(value: Any) -> bytes:
    if not holds_arrays(value):
        return _JSON + json.dumps(value).encode()
    # safetensors writes memory as it lies, whatever the strides.
    return _ARRAYS + safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in value.items()})


def decode(data: bytes | memoryview) -> Any:
    load = safetensors.numpy.load if data[:1] == _ARRAYS else json.loads
    return load(bytes(data[1:]))


def as_file(scope: str, key: str, value: Any) -> bytes:
    data = encode(value)
    return _checksum(scope, key, data) + data


def from_file(scope: str, key: str, content: bytes) -> Any:
    checksum, data = content[:_CHECKSUM_BYTES], memoryview(content)[_CHECKSUM_BYTES:]
    if checksum != _checksum(scope, key, data):
        raise ValueError("It is not what was written under this key.")
    return decode(data)


def as_line(scope: str, key: str, value: Any) -> str:
    """It begins with its break, so that it is whole after a line that a kill tore."""
    return "\n" + json.dumps([key, value, _checksum(scope, key, encode(value)).hex()])


def from_lines(scope: str, keys: Container[str] | None, content: bytes) -> dict[str, Any]:
    """The sound entries under those keys, or all.

    Earlier releases wrote no checksum. Their lines count, as some hold replies that were paid for.
    """
    values = {}
    for line in content.splitlines():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        match entry:
            case [str(key), value, checksum] if keys is None or key in keys:
                if checksum == _checksum(scope, key, encode(value)).hex():
                    values[key] = value
            case [str(key), value] if keys is not None and key in keys:
                values[key] = value
    return values


def _checksum(scope: str, key: str, data: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(f"{scope}/{key}\n".encode())
    checksum.update(data)
    return checksum.digest()
