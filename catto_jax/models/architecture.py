"""What a model's config means for the maths."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from catto_jax.models import rope
from catto_jax.models.families import FAMILIES
from catto_jax.models.traits import FULL, SLIDING, Experts, LayerShape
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
    input_norms: bool = True  # OLMo normalises only what attention and the MLP return,
    norms_span_heads: bool = False  # and the queries or keys of all its heads together.
    residual_scale: float = 1.0  # Of what attention and the MLP add.
    logit_scale: float = 1.0
    experts: Experts | None = None
    value_norms: bool = False  # Gemma 4's, which have no weights.
    layer_scalars: bool = False  # A stored number multiplies each layer's output.
    layer_inputs: int = 0  # The size of the further embedding that each layer has of a token.
    # Per layer, where they differ:
    shapes: tuple[LayerShape, ...] = dataclasses.field(default=(), repr=False)
    query_scales: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def layer_shapes(self) -> tuple[LayerShape, ...]:
        alike = LayerShape(self.head_size, self.kv_heads, self.mlp_size)
        return self.shapes or (alike,) * self.layers

    def of_layers(self, layers: Sequence[int]) -> "Architecture":
        """With those alone."""
        per_layer = ("windows", "rope_frequencies", "shapes", "query_scales")
        found: dict[str, Any] = {name: getattr(self, name) for name in per_layer}
        found = {name: own and tuple(own[i] for i in layers) for name, own in found.items()}
        return dataclasses.replace(self, **found)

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
    by_layer = {"head_dim", "num_key_value_heads"} if traits.shapes else set()
    for field in sorted(set(config.per_layer_attributes or ()) - by_layer):
        require(False, f"a {field} for each layer")
    for field, is_asked in traits.refused.items():
        require(not is_asked, f"{field}={getattr(config, field, None)!r} in this family")
    activation = getattr(config, traits.activation_field)
    window = getattr(config, "sliding_window", None)
    kinds = traits.layer_types or [FULL] * config.num_hidden_layers
    experts = traits.others.get("experts")
    shapes = traits.shapes or [
        LayerShape(
            getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads,
            config.num_key_value_heads,
            0 if experts else config.intermediate_size,
        )
    ] * len(kinds)
    ropes = [config.rope_parameters.get(kind, config.rope_parameters) for kind in kinds]
    looking_ahead = getattr(config, "use_bidirectional_attention", None)

    require(activation in ("silu", "gelu_pytorch_tanh"), f"the activation {activation!r}")
    require(set(kinds) <= {SLIDING, FULL}, f"the layer_types {sorted(set(kinds))}")
    require(looking_ahead in (None, False, "vision"), "use_bidirectional_attention")
    require(getattr(config, "is_causal", True), "is_causal=False")
    require(not getattr(config, "rope_interleaved", None), "rope_interleaved")
    require(bool(traits.layer_types) or not window, "a sliding_window in this family")
    if experts:
        is_sound = all(experts[:3]) and experts.active <= experts.total
        require(is_sound, f"{experts.active} of {experts.total} experts of size {experts.size}")
    for each in ropes:
        kind, is_whole = each["rope_type"], each.get("partial_rotary_factor", 1) == 1
        require(kind in rope.ROPE_TYPES, f"the RoPE scaling {kind!r}")
        require(kind in rope.UNSCALED or bool(each.get("factor")), f"{kind!r} RoPE with no factor")
        require(is_whole or kind == "proportional", "a partial_rotary_factor")
    turning = zip(ropes, traits.has_rope or [1] * len(ropes), strict=False)
    ropes = [each if turns else rope.NONE for each, turns in turning]
    scale = traits.query_scale or shapes[0].head_size ** -0.5
    scales = tuple(scale * rope.score_scale(each) for each in ropes)

    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=shapes[0].mlp_size,
        heads=config.num_attention_heads,
        kv_heads=shapes[0].kv_heads,
        head_size=shapes[0].head_size,
        context_length=max(rope.context_length(x, config.max_position_embeddings) for x in ropes),
        activation=activation,
        norm_eps=config.rms_norm_eps,
        norm_offset=traits.norm_offset,
        embed_scale=traits.embed_scale,
        query_scale=scales[0],
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=traits.attention_bias,
        mlp_bias=traits.mlp_bias,
        output_norms=traits.output_norms,
        qk_norms=traits.qk_norms,
        attention_cap=traits.attention_cap,
        logit_cap=traits.logit_cap,
        pad_token=config.pad_token_id,
        windows=tuple(window if kind == SLIDING else None for kind in kinds),
        rope_frequencies=tuple(
            tuple(rope.frequencies(each, shape.head_size).tolist())
            for each, shape in zip(ropes, shapes, strict=True)
        ),
        shapes=traits.shapes,
        query_scales=scales if len(set(scales)) > 1 else (),
        **traits.others,
    )
