"""Where each of the decoder's weights is among a checkpoint's tensors."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax

from catto_jax.models import stacks
from catto_jax.models.decoder import Decoder
from catto_jax.models.families import FAMILIES, ExpertNames
from catto_jax.models.hub import ModelFiles
from catto_jax.models.spec import ModelSpec

_OF_OTHER_MODELS = (
    *("vision_tower.", "audio_tower.", "multi_modal_projector."),
    *("embed_vision.", "embed_audio.", "vision_embedder."),
)


class Piece(NamedTuple):
    """A checkpoint's tensor, which is `weights[path][place].reshape(shape)`."""

    name: str
    path: str
    place: tuple[int, ...]  # In the stack of layers; then the expert; then gate or up.
    shape: tuple[int, ...]


def base_shapes(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    return Decoder(dataclasses.replace(spec, lora_rank=0)).shapes()


def pieces(source: ModelFiles, spec: ModelSpec, held: Collection[str] = ()) -> list[Piece]:
    """In the layout that has most of the names `held`, or else in the published one."""
    layouts = FAMILIES[source.config.model_type].expert_names or (None,)
    found = ([*_pieces(spec, each)] for each in layouts)
    return max(found, key=lambda own: sum(each.name in held for each in own))


def is_spare(spec: ModelSpec, name: str) -> bool:
    """Whether a checkpoint may hold that tensor, which the text model does not read."""
    borrowed = tuple(
        f"model.layers.{layer}.self_attn.{kind}_"
        for layer, shape in enumerate(spec.architecture.shapes)
        for kind in "kv"
        if shape.lender is not None
    )
    parts = (*_OF_OTHER_MODELS, "rotary_emb.inv_freq")
    return name.startswith(borrowed) or any(part in name for part in parts)


def _pieces(spec: ModelSpec, names: ExpertNames | None) -> Iterator[Piece]:
    for path, like in base_shapes(spec).items():
        if not (layers := stacks.layers_of(spec, path)):
            name = path if path.startswith("lm_head.") else f"model.{path}"
            yield Piece(name, path, (), like.shape)
        for n, layer in enumerate(layers):
            for name, place, shape in _in_a_layer(path.partition(".")[2], like.shape[1:], names):
                yield Piece(f"model.layers.{layer}.{name}", path, (n, *place), shape)


def _in_a_layer(
    own: str, shape: tuple[int, ...], names: ExpertNames | None
) -> list[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    if not names or not own.startswith("experts."):
        return [(names.router if names and own == "router.weight" else own, (), shape)]
    is_inward, experts = own.endswith("gate_up_proj"), range(shape[0])
    if len(names.inward) == 1:
        fused = (shape[0], 2 * shape[2], shape[3]) if is_inward else shape
        return [(names.inward[0] if is_inward else names.outward, (), fused)]
    if not is_inward:
        return [(names.outward.format(e), (e,), shape[1:]) for e in experts]
    return [(x.format(e), (e, n), shape[2:]) for e in experts for n, x in enumerate(names.inward)]
