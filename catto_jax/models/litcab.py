"""LitCab's layer, which adds `W h + b` to a frozen model's logits, and its file."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Array, Float

from catto_jax.models.architecture import Architecture
from catto_jax.models.precision import project
from catto_jax.runtime import files
from catto_jax.runtime.errors import BadKeyword, UserError

FILE = "litcab.safetensors"

_STAMP = {"format": "catto litcab layer", "format_version": "1"}

# `weight` and `bias`; of low rank, `W` is `weight @ down`. A `temperature` divides the result.
Layer = dict[str, Array]


class Identified(Protocol):
    """A model, as far as a layer's file speaks of it."""

    name: str

    @property
    def fingerprint(self) -> str: ...


def new_layer(arch: Architecture, rank: int, seed: int) -> Layer:
    """It changes no probability."""
    layer = {"weight": jnp.zeros((arch.vocab_size, rank or arch.hidden_size))}
    if rank:
        noise = jax.random.normal(jax.random.key(seed), (rank, arch.hidden_size))
        layer["down"] = noise / math.sqrt(arch.hidden_size)
    return layer | {"bias": jnp.zeros(arch.vocab_size)}


def adjust(
    logits: Float[Array, "rows tokens vocab"],
    hidden: Float[Array, "rows tokens embed"],
    layer: Layer,
    dtype: str,
) -> Float[Array, "rows tokens vocab"]:
    if "weight" in layer:
        narrow = project(hidden, layer["down"], dtype) if "down" in layer else hidden
        logits += project(narrow, layer["weight"], dtype) + layer["bias"][None, None]
    return logits / layer["temperature"] if "temperature" in layer else logits


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedLayer:
    """What `catto.litcab` fits, and what a layer's file holds. `litcab` takes either."""

    weights: Layer
    model: str  # The name of the one that it was fitted for.
    fingerprint: str  # Of that model.

    def __repr__(self) -> str:
        return f"FittedLayer(model={self.model!r})"

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes the file that `litcab` takes."""
        about = _STAMP | {"model": self.model, "fingerprint": self.fingerprint}
        arrays = {name: np.asarray(value, order="C") for name, value in self.weights.items()}
        path = files.output_file(os.fspath(output))
        files.write_bytes(path, safetensors.numpy.save(arrays, about))


def load(given: str | FittedLayer, source: Identified) -> Layer:
    """From a layer in hand, its file, or the folder that `catto litcab` wrote."""
    layer = _read(given) if isinstance(given, str) else given
    if not isinstance(layer, FittedLayer):
        raise BadKeyword(f"`litcab={given!r:.80}`: give a LitCab result's .layer, or its file.")
    if layer.fingerprint != source.fingerprint:
        raise UserError(
            f"{given if isinstance(given, str) else 'The layer'} was fitted for {layer.model}, and "
            f"{source.name} has other weights. Use that model, or fit a layer for this one."
        )
    return layer.weights


def _read(name: str) -> FittedLayer:
    path = files.local_path(name)
    path = path / FILE if path.is_dir() else path
    if not _STAMP.items() <= (about := _describe(path)).items():
        raise UserError(f"{path} is no layer that this release reads. Fit one with `catto litcab`.")
    weights = {key: jnp.asarray(value) for key, value in safetensors.numpy.load_file(path).items()}
    return FittedLayer(weights, about["model"], about["fingerprint"])


def _describe(path: Path) -> dict[str, str]:
    """What `save` noted; nothing, if the file is absent or damaged."""
    try:
        with safetensors.safe_open(path, "numpy") as stream:
            return stream.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}
