"""One decoder, of which every family in `models.families` is a configuration."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models import scanning, stacks
from catto_jax.models.attention import attend, filled_slots, lay_out
from catto_jax.models.block import Block
from catto_jax.models.experts import Routing, imbalance
from catto_jax.models.head import head_stats
from catto_jax.models.layers import Hidden, KeysValues, RMSNorm, Slots, at_slots, declare
from catto_jax.models.precision import project
from catto_jax.models.sharding import constrain
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import TokenStats

Weights = dict[str, Array]  # By path, such as "layers.mlp.up_proj.weight".
Ids = Int[Array, "rows slots"]
TargetStates = Float[Array, "rows targets embed"]


class Model(NamedTuple):
    """A decoder's spec with the values of its weights."""

    spec: ModelSpec
    weights: Weights


class Table(nnx.Module):
    """A matrix that belongs to no layer."""

    def __init__(self, spec: ModelSpec, rows: int, columns: int) -> None:
        self.weight = declare(spec, (rows, columns), ("vocab", "embed"), stacked=False)


class Decoder(nnx.Module):
    """Built from shapes alone, which costs no memory; `bind` gives one that can be called."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, arch = spec, spec.architecture
        self.embed_tokens = Table(spec, arch.vocab_size, arch.hidden_size)
        for stack in stacks.stacks_of(spec):
            setattr(self, stack.name, Block(stack.spec))
        # The logits are linear in the last norm, so it takes their scale.
        self.norm = RMSNorm(spec, arch.hidden_size, stacked=False, gain=arch.logit_scale)
        is_tied = arch.tied_embeddings
        self.lm_head = None if is_tied else Table(spec, arch.vocab_size, arch.hidden_size)
        if width := arch.layers * arch.layer_inputs:
            self.embed_tokens_per_layer = Table(spec, arch.vocab_size, width)
            self.per_layer_model_projection = Table(spec, width, arch.hidden_size)
            self.per_layer_projection_norm = RMSNorm(spec, arch.layer_inputs, stacked=False)

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight's shape and layout, by path."""
        flat = nnx.to_flat_state(nnx.state(self))
        return {".".join(map(str, path)): param.get_value() for path, param in flat}

    def parameters(self) -> int:
        return sum(like.size for like in self.shapes().values())

    def active_sizes(self) -> dict[str, int]:
        """Each weight's size, less that of the experts which a token does not use."""
        experts = self.spec.architecture.experts
        return {
            path: like.size // experts.total * experts.active
            if experts and ".experts." in path
            else like.size
            for path, like in self.shapes().items()
        }

    def bind(self, weights: Mapping[str, Array]) -> "Decoder":
        graph, state = nnx.split(self)
        return nnx.merge(
            graph, nnx.map_state(lambda path, p: p.replace(weights[".".join(path)]), state)
        )

    def __call__(self, batch: Batch, layer: Weights | None = None) -> TokenStats:
        """The statistics of each target in the batch, as `[rows, targets]` arrays."""
        return self.stats(*self.target_states(batch), batch, layer)

    def stats(
        self,
        hidden: TargetStates,
        routing: Routing | None,
        batch: Batch,
        layer: Weights | None = None,
    ) -> TokenStats:
        head, wanted = (self.output_matrix(), layer or {}), batch.owners >= 0
        stats = head_stats(self.spec, hidden, head, batch.targets, wanted, batch.reference)
        return stats._replace(imbalance=imbalance(routing, batch)) if routing else stats

    def target_states(self, batch: Batch) -> tuple[TargetStates, Routing | None]:
        """The last hidden state that predicts each target. A spec with a trunk starts after it."""
        arch = self.spec.architecture
        span = range(self.spec.trunk_layers, arch.layers)
        # Among a few layers, what the last one saves is worth compiling it apart.
        if span.start and batch.sources.shape[1] < batch.tokens.shape[1] and not arch.experts:
            return self.norm(self.on_rows(batch, span, batch.sources).hidden), None
        found = self.on_rows(batch, span)
        return self.norm(at_slots(found.hidden, batch.sources)), found.routing

    def trunk_states(self, batch: Batch) -> Float[Array, "rows slots width"]:
        """`Batch.states`: the trunk's output, and then any keys and values that it lends."""
        found = self.on_rows(batch, range(self.spec.trunk_layers))
        parts = jax.tree.leaves([found.hidden, found.lent])
        return jnp.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=-1)

    def on_rows(
        self, batch: Batch, span: range | None = None, only: Slots | None = None
    ) -> scanning.Output:
        """`run_layers` on packed rows."""
        layout = lay_out(self.spec, batch.positions, batch.ends)

        def mix(window: Array, _: Any, q: Array, k: Array, v: Array) -> Array:
            return attend(self.spec, q, k, v, layout, window)

        x, lent = self._from_trunk(batch) if span and span.start else (None, None)
        filled = filled_slots(batch)
        return self.run_layers(
            batch.tokens, batch.positions, mix, x=x, filled=filled, span=span, lent=lent, only=only
        )

    def run_layers(
        self,
        tokens: Ids,
        positions: Ids,
        mix: Callable[..., Array],
        *,
        x: Hidden | None = None,
        filled: Bool[Array, "rows slots"] | None = None,
        cache: Mapping[str, Any] | None = None,
        span: range | None = None,
        lent: Mapping[int, KeysValues] | None = None,
        only: Slots | None = None,
    ) -> scanning.Output:
        """All layers or a `span` of them, on `x` or else on the tokens' embeddings."""
        spec, embedded = self.spec, self.embed(tokens)
        filled = jnp.ones(tokens.shape, bool) if filled is None else filled
        context = scanning.Context(positions, filled, mix, cache, self._inputs(tokens, embedded))
        blocks = {each.name: getattr(self, each.name) for each in stacks.stacks_of(spec)}
        x, span = embedded if x is None else x, span or range(spec.architecture.layers)
        return scanning.run_layers(spec, blocks, x, context, span, lent or {}, only)

    def embed(self, tokens: Ids) -> Hidden:
        return self._looked_up(self.embed_tokens, tokens) * self.spec.architecture.embed_scale

    def output_matrix(self) -> Float[Array, "vocab embed"]:
        return (self.lm_head or self.embed_tokens).weight[...]

    def _looked_up(self, table: Table, tokens: Ids) -> Float[Array, "rows slots width"]:
        arch, x = self.spec.architecture, table.weight[...][tokens].astype(jnp.float32)
        if arch.pad_token is not None:
            # As in transformers, looking up the config's pad token does not train its vector.
            is_pad = tokens == arch.pad_token % arch.vocab_size
            x = jnp.where(is_pad[..., None], jax.lax.stop_gradient(x), x)
        return constrain(x, self.spec.mesh, "rows", None, None)

    def _inputs(self, tokens: Ids, x: Hidden) -> Float[Array, "rows slots layers size"] | None:
        """Each layer's own embedding of a token, with a projection of the common one."""
        spec, arch = self.spec, self.spec.architecture
        if not (size := arch.layer_inputs):
            return None
        own = self._looked_up(self.embed_tokens_per_layer, tokens) * math.sqrt(size)
        common = project(x, self.per_layer_model_projection.weight[...], spec.dtype)
        own, common = (y.reshape(*tokens.shape, arch.layers, size) for y in (own, common))
        both = own + self.per_layer_projection_norm(common / math.sqrt(arch.hidden_size))
        return constrain(both / math.sqrt(2), spec.mesh, "rows", None, None, None)

    def _from_trunk(self, batch: Batch) -> tuple[Hidden, dict[int, KeysValues]]:
        assert batch.states is not None
        start, lent = self.spec.architecture.hidden_size, {}
        x = batch.states[..., :start]
        for layer, (heads, size) in _lent_by_trunk(self.spec).items():
            both = batch.states[..., start : (start := start + 2 * heads * size)]
            k, v = jnp.split(both.reshape(*x.shape[:2], -1, size), 2, axis=2)
            lent[layer] = k, v
        return x, lent


def trunk_width(spec: ModelSpec) -> int:
    """Of `Decoder.trunk_states`."""
    return spec.architecture.hidden_size + 2 * sum(map(math.prod, _lent_by_trunk(spec).values()))


def _lent_by_trunk(spec: ModelSpec) -> dict[int, tuple[int, int]]:
    shapes = {i: spec.architecture.layer_shapes[i] for i in stacks.lenders(spec)}
    return {i: (x.kv_heads, x.head_size) for i, x in shapes.items() if i < spec.trunk_layers}


def is_matrix(path: str) -> bool:
    """Whether a layer multiplies by that weight in the spec's dtype."""
    ends = ("_proj.weight", "_proj", "_gate.weight", "_projection.weight")
    return path.startswith("layers") and path.endswith(ends)


def output_path(spec: ModelSpec) -> str:
    """Of `Decoder.output_matrix` among the weights."""
    return "embed_tokens.weight" if spec.architecture.tied_embeddings else "lm_head.weight"
