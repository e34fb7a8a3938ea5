"""LitCab's layer, which adds `W h + b` to a frozen model's logits, and its file."""

import contextlib
import dataclasses
import math
import os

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

# `weight` and `bias`; of low rank, `W` is `weight @ down`.
# The baselines add a `temperature`, which divides the result.
Layer = dict[str, Array]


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


def load(given: str | FittedLayer, model: str, fingerprint: str) -> Layer:
    """From a layer in hand, its file, or the folder that `catto litcab` wrote, for that model."""
    layer = _read(given) if isinstance(given, str) else given
    if not isinstance(layer, FittedLayer):
        raise BadKeyword(f"`litcab={given!r:.80}`: give a LitCab result's .layer, or its file.")
    if layer.fingerprint != fingerprint:
        raise UserError(
            f"{given if isinstance(given, str) else 'The layer'} was fitted for {layer.model}, and "
            f"{model} has other weights. Use that model, or fit a layer for this one."
        )
    return layer.weights


def _read(name: str) -> FittedLayer:
    path = files.local_path(name)
    path = path / FILE if path.is_dir() else path
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),  # Absent or damaged.
        safetensors.safe_open(path, "numpy") as stream,
    ):
        if _STAMP.items() <= (about := stream.metadata() or {}).items():
            weights = {key: jnp.asarray(stream.get_tensor(key)) for key in stream.offset_keys()}
            return FittedLayer(weights, about["model"], about["fingerprint"])
    raise UserError(f"{path} is no layer that this release reads. Fit one with `catto litcab`.")
