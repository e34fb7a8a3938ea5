"""Running the layers, as loops over their stacked weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models import stacks
from catto_jax.models.attention import NO_WINDOW
from catto_jax.models.block import Block
from catto_jax.models.experts import Routing
from catto_jax.models.layers import Given, Hidden, KeysValues, Slots
from catto_jax.models.sharding import constrain
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stacks import Cycle, Stack

Made = tuple[KeysValues, Routing | None]  # By one layer, or by several along a first axis.
Layer = Callable[[Hidden, tuple[Array, Any]], tuple[Hidden, Made]]


class Context(NamedTuple):
    """What all layers of a pass share."""

    positions: Int[Array, "rows slots"]
    filled: Bool[Array, "rows slots"]  # False for padding.
    mix: Callable[..., Array]  # From a layer's window, part of `cache`, queries, keys and values.
    cache: Mapping[str, Any] | None = None  # By stack: arrays with a first axis of its layers.
    layer_inputs: Float[Array, "rows slots layers size"] | None = None


class Output(NamedTuple):
    hidden: Hidden
    keys_values: dict[str, KeysValues]  # By stack, of each layer that was run and has its own.
    lent: dict[int, KeysValues]  # By layer, those that other layers use.
    routing: Routing | None  # Of each layer that was run, stack after stack.


def run_layers(
    spec: ModelSpec,
    blocks: Mapping[str, Block],
    x: Hidden,
    context: Context,
    span: Sequence[int],
    lent: Mapping[int, KeysValues],
    only: Slots | None = None,
) -> Output:
    """`lent` is from the layers before the `span`. For `only`, see `Given`."""
    lent, made = dict(lent), dict[str, list[Made]]()
    cycles = [*stacks.cycles(spec, span if only is None else span[:-1])]
    cycles += [] if only is None else stacks.cycles(spec, span[-1:])
    for cycle in cycles:
        slots = only if cycle is cycles[-1] else None
        own = [
            _layer(spec, stack, blocks[stack.name], context, lent, slots) for stack, _ in cycle.runs
        ]
        x, found = _run_cycle(cycle, own, x, is_alone=slots is not None)
        for (stack, _), each in zip(cycle.runs, found, strict=True):
            made.setdefault(stack.name, []).append(each)
            for place, layer in enumerate(i for i in stack.layers if i in cycle.layers):
                if layer in stacks.lenders(spec):
                    lent[layer] = each[0][0][place], each[0][1][place]
    joined = {name: _joined(each) for name, each in made.items()}
    owners = {each.name for each in stacks.stacks_of(spec) if each.shape.lender is None}
    keys_values = {name: each[0] for name, each in joined.items() if name in owners}
    return Output(x, keys_values, lent, _joined([each[1] for each in joined.values()]))


def _joined(parts: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _run_cycle(
    cycle: Cycle, layers: Sequence[tuple[Layer, Any]], x: Hidden, is_alone: bool
) -> tuple[Hidden, list[Made]]:
    def one_turn(x: Hidden, each: Sequence[tuple[Array, Any]]) -> tuple[Hidden, list[Made]]:
        found = []
        for (layer, _), own in zip(layers, each, strict=True):
            if is_alone:  # Its output has another shape than its input.
                x, made = layer(x, jax.tree.map(lambda y: y[0], own))
                made = jax.tree.map(lambda y: y[None], made)
            else:
                x, made = jax.lax.scan(layer, x, own)
            found.append(made)
        return x, found

    inputs = []
    for (stack, _), (_, scanned) in zip(cycle.runs, layers, strict=True):
        places = [n for n, i in enumerate(stack.layers) if i in cycle.layers]
        cut = functools.partial(_cut, len(stack.layers) - places[0], len(places))
        inputs.append((jnp.array(places), jax.tree.map(cut, scanned)))
    if cycle.repeats == 1:
        return one_turn(x, inputs)
    turns = jax.tree.map(lambda y: y.reshape(cycle.repeats, -1, *y.shape[1:]), inputs)
    x, found = jax.lax.scan(one_turn, x, turns)
    return x, jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), found)


def _cut(from_top: int, count: int, whole: Array) -> Array:
    """Counted from the top, as a trunk's layers have no adapters."""
    if count == len(whole):
        return whole
    # jax 0.10 cannot add the gradient of a static slice to a reference.
    return jax.lax.dynamic_slice_in_dim(whole, len(whole) - from_top, count)


def _layer(
    spec: ModelSpec,
    stack: Stack,
    block: Block,
    context: Context,
    lent: Mapping[int, KeysValues],
    only: Slots | None,
) -> tuple[Layer, Any]:
    """A function of the layer's place in its stack and of its part of some weights, and those.

    The weights that are trained must be among them. The function would give each layer a gradient
    of the whole stack for any that it takes out itself.
    """
    arch, lender = stack.spec.architecture, stack.shape.lender
    # Layers share one or two sets of RoPE frequencies: take the sines once for each set.
    ropes = sorted(set(arch.rope_frequencies))
    positions = context.positions[None, ..., None].astype(jnp.float32)
    angles = positions * jnp.array(ropes)[:, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rope_of_layer = jnp.array([ropes.index(rope) for rope in arch.rope_frequencies])
    windows = jnp.array([window or NO_WINDOW for window in arch.windows])
    graph, state = nnx.split(block)
    named, structure = jax.tree.flatten_with_path(state)
    narrow = spec.on_cpu and any(each.dtype != jnp.float32 for _, each in named)
    narrow &= arch.layers > 1  # One layer's stack is the layer.
    scanned = [
        each if not (narrow or spec.trunk_layers) or "lora_" in jax.tree_util.keystr(path) else None
        for path, each in named
    ]

    def of_layer(i: Array, path: Any, whole: Array) -> Array:
        if spec.mesh.size == 1 and "experts" in jax.tree_util.keystr(path):
            return whole  # Each expert is taken out when it is used, which saves a copy.
        if narrow:  # XLA on a CPU would convert the whole stack to float32, ahead of the loop.
            whole, i = jax.lax.optimization_barrier((whole, i))
        return whole[i]

    def cached(i: Array) -> Any:
        owner = stack if lender is None else stacks.stack_of(spec, lender)
        place = i if lender is None else owner.layers.index(lender)
        return context.cache and jax.tree.map(lambda x: x[place], context.cache[owner.name])

    def layer(x: Hidden, each: tuple[Array, Any]) -> tuple[Hidden, Made]:
        (i, parts), inputs = each, context.layer_inputs
        own = [
            of_layer(i, *y) if part is None else part for part, y in zip(parts, named, strict=True)
        ]
        given = Given(
            place=i,
            turn=(cos[rope_of_layer[i]], sin[rope_of_layer[i]]),
            query_scale=jnp.array(arch.query_scales)[i] if arch.query_scales else arch.query_scale,
            mix=functools.partial(context.mix, windows[i], cached(i)),
            filled=context.filled,
            only=only,
            borrowed=None if lender is None else lent[lender],
            own_input=None if inputs is None else inputs[:, :, jnp.array(stack.layers)[i]],
        )
        x, keys_values, routing = nnx.merge(graph, jax.tree.unflatten(structure, own))(x, given)
        return constrain(x, spec.mesh, "rows", None, None), (keys_values, routing)

    # Norms and activations are always computed again: that is cheaper than storing them.
    keep = jax.checkpoint_policies.save_only_these_names(*(() if spec.remat else ("costly",)))
    return jax.checkpoint(layer, policy=keep, prevent_cse=False), scanned
