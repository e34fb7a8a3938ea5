"""Safetensors to sharded arrays, and back to a folder that transformers loads."""

import functools
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from catto_jax.models import identity, names, portable, stacks
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.hub import GENERATION_FILE, INDEX_FILE, NOTE_FILE, ModelFiles, sha256
from catto_jax.models.lora import merged_weight
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stored import DTYPES, StoredTensor, tensors_in
from catto_jax.models.temperature import with_temperature
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError, first_line

SHARD_BYTES = 2**30

_REQUESTS_AT_ONCE = 16

Stored = dict[tuple[int, ...], StoredTensor]  # Of one weight, by `names.Piece.place`.


def load_weights(source: ModelFiles, spec: ModelSpec, *, trainable: bool = False) -> Weights:
    """Reads each device's part of each weight, and no more.

    Trainable weights become float32. Frozen ones keep the type that they were stored in, which
    loses nothing and usually halves their memory.
    """
    stored = check_weights(source, spec)
    is_remote = files.is_remote(source.weight_files[0])

    weights: Weights = {}
    for path, like in names.base_shapes(spec).items():
        kinds = {tensor.dtype for tensor in stored[path].values()}
        dtype = jnp.dtype("float32" if trainable or len(kinds) > 1 else DTYPES[kinds.pop()])
        layout = _by_rows(spec, path, like) if is_remote else like.sharding
        read = functools.partial(_read, stored[path], like.shape, dtype, is_remote)
        found = jax.make_array_from_callback(like.shape, layout, read)
        weights[path] = jax.block_until_ready(jax.device_put(found, like.sharding))
    return weights


def _read(
    stored: Stored, shape: tuple[int, ...], dtype: Any, is_remote: bool, index: tuple[slice, ...]
) -> np.ndarray:
    """One device's part of a weight."""
    spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    found = np.empty([*map(len, spans)], dtype)

    def fill(place: tuple[int, ...]) -> None:
        if all(i in span for i, span in zip(place, spans, strict=False)):
            tensor, own, rest = stored[place], shape[len(place) :], index[len(place) :]
            at = tuple(i - span.start for i, span in zip(place, spans, strict=False))
            if tensor.shape == own:
                found[at] = tensor.read(rest)
            else:
                found[at] = tensor.read(rest[:1]).reshape(-1, *own[1:])[:, *rest[1:]]

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE if is_remote else 1) as pool:
        list(pool.map(fill, stored))
    return found


def _by_rows(spec: ModelSpec, path: str, like: jax.ShapeDtypeStruct) -> Any:
    """A layout in which each device's part of a matrix is one range of its file."""
    stacked = [None] if stacks.layers_of(spec, path) else []
    shape = like.shape[len(stacked) :]
    if len(shape) < 2 or shape[0] % spec.mesh.size:
        return like.sharding
    return jax.NamedSharding(spec.mesh, jax.P(*stacked, spec.mesh.axis_names))


def check_weights(source: ModelFiles, spec: ModelSpec) -> dict[str, Stored]:
    """Finds every weight's tensors, and refuses files that disagree with their config."""

    def fault(what: str) -> UserError:
        return UserError(f"{source.name}: {what}. Use weights and a config.json that match.")

    found, wanted = _list_tensors(source), dict[str, Stored]()
    pieces = names.pieces(source, spec, found)
    if missing := [each.name for each in pieces if each.name not in found]:
        more = f", and {len(missing) - 1:,} more" if missing[1:] else ""
        raise fault(f"the weight {missing[0]} is missing{more}")
    for name, path, place, shape in pieces:
        tensor = found.pop(name)
        if tensor.shape != shape or tensor.dtype not in DTYPES:
            raise fault(f"{name} is {tensor.dtype} {tensor.shape}, not a float array of {shape}")
        wanted.setdefault(path, {})[place] = tensor
    if head := found.pop("lm_head.weight", None):  # Some tied checkpoints store a copy.
        sample = (slice(0, min(256, head.shape[0])),)
        if not np.array_equal(head.read(sample), wanted["embed_tokens.weight"][()].read(sample)):
            raise fault("the config ties the embeddings, but lm_head.weight differs from them")
    if extra := [name for name in found if not names.is_spare(spec, name)]:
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
    shards: list[list[names.Piece]] = []
    total = room = 0
    for piece in names.pieces(description, model.spec):
        size = math.prod(piece.shape) * jnp.dtype(dtype).itemsize
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(piece)
        total, room = total + size, room - size

    @functools.lru_cache(maxsize=1)  # A layer's experts are many tensors.
    def of_layer(path: str, *place: int) -> np.ndarray:
        return hosts.to_numpy(merged_weight(model, path, *place).astype(dtype))

    def fetch(shard: list[names.Piece]) -> dict[str, np.ndarray]:
        return {
            name: of_layer(path, *place[:1])[place[1:]].reshape(shape)
            for name, path, place, shape in shard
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
            weight_map |= {piece.name: file.name for piece in shard}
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


def _list_tensors(source: ModelFiles) -> dict[str, StoredTensor]:
    """A multimodal Gemma puts `language_model.` before or after `model.`."""
    found = (each for file in source.weight_files for each in tensors_in(file))
    return {each.key.replace("language_model.", ""): each for each in found}
