"""What a model's config means for the maths."""

import dataclasses
import math
from typing import Any

from catto_jax.models import rope
from catto_jax.models.families import FAMILIES, FULL, SLIDING
from catto_jax.runtime.errors import UserError


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One decoder's sizes and switches, with every default of transformers resolved."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    activation: str
    norm_eps: float
    norm_offset: float  # Gemma stores each norm's scale minus one.
    embed_scale: float
    query_scale: float
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    output_norms: bool  # Gemma 2 and 3 also normalise what attention and the MLP return.
    qk_norms: bool
    attention_cap: float | None
    logit_cap: float | None
    pad_token: int | None
    windows: tuple[int | None, ...]  # One per layer; None is global attention.
    rope_frequencies: tuple[tuple[float, ...], ...] = dataclasses.field(repr=False)  # Per layer.
    # Any new field needs a default that leaves the maths as it was: see `identity`.
    unbiased_output: bool = False  # Qwen 2's attention has biases on all but its last projection.

    @property
    def layers(self) -> int:
        return len(self.windows)

    def identity(self) -> dict[str, Any]:
        """The fields that are not at their defaults. Stored runs and layers hold a hash of them."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}


def read_architecture(config: Any, name: str) -> Architecture:
    """Translates a transformers text config, and refuses any maths that the decoder lacks."""

    def require(supported: bool, what: str) -> None:
        if not supported:
            raise UserError(
                f"{name}: config.json asks for {what}, which catto does not implement. "
                "Use a checkpoint without it."
            )

    require(config.model_type in FAMILIES, f"a text model of type {config.model_type!r}")
    traits = FAMILIES[config.model_type].traits(config)
    activation = getattr(config, traits.activation_field)
    head_size = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None)
    kinds = traits.layer_types or [FULL] * config.num_hidden_layers
    ropes = [config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds]

    require(activation in ("silu", "gelu_pytorch_tanh"), f"the activation {activation!r}")
    require(set(kinds) <= {SLIDING, FULL}, f"the layer_types {sorted(set(kinds))}")
    require(not getattr(config, "quantization_config", None), "a quantization_config")
    require(not getattr(config, "use_bidirectional_attention", None), "bidirectional attention")
    require(not getattr(config, "rope_interleaved", None), "rope_interleaved")
    require(bool(traits.layer_types) or not window, "a sliding_window in this family")
    for field in traits.refused_fields:
        require(not getattr(config, field), f"{field} in this family")
    for each in ropes:
        kind = each["rope_type"]
        require(kind in rope.ROPE_TYPES, f"the RoPE scaling {kind!r}")
        require(kind == "default" or bool(each.get("factor")), f"{kind!r} RoPE with no factor")
        require(each.get("partial_rotary_factor", 1) == 1, "a partial_rotary_factor")
    has_yarn = any(each["rope_type"] == "yarn" for each in ropes)
    require(not has_yarn or all(each == ropes[0] for each in ropes), "YaRN in some layers only")

    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        context_length=rope.context_length(ropes[0], config.max_position_embeddings),
        activation=activation,
        norm_eps=config.rms_norm_eps,
        norm_offset=traits.norm_offset,
        embed_scale=math.sqrt(config.hidden_size) if traits.scaled_embeddings else 1.0,
        query_scale=(traits.query_size or head_size) ** -0.5 * rope.score_scale(ropes[0]),
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=traits.attention_bias,
        unbiased_output=traits.unbiased_output,
        mlp_bias=traits.mlp_bias,
        output_norms=traits.output_norms,
        qk_norms=traits.qk_norms,
        attention_cap=traits.attention_cap,
        logit_cap=traits.logit_cap,
        pad_token=config.pad_token_id,
        windows=tuple(window if kind == SLIDING else None for kind in kinds),
        rope_frequencies=tuple(tuple(rope.frequencies(each, head_size).tolist()) for each in ropes),
    )
