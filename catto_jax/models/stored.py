"""The tensors of a safetensors file, read in parts from a disk or a bucket."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
import safetensors

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}

_LENGTH_BYTES, _LONGEST_HEADER = 8, 10**8  # As the format has them.


class StoredTensor(NamedTuple):
    """Where a tensor is in a checkpoint."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    start: int = 0  # Of its bytes, if the file is remote.

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        """Of a remote file it fetches whole rows, those that the first slice takes."""
        if files.is_remote(self.file):
            rows, dtype = range(self.shape[0])[index[0]], jnp.dtype(DTYPES[self.dtype])
            size = math.prod(self.shape[1:]) * dtype.itemsize
            data = _range(self.file, self.start + rows.start * size, len(rows) * size)
            return np.frombuffer(data, dtype).reshape(-1, *self.shape[1:])[:, *index[1:]]
        # Opened for each read, so that the mapped pages do not stay resident.
        with safetensors.safe_open(self.file, "numpy") as stream:
            return stream.get_slice(self.key)[index]


def tensors_in(file: Path) -> list[StoredTensor]:
    try:
        if files.is_remote(file):
            return _remote_tensors(file)
        with safetensors.safe_open(file, "numpy") as stream:
            views = {key: stream.get_slice(key) for key in stream.keys()}  # noqa: SIM118
            return [
                StoredTensor(file, k, tuple(v.get_shape()), v.get_dtype()) for k, v in views.items()
            ]
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error}). Download or copy it again.") from None


def _remote_tensors(file: Path) -> list[StoredTensor]:
    """The library opens only local files."""
    length = int.from_bytes(_range(file, 0, _LENGTH_BYTES), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("its header is too large")
    header, start = json.loads(_range(file, _LENGTH_BYTES, length)), _LENGTH_BYTES + length
    header.pop("__metadata__", None)
    if start + max(each["data_offsets"][1] for each in header.values()) != file.stat().st_size:
        raise ValueError("it is not as long as its header says")
    return [
        StoredTensor(
            file, key, tuple(each["shape"]), each["dtype"], start + each["data_offsets"][0]
        )
        for key, each in header.items()
    ]


def _range(file: Path, start: int, length: int) -> bytes:
    remote = cast(Any, file)
    return remote.fs.cat_file(remote.path, start, start + length)
