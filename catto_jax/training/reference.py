"""The reference model's log-probabilities, computed on first use and cached by content."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.forward import (
    by_response,
    forward,
)
from catto_jax.models.decoder import Model
from catto_jax.runtime import caches, files, hosts

_CACHE_VERSION = 3  # Raise it whenever the same weights and tokens would give other values.

Value = Float[np.ndarray, " tokens"]  # Of each response's tokens, end to end.
Values = dict[bytes, Value]  # By `Example.key`.


class Reference:
    """Values by the hash of a pair's tokens, in a folder named for the weights and the dtype.

    The model is loaded only when a value is missing. Each flush adds a file, so runs can share
    the folder. Without a `cache` the values are held in memory alone.
    """

    def __init__(self, load: Callable[[], Model], cache: Path | None, identity: object) -> None:
        self._load = load
        self._model: Model | None = None
        self._folder = cache and cache / "reference" / files.digest(_CACHE_VERSION, identity)
        # The leader reads for all: each process must find the same values missing.
        own = safetensors.numpy.save(_as_arrays(self._read() if hosts.is_leader() else {}))
        self._values = _from_arrays(safetensors.numpy.load(hosts.leaders_bytes(own)))
        self._unsaved: list[bytes] = []

    def values(self, pairs: Sequence[Example], batches: Sequence[Batch]) -> list[Value]:
        """Missing values come from the very batches that the policy sees, so they round alike."""
        if self.lacks(pairs):
            logps = [hosts.to_numpy(forward(*self._loaded(), b).target_logp) for b in batches]
            found = by_response(pairs, batches, np.stack(logps))
            for pair, responses in zip(pairs, found, strict=True):
                if pair.key not in self._values:
                    self._values[pair.key] = np.concatenate(responses)
                    self._unsaved.append(pair.key)
        return [self._values[pair.key] for pair in pairs]

    def flush(self) -> None:
        """Saves the values computed since the last flush."""
        if self._unsaved and self._folder and hosts.is_leader():
            arrays = _as_arrays({key: self._values[key] for key in self._unsaved})
            caches.save(self._folder, uuid.uuid4().hex, arrays)
        self._unsaved = []

    def release(self) -> None:
        """Frees the model's memory."""
        self._model = None

    def _read(self) -> Values:
        values: Values = {}
        paths = self._folder.glob(f"*{caches.SUFFIX}") if self._folder else ()
        for path in sorted(paths, key=str):
            if arrays := caches.load(path):
                values |= _from_arrays(arrays)
        return values

    def _loaded(self) -> Model:
        self._model = self._model or self._load()
        return self._model

    def lacks(self, pairs: Sequence[Example]) -> bool:
        return any(pair.key not in self._values for pair in pairs)


def _as_arrays(values: Values) -> caches.Arrays:
    return {
        "keys": np.frombuffer(b"".join(values), np.uint8).reshape(-1, 16),
        "values": np.concatenate([np.zeros(0, np.float32), *values.values()]),
        "ends": np.cumsum([*map(len, values.values())], dtype=np.int64),
    }


def _from_arrays(arrays: caches.Arrays) -> Values:
    values = np.split(arrays["values"], arrays["ends"])[:-1]
    return dict(zip(map(bytes, arrays["keys"]), values, strict=True))
