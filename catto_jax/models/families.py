"""The table of model families."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from catto_jax.models import traits
from catto_jax.models.traits import SLIDING, Traits
from catto_jax.runtime.errors import UserError


class ExpertNames(NamedTuple):
    """Of a layer's tensors, in one layout of checkpoints. `{}` is the expert's number."""

    router: str
    inward: tuple[str, ...]  # The gate's and the up projection's matrices, or one with both.
    outward: str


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


def _global_heads(config: Any) -> dict[str, Any]:
    last = config.per_layer_config[config.num_hidden_layers - 1]  # It never has a window.
    return {
        "global_head_dim": last.head_dim,
        "num_global_key_value_heads": last.num_key_value_heads,
    }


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
    "gemma2": Family("Gemma2ForCausalLM", traits.gemma2),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        lambda config: dataclasses.replace(
            traits.gemma2(config),
            qk_norms=True,
            refused={"attn_logit_softcapping": config.attn_logit_softcapping},
        ),
        multimodal_type="gemma3",
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        traits.gemma4,
        multimodal_type="gemma4",
        expert_names=(_fused("router.proj.weight", ""),),
        in_transformers_4=False,
        published_fields=_global_heads,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        traits.gemma4,
        multimodal_type="gemma4_unified",
        in_transformers_4=False,
        published_fields=_global_heads,
    ),
    "granite": Family("GraniteForCausalLM", traits.granite),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        lambda config: traits.granite(config, experts=traits.in_place_of_mlp(config)),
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
            others={"experts": traits.in_place_of_mlp(config)},
            refused={"router_jitter_noise": config.router_jitter_noise},
        ),
        expert_names=(
            _apart("block_sparse_moe", "w1", "w3", "w2"),
            _fused("mlp.gate.weight", "mlp."),
        ),
    ),
    "olmo2": Family("Olmo2ForCausalLM", traits.olmo),
    "olmo3": Family("Olmo3ForCausalLM", lambda config: traits.olmo(config, config.layer_types)),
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
        traits.qwen3_moe,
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
