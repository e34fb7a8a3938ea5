"""A layer of the decoder: attention, and then an MLP or experts, each between its norms."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from catto_jax.models.experts import ExpertMlps, Router, Routing
from catto_jax.models.layers import (
    ACTIVATIONS,
    Attention,
    Given,
    Hidden,
    KeysValues,
    Linear,
    Mlp,
    RMSNorm,
    at_slots,
    declare,
)
from catto_jax.models.spec import ModelSpec

FIXED = ".layer_scalar"  # A checkpoint holds it, but it is not trained.


class Block(nnx.Module):
    """The layers of one `stacks.Stack`, by that stack's spec."""

    def __init__(self, spec: ModelSpec) -> None:
        self.arch = arch = spec.architecture
        norm = functools.partial(RMSNorm, spec, arch.hidden_size)
        self.self_attn, self.post_attention_layernorm = Attention(spec), norm()
        if arch.mlp_size:
            self.mlp = Mlp(spec)
        if arch.input_norms:
            self.input_layernorm = norm()
        if arch.output_norms:
            self.post_feedforward_layernorm = norm()
        if arch.input_norms and arch.output_norms:
            self.pre_feedforward_layernorm = norm()
        if arch.experts:
            self.router, self.experts = Router(spec), ExpertMlps(spec)
        if arch.experts and arch.experts.beside_mlp:
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
            self.pre_feedforward_layernorm_2 = norm()
        if arch.layer_inputs:
            sizes = arch.layer_inputs, arch.hidden_size
            self.per_layer_input_gate = Linear(spec, sizes, (None, "embed"), bias=False)
            self.per_layer_projection = Linear(spec, sizes[::-1], ("embed", None), bias=False)
            self.post_per_layer_input_norm = norm()
        if arch.layer_scalars:
            self.layer_scalar = declare(spec, (1,), (None,))

    def __call__(self, x: Hidden, given: Given) -> tuple[Hidden, KeysValues, Routing | None]:
        arch = self.arch
        y, keys_values = self.self_attn(self.input_layernorm(x) if arch.input_norms else x, given)
        y = self.post_attention_layernorm(y) if arch.output_norms else y
        x = at_slots(x, given.only) + arch.residual_scale * y
        y, routing = self._feed_forward(x, given)
        x += arch.residual_scale * (self.post_feedforward_layernorm(y) if arch.output_norms else y)
        if given.own_input is not None:
            gate = ACTIVATIONS[arch.activation](self.per_layer_input_gate(x))
            y = self.per_layer_projection(gate * at_slots(given.own_input, given.only))
            x += self.post_per_layer_input_norm(y)
        if arch.layer_scalars:
            x *= jax.lax.stop_gradient(self.layer_scalar[...][0].astype(jnp.float32))
        return x, keys_values, routing

    def _feed_forward(self, x: Hidden, given: Given) -> tuple[Hidden, Routing | None]:
        arch, y = self.arch, x
        if not arch.output_norms:
            y = self.post_attention_layernorm(x)
        elif arch.input_norms:
            y = self.pre_feedforward_layernorm(x)
        if not arch.experts:
            return self.mlp(y), None
        if not arch.experts.beside_mlp:
            routing = self.router(y, given.filled)
            return self.experts(y, routing, given.place), routing
        routing = self.router(x, given.filled)
        routed = self.experts(self.pre_feedforward_layernorm_2(x), routing, given.place)
        dense = self.post_feedforward_layernorm_1(self.mlp(y))
        return dense + self.post_feedforward_layernorm_2(routed), routing
