"""The table of model families: how each departs from the plainest decoder."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from catto_jax.runtime.errors import UserError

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


class ExpertNames(NamedTuple):
    """Of a layer's tensors, in one layout of checkpoints. `{}` is the expert's number."""

    router: str
    inward: tuple[str, ...]  # The gate's and the up projection's matrices, or one with both.
    outward: str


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


class Family(NamedTuple):
    model_class: str  # The one in transformers that loads an export.
    traits: Callable[[Any], Traits]  # From transformers' config of the text model.
    multimodal_type: str | None = None  # The `model_type` of checkpoints with this text model.
    bases_have_templates: bool = False  # So a chat template is no proof of a chat model.
    expert_names: tuple[ExpertNames, ...] = ()  # First the published layout, which exports have.
    in_transformers_4: bool = True
    # Those that transformers now saves under other names, and that other readers need.
    published_fields: Callable[[Any], dict[str, Any]] = lambda _: {}


def _fused(router: str, block: str) -> ExpertNames:
    """As transformers 5 holds them."""
    return ExpertNames(router, (f"{block}experts.gate_up_proj",), f"{block}experts.down_proj")


def _apart(block: str, *names: str) -> ExpertNames:
    *inward, outward = (f"{block}.experts.{{}}.{name}.weight" for name in names)
    return ExpertNames(f"{block}.gate.weight", tuple(inward), outward)


def _gemma2(config: Any) -> Traits:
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


def _gemma4(config: Any) -> Traits:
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


def _global_heads(config: Any) -> dict[str, Any]:
    last = config.per_layer_config[config.num_hidden_layers - 1]  # It never has a window.
    return {
        "global_head_dim": last.head_dim,
        "num_global_key_value_heads": last.num_key_value_heads,
    }


def _granite(config: Any, **others: Any) -> Traits:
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


def _olmo(config: Any, layer_types: Sequence[str] | None = None) -> Traits:
    return Traits(
        layer_types=layer_types,
        attention_bias=config.attention_bias,
        qk_norms=True,
        output_norms=True,
        others={"input_norms": False, "norms_span_heads": True},
    )


def _qwen3_moe(config: Any) -> Traits:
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


def _in_place_of_mlp(config: Any) -> Experts:
    return Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


# By `model_type`, as in config.json.
FAMILIES: dict[str, Family] = {
    "llama": Family(
        "LlamaForCausalLM",
        lambda config: Traits(attention_bias=config.attention_bias, mlp_bias=config.mlp_bias),
    ),
    "gemma": Family(
        "GemmaForCausalLM",
        lambda config: Traits(
            attention_bias=config.attention_bias,
            norm_offset=1.0,
            embed_scale=math.sqrt(config.hidden_size),
        ),
    ),
    "gemma2": Family("Gemma2ForCausalLM", _gemma2),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        lambda config: dataclasses.replace(
            _gemma2(config),
            qk_norms=True,
            refused={"attn_logit_softcapping": config.attn_logit_softcapping},
        ),
        multimodal_type="gemma3",
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        _gemma4,
        multimodal_type="gemma4",
        expert_names=(_fused("router.proj.weight", ""),),
        in_transformers_4=False,
        published_fields=_global_heads,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        _gemma4,
        multimodal_type="gemma4_unified",
        in_transformers_4=False,
        published_fields=_global_heads,
    ),
    "granite": Family("GraniteForCausalLM", _granite),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        lambda config: _granite(config, experts=_in_place_of_mlp(config)),
        expert_names=(
            ExpertNames(
                "block_sparse_moe.router.layer.weight",
                ("block_sparse_moe.input_linear.weight",),
                "block_sparse_moe.output_linear.weight",
            ),
            _fused("block_sparse_moe.router.weight", "block_sparse_moe."),
        ),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        lambda config: Traits(layer_types=[SLIDING] * config.num_hidden_layers),
    ),
    # transformers also reads a `mistral` config that lists its layer_types as this.
    "ministral": Family(
        "MinistralForCausalLM", lambda config: Traits(layer_types=config.layer_types)
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        lambda config: Traits(
            layer_types=[SLIDING] * config.num_hidden_layers,
            others={"experts": _in_place_of_mlp(config)},
            refused={"router_jitter_noise": config.router_jitter_noise},
        ),
        expert_names=(
            _apart("block_sparse_moe", "w1", "w3", "w2"),
            _fused("mlp.gate.weight", "mlp."),
        ),
    ),
    "olmo2": Family("Olmo2ForCausalLM", _olmo),
    "olmo3": Family("Olmo3ForCausalLM", lambda config: _olmo(config, config.layer_types)),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        lambda config: Traits(
            layer_types=config.layer_types, attention_bias=True, others={"unbiased_output": True}
        ),
        bases_have_templates=True,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        lambda config: Traits(
            layer_types=config.layer_types, attention_bias=config.attention_bias, qk_norms=True
        ),
        bases_have_templates=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        published_fields=lambda config: {"num_experts": config.num_experts},
        bases_have_templates=True,
        expert_names=(
            _apart("mlp", "gate_proj", "up_proj", "down_proj"),
            _fused("mlp.gate.weight", "mlp."),
        ),
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        lambda config: Traits(
            layer_types=config.layer_types,
            has_rope=config.no_rope_layers,
            attention_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
        ),
    ),
}


def check_family(config: dict[str, Any], name: str) -> None:
    """Refuses the contents of a config.json that the table has no entry for."""
    known = [*FAMILIES, *(each.multimodal_type for each in FAMILIES.values())]
    model_types = sorted(filter(None, known))
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    for field in ("quantization_config", "quantization"):  # The second is MLX's.
        if any(part.get(field) for part in parts):
            raise UserError(
                f"{name}: config.json has a {field}, and catto does not read quantised weights. "
                "Use the checkpoint that it was made from."
            )
    if (model_type := config.get("model_type")) in model_types:
        return
    what = f"the model type {model_type!r} is not supported"
    if any(field.startswith("linear_") for part in parts for field in part):
        what += ": it has linear attention, which catto does not implement"
    raise UserError(f"{name}: {what}. Use a model of one of these types: {', '.join(model_types)}.")
