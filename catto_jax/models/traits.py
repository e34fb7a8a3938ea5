"""How a family departs from the plainest decoder, as read from its config in transformers."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SLIDING, FULL = "sliding_attention", "full_attention"


class Experts(NamedTuple):
    """Small MLPs, of which a router picks a few for each token."""

    total: int
    active: int
    size: int  # Of each one's hidden layer.
    renormalised: bool = True  # The weights of the active ones sum to 1.
    beside_mlp: bool = False  # As in Gemma 4, where each has norms, and the router has scales.


class LayerShape(NamedTuple):
    """What must be equal in layers whose weights are stacked."""

    head_size: int
    kv_heads: int
    mlp_size: int
    keys_as_values: bool = False  # One projection gives both.
    lender: int | None = None  # The earlier layer whose keys and values it uses.


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a family reads from its config, or fixes, beyond the sizes that all of them name."""

    activation_field: str = "hidden_act"
    layer_types: Sequence[str] | None = None  # None in a family that has no windows.
    has_rope: Sequence[int] | None = None  # For each layer. Default: all.
    shapes: tuple[LayerShape, ...] = ()  # For each layer, in a family where they differ.
    query_scale: float | None = None  # Default: one over the root of the head's size.
    embed_scale: float = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norms: bool = False
    output_norms: bool = False
    norm_offset: float = 0.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    others: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of `Architecture`.
    refused: Mapping[str, object] = dataclasses.field(default_factory=dict)  # Fields, if true.


def gemma2(config: Any) -> Traits:
    return Traits(
        activation_field="hidden_activation",
        layer_types=config.layer_types,
        query_scale=config.query_pre_attn_scalar**-0.5,
        embed_scale=math.sqrt(config.hidden_size),
        attention_bias=config.attention_bias,
        output_norms=True,
        norm_offset=1.0,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )


def gemma4(config: Any) -> Traits:
    kinds, owners = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    lenders = {kind: layer for layer, kind in enumerate(kinds[:owners])}

    def shape(layer: int, kind: str) -> LayerShape:
        own = config.per_layer_config[layer]
        sizes, mlp_size = (own.head_dim, own.num_key_value_heads), config.intermediate_size
        if layer < owners:
            return LayerShape(*sizes, mlp_size, config.attention_k_eq_v and kind == FULL)
        return LayerShape(*sizes, mlp_size << config.use_double_wide_mlp, lender=lenders.get(kind))

    inputs = getattr(config, "hidden_size_per_layer_input", 0) or 0
    others: dict[str, Any] = {"value_norms": True, "layer_scalars": True, "layer_inputs": inputs}
    if getattr(config, "enable_moe_block", False):
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        others["experts"] = Experts(*sizes, beside_mlp=True)
    return Traits(
        activation_field="hidden_activation",
        layer_types=kinds,
        shapes=tuple(shape(layer, kind) for layer, kind in enumerate(kinds)),
        query_scale=1.0,
        embed_scale=math.sqrt(config.hidden_size),
        attention_bias=config.attention_bias,
        qk_norms=True,
        output_norms=True,
        logit_cap=config.final_logit_softcapping,
        others=others,
        refused={
            "num_kv_shared_layers": owners < 0 or lenders.keys() != set(kinds),
            "vocab_size_per_layer_input": inputs
            and config.vocab_size_per_layer_input != config.vocab_size,
        },
    )


def granite(config: Any, **others: Any) -> Traits:
    scales = {
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }
    return Traits(
        query_scale=config.attention_multiplier,
        embed_scale=config.embedding_multiplier,
        attention_bias=config.attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        others=scales | others,
    )


def olmo(config: Any, layer_types: Sequence[str] | None = None) -> Traits:
    return Traits(
        layer_types=layer_types,
        attention_bias=config.attention_bias,
        qk_norms=True,
        output_norms=True,
        others={"input_norms": False, "norms_span_heads": True},
    )


def qwen3_moe(config: Any) -> Traits:
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return Traits(
        layer_types=[SLIDING] * config.num_hidden_layers,
        attention_bias=config.attention_bias,
        qk_norms=True,
        others={"experts": Experts(*sizes, renormalised=config.norm_topk_prob)},
        refused={
            "mlp_only_layers": config.mlp_only_layers,
            "decoder_sparse_step": config.decoder_sparse_step != 1,
        },
    )


def in_place_of_mlp(config: Any) -> Experts:
    return Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
