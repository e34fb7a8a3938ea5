"""Safetensors to sharded arrays, and back to a folder that transformers loads."""

import dataclasses
import functools
import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from catto_jax.models import identity, portable
from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.hub import GENERATION_FILE, INDEX_FILE, NOTE_FILE, ModelFiles, sha256
from catto_jax.models.lora import merged_weight
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stored import DTYPES, StoredTensor, tensors_in
from catto_jax.models.temperature import with_temperature
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError, first_line

SHARD_BYTES = 2**31

_REQUESTS_AT_ONCE = 16
_NOT_THE_DECODER = ("vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq")


def load_weights(source: ModelFiles, spec: ModelSpec, *, trainable: bool = False) -> Weights:
    """Reads each device's part of each weight, and no more.

    Trainable weights become float32. Frozen ones keep the type that they were stored in, which
    loses nothing and usually halves their memory.
    """
    stored = check_weights(source, spec)
    is_remote = files.is_remote(source.weight_files[0])

    def read(path: str, dtype: Any, index: tuple[slice, ...]) -> np.ndarray:
        if not path.startswith("layers."):
            return stored[path, None].read(index).astype(dtype, copy=False)
        layers = range(spec.architecture.layers)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE if is_remote else 1) as pool:
            parts = list(pool.map(lambda i: stored[path, i].read(index[1:]), layers))
        return np.stack(parts, dtype=dtype)

    weights: Weights = {}
    for path, like in _base_shapes(spec).items():
        kinds = {tensor.dtype for (name, _), tensor in stored.items() if name == path}
        dtype = jnp.dtype("float32" if trainable or len(kinds) > 1 else DTYPES[kinds.pop()])
        layout = _by_rows(spec, path, like) if is_remote else like.sharding
        found = jax.make_array_from_callback(
            like.shape, layout, functools.partial(read, path, dtype)
        )
        weights[path] = jax.block_until_ready(jax.device_put(found, like.sharding))
    return weights


def _by_rows(spec: ModelSpec, path: str, like: jax.ShapeDtypeStruct) -> Any:
    """A layout in which each device's part of a matrix is one range of its file."""
    stacked = [None] if path.startswith("layers.") else []
    shape = like.shape[len(stacked) :]
    if len(shape) < 2 or shape[0] % spec.mesh.size:
        return like.sharding
    return jax.NamedSharding(spec.mesh, jax.P(*stacked, spec.mesh.axis_names))


def check_weights(
    source: ModelFiles, spec: ModelSpec
) -> dict[tuple[str, int | None], StoredTensor]:
    """Finds every weight by path and layer, and refuses files that disagree with their config."""

    def fault(what: str) -> UserError:
        return UserError(f"{source.name}: {what}. Use weights and a config.json that match.")

    found, wanted = _list_tensors(source), {}
    for name, path, layer, shape in _tensors(spec):
        if (tensor := found.pop(name, None)) is None:
            raise fault(f"the weight {name} is missing")
        if tensor.shape != shape or tensor.dtype not in DTYPES:
            raise fault(f"{name} is {tensor.dtype} {tensor.shape}, not a float array of {shape}")
        wanted[path, layer] = tensor
    if head := found.pop("lm_head.weight", None):  # Some tied checkpoints store a copy.
        sample = (slice(0, min(256, head.shape[0])),)
        if not np.array_equal(head.read(sample), wanted["embed_tokens.weight", None].read(sample)):
            raise fault("the config ties the embeddings, but lm_head.weight differs from them")
    if extra := [name for name in found if not any(part in name for part in _NOT_THE_DECODER)]:
        raise fault(f"the config has no place for the weight {extra[0]}")
    return wanted


def save_description(source: ModelFiles, tokenizer: Any, folder: Path) -> None:
    """Writes all of a Hugging Face folder but the weights."""
    source.config.save_pretrained(folder)
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        raise OSError(f"Could not write in {folder.parent} ({first_line(error)})") from None
    if source.generation:
        files.write_json(folder / GENERATION_FILE, source.generation)


def export(
    model: Model,
    description: ModelFiles,
    folder: Path,
    dtype: str,
    model_identity: str = "",
    temperature: float = 1,
) -> None:
    """Writes the model with LoRA merged, holding one file's tensors in memory at a time.

    All files of the `description` are copied. `model_identity` is needed if it is not
    that of its trained weights. The `temperature` goes into the weights, and changes it.
    """
    model_identity = model_identity or identity.of_trained(model)
    model_identity = identity.with_temperature(model_identity, temperature)
    model = with_temperature(model, temperature)
    shards: list[list[tuple[str, str, int | None]]] = []
    total = room = 0
    for name, path, layer, shape in _tensors(model.spec):
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append((name, path, layer))
        total, room = total + size, room - size

    def fetch(shard: list[tuple[str, str, int | None]]) -> dict[str, np.ndarray]:
        return {
            name: hosts.to_numpy(merged_weight(model, path, layer).astype(dtype))
            for name, path, layer in shard
        }

    if not hosts.is_leader():
        for shard in shards:
            fetch(shard)
        return
    with files.staged(folder) as scratch:
        shutil.copytree(description.folder, scratch)
        portable.rewrite_config(description, scratch, dtype)
        portable.rewrite_tokenizer(description.folder, scratch)
        weight_map: dict[str, str] = {}
        hashes = []
        for number, shard in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            file = scratch / f"model{part}.safetensors"
            save_tensors(fetch(shard), file, like=scratch / "config.json")
            hashes.append(sha256(file))
            weight_map |= {name: file.name for name, _, _ in shard}
            if files.is_remote(folder):  # A TPU host's disk is smaller than a large model.
                files.copy(file, folder / file.name)
                file.unlink()
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            files.write_json(scratch / INDEX_FILE, index)
        note = {"model": model_identity, "fingerprint": description.fingerprint_with(hashes)}
        files.write_json(scratch / NOTE_FILE, {"format_version": 1} | note)


def save_tensors(tensors: dict[str, np.ndarray], file: Path, like: Path) -> None:
    """With the permissions of the file `like`: safetensors lets only the owner read."""
    try:
        safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # As it reports a full disk.
        raise OSError(f"Could not write {file.name} in {file.parents[1]} ({error})") from None
    shutil.copymode(like, file)


def _base_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    return Decoder(dataclasses.replace(spec, lora_rank=0)).shapes()


def _tensors(spec: ModelSpec) -> Iterator[tuple[str, str, int | None, tuple[int, ...]]]:
    """Each tensor's name in transformers, our path, its layer if it has one, and its shape."""
    for path, like in _base_shapes(spec).items():
        if path.startswith("layers."):
            for i in range(spec.architecture.layers):
                yield f"model.layers.{i}.{path.removeprefix('layers.')}", path, i, like.shape[1:]
        else:
            yield path if path.startswith("lm_head.") else f"model.{path}", path, None, like.shape


def _list_tensors(source: ModelFiles) -> dict[str, StoredTensor]:
    """Multimodal Gemma 3 puts `language_model.` before or after `model.`."""
    found = (each for file in source.weight_files for each in tensors_in(file))
    return {each.key.replace("language_model.", ""): each for each in found}
