"""The reference model's log-probabilities, computed on first use and cached by content."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import ArrayLike, Float

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.forward import (
    BatchTransform,
    by_response,
    forward,
    response_sums,
    token_stats,
    total_logp,
)
from catto_jax.models.decoder import Model
from catto_jax.runtime import caches, files, hosts

_CACHE_VERSION = 2  # Raise it whenever the same weights and tokens would give other values.

Value = Float[np.ndarray, " values"]  # Both responses' log-probabilities, then each chosen token's.
Values = dict[bytes, Value]  # By `Example.key`.


class Reference:
    """Values by the hash of a pair's tokens, in a folder named for the weights and the dtype.

    The model is loaded only when a value is missing. Each flush adds a file, so runs can share
    the folder.
    """

    def __init__(
        self, load: Callable[[], Model], cache: Path, fingerprint: str, dtype: str
    ) -> None:
        self._load = load
        self._model: Model | None = None
        self._folder = cache / "reference" / files.digest(_CACHE_VERSION, fingerprint, dtype)
        # The leader reads for all: each process must find the same values missing.
        own = safetensors.numpy.save(_as_arrays(self._read() if hosts.is_leader() else {}))
        self._values = _from_arrays(safetensors.numpy.load(hosts.gather_bytes(own)[0]))
        self._unsaved: list[bytes] = []

    def for_update(self, pairs: Sequence[Example], batches: Sequence[Batch]) -> list[Value]:
        """Missing values come from the very batches that the policy sees, so they round alike."""
        if self.lacks(pairs):
            sums, tokens = np.zeros(2 * len(pairs), np.float32), []
            for batch in batches:
                logps = forward(*self._loaded(), batch).target_logp
                sums += hosts.to_numpy(response_sums(logps, batch.owners, len(sums)))
                tokens.append(hosts.to_numpy(logps))
            for pair, both, (chosen, _) in zip(
                pairs,
                sums.reshape(-1, 2),
                by_response(pairs, batches, np.stack(tokens)),
                strict=True,
            ):
                self._add(pair, both, chosen)
        return [self._values[pair.key] for pair in pairs]

    def for_evaluation(
        self, pairs: Sequence[Example], enter: BatchTransform
    ) -> Float[np.ndarray, "pairs 2"]:
        if self.lacks(pairs):
            stats = token_stats(self._loaded(), pairs, "reference", enter=enter)
            for pair, both in zip(pairs, stats, strict=True):
                self._add(pair, np.array([*map(total_logp, both)]), both[0].target_logp)
        return np.stack([self._values[pair.key][:2] for pair in pairs])

    def flush(self) -> None:
        """Saves the values computed since the last flush."""
        if self._unsaved and hosts.is_leader():
            arrays = _as_arrays({key: self._values[key] for key in self._unsaved})
            caches.save(self._folder, uuid.uuid4().hex, arrays)
        self._unsaved = []

    def release(self) -> None:
        """Frees the model's memory."""
        self._model = None

    def _read(self) -> Values:
        values: Values = {}
        for path in sorted(self._folder.glob(f"*{caches.SUFFIX}"), key=str):
            if arrays := caches.load(path):
                values |= _from_arrays(arrays)
        return values

    def _loaded(self) -> Model:
        self._model = self._model or self._load()
        return self._model

    def lacks(self, pairs: Sequence[Example]) -> bool:
        return any(pair.key not in self._values for pair in pairs)

    def _add(self, pair: Example, sums: Float[np.ndarray, " 2"], chosen: ArrayLike) -> None:
        if pair.key not in self._values:
            self._values[pair.key] = np.append(sums, chosen).astype(np.float32)
            self._unsaved.append(pair.key)


def _as_arrays(values: Values) -> caches.Arrays:
    return {
        "keys": np.frombuffer(b"".join(values), np.uint8).reshape(-1, 16),
        "values": np.concatenate([np.zeros(0, np.float32), *values.values()]),
        "ends": np.cumsum([*map(len, values.values())], dtype=np.int64),
    }


def _from_arrays(arrays: caches.Arrays) -> Values:
    values = np.split(arrays["values"], arrays["ends"])[:-1]
    return dict(zip(map(bytes, arrays["keys"]), values, strict=True))
