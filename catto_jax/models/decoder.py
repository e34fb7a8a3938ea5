"""One decoder, of which every family in `models.families` is a configuration."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.attention import NO_WINDOW, attend, lay_out
from catto_jax.models.head import head_stats
from catto_jax.models.layers import Block, Hidden, KeysValues, RMSNorm, Slots, at_slots, declare
from catto_jax.models.sharding import constrain
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import TokenStats

Weights = dict[str, Array]  # By path, such as "layers.mlp.up_proj.weight".


class Model(NamedTuple):
    """A decoder's spec with the values of its weights."""

    spec: ModelSpec
    weights: Weights


class Vocabulary(nnx.Module):
    """One vector for each token."""

    def __init__(self, spec: ModelSpec) -> None:
        shape = (spec.architecture.vocab_size, spec.architecture.hidden_size)
        self.weight = declare(spec, shape, ("vocab", "embed"), stacked=False)


class Decoder(nnx.Module):
    """Built from shapes alone, which costs no memory; `bind` gives one that can be called."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.embed_tokens = Vocabulary(spec)
        self.layers = Block(spec)
        self.norm = RMSNorm(spec, spec.architecture.hidden_size, stacked=False)
        self.lm_head = None if spec.architecture.tied_embeddings else Vocabulary(spec)

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight's shape and layout, by path."""
        flat = nnx.to_flat_state(nnx.state(self))
        return {".".join(map(str, path)): param.get_value() for path, param in flat}

    def parameters(self) -> int:
        return sum(like.size for like in self.shapes().values())

    def bind(self, weights: Mapping[str, Array]) -> "Decoder":
        graph, state = nnx.split(self)
        return nnx.merge(
            graph, nnx.map_state(lambda path, p: p.replace(weights[".".join(path)]), state)
        )

    def __call__(self, batch: Batch, layer: Weights | None = None) -> TokenStats:
        """The statistics of each target in the batch, as `[rows, targets]` arrays."""
        return self.stats(self.target_states(batch), batch, layer)

    def stats(
        self, hidden: Float[Array, "rows targets embed"], batch: Batch, layer: Weights | None = None
    ) -> TokenStats:
        head, wanted = (self.output_matrix(), layer or {}), batch.owners >= 0
        return head_stats(self.spec, hidden, head, batch.targets, wanted, batch.reference)

    def target_states(self, batch: Batch) -> Float[Array, "rows targets embed"]:
        """The last hidden state that predicts each target. A spec with a trunk starts after it."""
        span = range(self.spec.architecture.layers)[self.spec.trunk_layers :]
        # Among a few layers, what the last one saves is worth compiling it apart.
        if span.start and batch.sources.shape[1] < batch.tokens.shape[1]:
            return self.norm(self.hidden_states(batch, span, batch.sources)[0])
        return self.norm(at_slots(self.hidden_states(batch, span)[0], batch.sources))

    def hidden_states(
        self, batch: Batch, span: range | None = None, only: Slots | None = None
    ) -> tuple[Hidden, KeysValues]:
        """`run_layers` on packed rows."""
        layout = lay_out(self.spec, batch.positions, batch.ends)
        x = batch.states if span and span.start else self.embed(batch.tokens)
        assert x is not None

        def mix(window: Array, _: Any, q: Array, k: Array, v: Array) -> Array:
            return attend(self.spec, q, k, v, layout, window)

        return self.run_layers(x, batch.positions, mix, span=span, only=only)

    def run_layers(
        self,
        x: Hidden,
        positions: Int[Array, "rows slots"],
        mix: Callable[..., Array],
        cache: Any = None,
        span: range | None = None,
        only: Slots | None = None,
    ) -> tuple[Hidden, KeysValues]:
        """The output of all layers or a `span` of them, and each one's keys and values.

        A layer attends with `mix(its window, its part of cache, queries, keys, values)`. With
        `only`, the output is that of those slots, and the keys and values are the last layer's.
        """
        spec, arch = self.spec, self.spec.architecture
        # Layers share one or two sets of RoPE frequencies: take the sines once for each set.
        ropes = sorted(set(arch.rope_frequencies))
        angles = positions[None, ..., None].astype(jnp.float32) * jnp.array(ropes)[:, None, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        rope_of_layer = jnp.array([ropes.index(rope) for rope in arch.rope_frequencies])
        windows = jnp.array([window or NO_WINDOW for window in arch.windows])
        graph, states = nnx.split(self.layers)
        narrow = spec.on_cpu and any(each.dtype != jnp.float32 for each in jax.tree.leaves(states))
        narrow &= arch.layers > 1  # One layer's stack is the layer.

        def of_layer(i: Array, stack: Array) -> Array:
            if narrow and stack.dtype != jnp.float32:
                # XLA on a CPU would convert the whole stack to float32, ahead of the loop.
                stack, i = jax.lax.optimization_barrier((stack, i))
            # Counted from the top, as a trunk's layers have no adapters.
            return stack[len(stack) - arch.layers + i]

        def layer(
            x: Hidden, each: tuple[Array, Any, Any], only: Slots | None = None
        ) -> tuple[Hidden, KeysValues]:
            i, state, cached = each
            if state is None:
                state = jax.tree.map(functools.partial(of_layer, i), states)
            turn = cos[rope_of_layer[i]], sin[rope_of_layer[i]]
            own_mix = functools.partial(mix, windows[i], cached)
            x, keys_values = nnx.merge(graph, state)(x, turn, own_mix, only)
            return constrain(x, spec.mesh, "rows", None, None), keys_values

        # Norms and activations are always computed again: that is cheaper than storing them.
        keep = jax.checkpoint_policies.save_only_these_names(*(() if spec.remat else ("costly",)))
        layer = jax.checkpoint(layer, policy=keep, prevent_cse=False)
        numbers = jnp.array(span or range(arch.layers))
        if only is not None:
            if len(numbers) > 1:
                x, _ = jax.lax.scan(layer, x, (numbers[:-1], None, None))
            return layer(x, (numbers[-1], None, None), only)
        scanned = states if len(numbers) == arch.layers and not narrow else None
        return jax.lax.scan(layer, x, (numbers, scanned, cache))

    def embed(self, tokens: Int[Array, "rows slots"]) -> Hidden:
        arch = self.spec.architecture
        x = self.embed_tokens.weight[...][tokens].astype(jnp.float32) * arch.embed_scale
        if arch.pad_token is not None:
            # As in transformers, looking up the config's pad token does not train its vector.
            is_pad = tokens == arch.pad_token % arch.vocab_size
            x = jnp.where(is_pad[..., None], jax.lax.stop_gradient(x), x)
        return constrain(x, self.spec.mesh, "rows", None, None)

    def output_matrix(self) -> Float[Array, "vocab embed"]:
        return (self.lm_head or self.embed_tokens).weight[...]


def output_path(spec: ModelSpec) -> str:
    """Of `Decoder.output_matrix` among the weights."""
    return "embed_tokens.weight" if spec.architecture.tied_embeddings else "lm_head.weight"
