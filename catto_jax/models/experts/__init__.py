"""A mixture of experts: a router picks a few small MLPs for each token, and weighs them.

No expert has a limit on its tokens, so a token's result never depends on the rest of its row.
LoRA leaves the router and the experts as they are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.attention import seen_by_targets
from catto_jax.models.experts import exchange
from catto_jax.models.layers import Hidden, declare, normalised
from catto_jax.models.precision import product
from catto_jax.models.sharding import constrain
from catto_jax.models.spec import ModelSpec


class Routing(NamedTuple):
    """Of one layer, or of several along a first axis."""

    chosen: Int[Array, "*layers rows slots active"]  # -1 for padding, which no expert computes.
    gates: Float[Array, "*layers rows slots active"]
    probs: Float[Array, "*layers rows slots experts"]

    def picks(self) -> Float[Array, "*layers rows slots experts"]:
        return jax.nn.one_hot(self.chosen, self.probs.shape[-1]).sum(axis=-2)


class Router(nnx.Module):
    """Always in float32: it costs little, and rounding would pick other experts."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, arch = spec, spec.architecture
        assert arch.experts
        self.experts = arch.experts
        self.weight = declare(spec, (arch.experts.total, arch.hidden_size), (None, "embed"))
        if arch.experts.beside_mlp:
            self.scale = declare(spec, (arch.hidden_size,), (None,))
            self.per_expert_scale = declare(spec, (arch.experts.total,), (None,))

    def __call__(self, x: Hidden, filled: Bool[Array, "rows slots"]) -> Routing:
        spec, experts = self.spec, self.experts
        if experts.beside_mlp:
            x = normalised(spec, x, self.scale[...].astype(jnp.float32) * x.shape[-1] ** -0.5)
        logits = product("rti,ei->rte", x, self.weight[...].astype(jnp.float32), "float32")
        logits = checkpoint_name(constrain(logits, spec.mesh, "rows", None, None), "costly")
        chosen = checkpoint_name(jax.lax.top_k(logits, experts.active)[1], "costly")
        # Masked sums, whose gradients, unlike those of gathers, repeat exactly on a GPU.
        probs, masks = jax.nn.softmax(logits), jax.nn.one_hot(chosen, experts.total)
        gates = (masks * probs[:, :, None]).sum(axis=-1)
        if experts.renormalised:
            gates /= gates.sum(axis=-1, keepdims=True)
        if experts.beside_mlp:
            gates *= (masks * self.per_expert_scale[...][None, None, None]).sum(axis=-1)
        return Routing(jnp.where(filled[..., None], chosen, -1), gates, probs)


class ExpertMlps(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, arch = spec, spec.architecture
        assert arch.experts
        count, size, embed = arch.experts.total, arch.experts.size, arch.hidden_size
        self.gate_up_proj = declare(spec, (count, 2, size, embed), exchange.INWARD)
        self.down_proj = declare(spec, (count, embed, size), exchange.OUTWARD)

    def __call__(self, x: Hidden, routing: Routing, place: Int[Array, ""]) -> Hidden:
        """Its weights are those of one layer, or of a whole stack in which it has that place."""
        inward, outward, chosen = self.gate_up_proj[...], self.down_proj[...], routing.chosen
        if outward.ndim > len(exchange.OUTWARD):
            chosen = jnp.where(chosen < 0, -1, chosen + place * outward.shape[1])
            inward, outward = (each.reshape(-1, *each.shape[2:]) for each in (inward, outward))
        y = exchange.through_experts(self.spec, x, chosen, routing.gates, (inward, outward))
        return constrain(y, self.spec.mesh, "rows", None, None)


def imbalance(routing: Routing, batch: Batch) -> Float[Array, "rows targets"]:
    """The balance loss of Fedus et al. (2022) for the sequence before each target, by layer.

    That is `experts × Σ share × probability`, where `share` is the share of the sequence's tokens
    that go to an expert, and `probability` their mean for it. It is `active` if either is even.
    This returns the mean over the layers.
    """
    ancestors = seen_by_targets(batch)
    shares, probs = (
        product("rts,lrse->lrte", ancestors, x, "float32") for x in (routing.picks(), routing.probs)
    )
    return (
        probs.shape[-1] * (shares * probs).sum(axis=-1).mean(axis=0) / ancestors.sum(axis=-1) ** 2
    )
