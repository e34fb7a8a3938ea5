"""The reference model's log-probabilities, computed on first use and cached by content."""

import logging
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from catto_jax import files, hosts
from catto_jax.data.packing import Batch, Example
from catto_jax.inference.forward import forward, response_logps, response_sums
from catto_jax.models.decoder import Model

_CACHE_VERSION = 1  # Raise it whenever the same weights and tokens would give other values.

Values = dict[bytes, Float[np.ndarray, " 2"]]  # By `Example.key`.

_log = logging.getLogger(__name__)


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
        stored = hosts.gather_bytes(_as_bytes(self._read() if hosts.is_leader() else {}))[0]
        self._values = _from_bytes(stored)
        self._unsaved: list[bytes] = []

    def for_update(
        self, pairs: Sequence[Example], batches: Sequence[Batch]
    ) -> Float[np.ndarray, "pairs 2"]:
        """Missing values come from the very batches that the policy sees, so they round alike."""
        if self.lacks(pairs):
            sums = np.zeros(2 * len(pairs), np.float32)
            for batch in batches:
                logps = forward(*self._loaded(), batch).target_logp
                sums += hosts.to_numpy(response_sums(logps, batch.owners, len(sums)))
            self._add(pairs, sums.reshape(-1, 2))
        return np.stack([self._values[pair.key] for pair in pairs])

    def for_evaluation(self, pairs: Sequence[Example]) -> Float[np.ndarray, "pairs 2"]:
        if self.lacks(pairs):
            logps = response_logps(self._loaded(), pairs, "reference")
            self._add(pairs, np.array(list(logps), np.float32))
        return np.stack([self._values[pair.key] for pair in pairs])

    def flush(self) -> None:
        """Saves the values computed since the last flush."""
        if self._unsaved and hosts.is_leader():
            stored = _as_bytes({key: self._values[key] for key in self._unsaved})
            files.write_bytes(self._folder / f"{uuid.uuid4().hex}.safetensors", stored)
        self._unsaved = []

    def release(self) -> None:
        """Frees the model's memory."""
        self._model = None

    def _read(self) -> Values:
        values: Values = {}
        for path in sorted(self._folder.glob("*.safetensors"), key=str):
            try:
                values |= _from_bytes(path.read_bytes())
            except safetensors.SafetensorError:
                _log.warning("%s is damaged; its values will be computed again.", path)
        return values

    def _loaded(self) -> Model:
        self._model = self._model or self._load()
        return self._model

    def lacks(self, pairs: Sequence[Example]) -> bool:
        return any(pair.key not in self._values for pair in pairs)

    def _add(self, pairs: Sequence[Example], values: Float[np.ndarray, "pairs 2"]) -> None:
        for pair, value in zip(pairs, values, strict=True):
            if pair.key not in self._values:
                self._values[pair.key] = value
                self._unsaved.append(pair.key)


def _as_bytes(values: Values) -> bytes:
    keys = np.frombuffer(b"".join(values), np.uint8).reshape(-1, 16)
    return safetensors.numpy.save(
        {"keys": keys, "values": np.array([*values.values()], np.float32)}
    )


def _from_bytes(stored: bytes) -> Values:
    arrays = safetensors.numpy.load(stored)
    return dict(zip(map(bytes, arrays["keys"]), arrays["values"], strict=True))
