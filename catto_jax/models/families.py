"""The table of model families: how each departs from the plainest decoder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from catto_jax.runtime.errors import UserError

SLIDING, FULL = "sliding_attention", "full_attention"

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a family reads from its config, or fixes, beyond the sizes that all of them name."""

    activation_field: str = "hidden_act"
    layer_types: Sequence[str] | None = None  # None in a family that has no windows.
    query_size: float | None = None  # Queries are divided by its root. Default: the head's size.
    attention_bias: bool = False
    unbiased_output: bool = False  # Attention's last projection has no bias, if the others do.
    mlp_bias: bool = False
    qk_norms: bool = False
    output_norms: bool = False
    norm_offset: float = 0.0
    scaled_embeddings: bool = False  # By the root of the hidden size.
    attention_cap: float | None = None
    logit_cap: float | None = None
    refused_fields: tuple[str, ...] = ()  # Their meaning in this family is in doubt.


class Family(NamedTuple):
    model_class: str  # The one in transformers that loads an export.
    traits: Callable[[Any], Traits]  # From transformers' config of the text model.
    multimodal_type: str | None = None  # The `model_type` of checkpoints with this text model.
    bases_have_templates: bool = False  # So a chat template is no proof of a chat model.


# By `model_type`, as in config.json.
FAMILIES: dict[str, Family] = {
    "llama": Family(
        "LlamaForCausalLM",
        lambda config: Traits(attention_bias=config.attention_bias, mlp_bias=config.mlp_bias),
    ),
    "gemma": Family(
        "GemmaForCausalLM",
        lambda config: Traits(
            attention_bias=config.attention_bias, norm_offset=1.0, scaled_embeddings=True
        ),
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        lambda config: Traits(
            activation_field="hidden_activation",
            layer_types=config.layer_types,
            query_size=config.query_pre_attn_scalar,
            attention_bias=config.attention_bias,
            output_norms=True,
            norm_offset=1.0,
            scaled_embeddings=True,
            attention_cap=config.attn_logit_softcapping,
            logit_cap=config.final_logit_softcapping,
        ),
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        lambda config: dataclasses.replace(
            FAMILIES["gemma2"].traits(config),
            qk_norms=True,
            refused_fields=("attn_logit_softcapping",),
        ),
        multimodal_type="gemma3",
    ),
    "mistral": Family(
        "MistralForCausalLM",
        lambda config: Traits(layer_types=[SLIDING] * config.num_hidden_layers),
    ),
    # transformers also reads a `mistral` config that lists its layer_types as this.
    "ministral": Family(
        "MinistralForCausalLM", lambda config: Traits(layer_types=config.layer_types)
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        lambda config: Traits(
            layer_types=config.layer_types, attention_bias=True, unbiased_output=True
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
}


def check_family(config: dict[str, Any], name: str) -> None:
    """Refuses the contents of a config.json that the table has no entry for."""
    known = [*FAMILIES, *(each.multimodal_type for each in FAMILIES.values())]
    model_types = sorted(filter(None, known))
    if (model_type := config.get("model_type")) in model_types:
        return
    what = f"the model type {model_type!r} is not supported"
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    if any(part.get(field) for part in parts for field in _EXPERT_COUNTS):
        what += ": it is a mixture of experts, and catto implements dense models only"
    raise UserError(f"{name}: {what}. Use a model of one of these types: {', '.join(model_types)}.")
