"""What a Llama or Gemma config means for the maths."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Float

from catto_jax.runtime.errors import UserError

MODEL_TYPES = ("llama", "gemma", "gemma2", "gemma3", "gemma3_text")
_SLIDING, _FULL = "sliding_attention", "full_attention"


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

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_architecture(config: Any, name: str) -> Architecture:
    """Translates a transformers text config, and refuses any maths that the decoder lacks."""

    def require(supported: bool, what: str) -> None:
        if not supported:
            raise UserError(
                f"{name}: config.json asks for {what}, which catto does not implement. "
                "Use a checkpoint without it."
            )

    gemma = config.model_type != "llama"
    newer = config.model_type in ("gemma2", "gemma3_text")
    gemma3 = config.model_type == "gemma3_text"
    activation = config.hidden_activation if newer else config.hidden_act
    kinds = config.layer_types if newer else [_FULL] * config.num_hidden_layers
    attention_cap = config.attn_logit_softcapping if newer else None
    ropes = {kind: config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds}

    require(activation in ("silu", "gelu_pytorch_tanh"), f"the activation {activation!r}")
    require(set(kinds) <= {_SLIDING, _FULL}, f"the layer_types {sorted(set(kinds))}")
    require(not getattr(config, "quantization_config", None), "a quantization_config")
    require(not getattr(config, "use_bidirectional_attention", None), "bidirectional attention")
    require(not getattr(config, "rope_interleaved", None), "rope_interleaved")
    require(newer or not getattr(config, "sliding_window", None), "a sliding_window in this family")
    require(not (gemma3 and attention_cap), "attn_logit_softcapping in Gemma 3")
    for rope in ropes.values():
        kind = rope["rope_type"]
        require(kind in ("default", "linear", "llama3"), f"the RoPE scaling {kind!r}")
        require(rope.get("partial_rotary_factor", 1) == 1, "a partial_rotary_factor")

    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        context_length=config.max_position_embeddings,
        activation=activation,
        norm_eps=config.rms_norm_eps,
        norm_offset=float(gemma),
        embed_scale=math.sqrt(config.hidden_size) if gemma else 1.0,
        query_scale=(config.query_pre_attn_scalar if newer else config.head_dim) ** -0.5,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=not gemma and config.mlp_bias,
        output_norms=newer,
        qk_norms=gemma3,
        attention_cap=attention_cap,
        logit_cap=config.final_logit_softcapping if newer else None,
        pad_token=config.pad_token_id,
        windows=tuple(config.sliding_window if kind == _SLIDING else None for kind in kinds),
        rope_frequencies=tuple(
            tuple(_rope_frequencies(ropes[kind], config.head_dim).tolist()) for kind in kinds
        ),
    )


def _rope_frequencies(rope: dict[str, Any], head_size: int) -> Float[np.ndarray, " half_head"]:
    """Radians per position for each pair of a head's features."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "default":
        return plain
    slowed = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the features that turn few times in the original context, keeps those that
    # turn many times, and blends between.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return kept * plain + (1 - kept) * slowed
