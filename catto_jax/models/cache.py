"""The key-value cache: each prompt's keys once, and those of each lane that continues it.

A lane is one sample or one beam. To the layers, prompts are rows and lanes are slots.
"""

import dataclasses
import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch
from catto_jax.models.attention import seen_by_targets
from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.head import logits
from catto_jax.models.layers import KeysValues
from catto_jax.models.precision import ordered_product, soft_cap
from catto_jax.models.sharding import constrain
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stacks import stacks_of

LaneLogits = Float[Array, "prompts lanes vocab"]
LaneStates = Float[Array, "prompts lanes embed"]
PerLane = Int[Array | np.ndarray, "prompts lanes"]
Places = Int[np.ndarray, " count"]  # The row of each of some prompts.

OfPrompts = Float[Array, "layers prompts kv_heads length head"]
OfLanes = Float[Array, "layers prompts lanes kv_heads new head"]

_Arrays = TypeVar("_Arrays")
_LARGE_LAYER = 2**22  # Bytes. To copy a smaller one costs less than a call of its own.


class Prompts(NamedTuple):
    past: dict[str, tuple[OfPrompts, OfPrompts]]  # By stack, the keys and the values.
    lengths: Int[Array, " prompts"]
    last: Float[Array, "prompts embed"]  # The hidden state that predicts the first new token.


Lanes = dict[str, tuple[OfLanes, OfLanes]]  # Likewise.


class Rows:
    """A model with the prompts that it is continuing. A finished row takes another prompt.

    XLA on a CPU copies each layer's weights and keys out of their stacks in every step, which
    takes about as long as its products. So there each layer is a call of its own, on views.
    """

    def __init__(self, model: Model, count: int, length: int) -> None:
        self.model, self.prompts = model, empty_prompts(model.spec, count, length)
        spec, layers = model.spec, model.spec.architecture.layers
        size = sum(x.nbytes for path, x in model.weights.items() if path.startswith("layers."))
        self.parts, self._views = [model], list[Prompts]()
        are_alike = not spec.architecture.shapes
        if spec.on_cpu and spec.mesh.size == 1 and are_alike and size >= layers * _LARGE_LAYER:
            self.parts = [_one_layer(model, i) for i in range(layers)]

    def fill(self, batch: Batch, places: Places) -> None:
        self._views = []  # They would keep the old keys from being overwritten.
        self.prompts = jax.block_until_ready(prefill(*self.model, self.prompts, batch, places))

    def keep(self, places: Places) -> None:
        """Only those rows, in that order."""
        whole, self._views = self.prompts, []
        self.prompts = Prompts(_rows_of(whole.past, places, 1), *_rows_of(whole[1:], places, 0))

    def of_part(self, i: int) -> Prompts:
        whole = self.prompts
        if len(self.parts) > 1 and not self._views:
            self._views = [
                whole._replace(past=jax.tree.map(functools.partial(_view, i=n), whole.past))
                for n in range(len(self.parts))
            ]
        return self._views[i] if self._views else whole


class Steps:
    """A model's steps through the lanes of its rows, with the past that they add to.

    Each lane's past is a ring, and all are written at one place. So a lane begins anew, at any
    step, just by counting its tokens from 0.
    """

    def __init__(self, rows: Rows, lanes: int, new: int) -> None:
        self._rows, self._taken, count = rows, 0, len(rows.prompts.lengths)
        self._pasts = [empty_lanes(part.spec, count, lanes, new) for part in rows.parts]

    def follow(self, parents: PerLane) -> None:
        self._pasts = [follow(past, parents) for past in self._pasts]

    def keep(self, places: Places) -> None:
        self._pasts = [_rows_of(past, places, 1) for past in self._pasts]

    def next_logits(self, tokens: PerLane, held: PerLane) -> LaneLogits:
        """Feeds each lane its token, which follows the `held` that the lane was fed before."""
        rows, x = self._rows, embedded(*self._rows.model, tokens)
        for i, part in enumerate(rows.parts):
            past = self._pasts[i]
            x, new = through_layers(*part, rows.of_part(i), past, tokens, x, held, self._taken)
            self._pasts[i] = _written(part.spec, past, new, self._taken)
        self._taken += 1
        return next_logits(*rows.model, x)


@functools.partial(jax.jit, static_argnums=2)
def _rows_of(arrays: _Arrays, places: Places, axis: int) -> _Arrays:
    return jax.tree.map(lambda x: x.take(places, axis), arrays)


def _view(stack: Array, i: int) -> Array:
    return jax.device_put(np.asarray(stack)[i : i + 1], stack.sharding, may_alias=True)


def _one_layer(model: Model, i: int) -> Model:
    """A model of that layer alone. Its arrays share the memory of the whole model's."""
    arch = model.spec.architecture.of_layers([i])
    weights = {k: _view(x, i) if k.startswith("layers.") else x for k, x in model.weights.items()}
    return Model(dataclasses.replace(model.spec, architecture=arch), weights)


def bytes_a_token(spec: ModelSpec) -> int:
    arrays = jax.tree.leaves(jax.eval_shape(lambda: _zeros(spec, (), 1)))
    return sum(each.size * each.dtype.itemsize for each in arrays)


def _zeros(spec: ModelSpec, batch: tuple[int, ...], length: int) -> dict[str, tuple[Array, Array]]:
    found = {}
    for name, layers, shape, _ in stacks_of(spec):
        if shape.lender is None:
            sizes = (len(layers), *batch, shape.kv_heads, length, shape.head_size)
            found[name] = jnp.zeros(sizes, spec.dtype), jnp.zeros(sizes, spec.dtype)
    return found


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_prompts(spec: ModelSpec, count: int, length: int) -> Prompts:
    lengths, last = jnp.zeros(count, jnp.int32), jnp.zeros((count, spec.architecture.hidden_size))
    return _placed(spec, Prompts(_zeros(spec, (count,), length), lengths, last))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def empty_lanes(spec: ModelSpec, count: int, lanes: int, new: int) -> Lanes:
    return _placed_lanes(spec, _zeros(spec, (count, lanes), new))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    spec: ModelSpec, weights: Weights, prompts: Prompts, batch: Batch, places: Places
) -> Prompts:
    """Adds the prompts of a packed batch. Each has one target, whose owner indexes `places`."""
    decoder = Decoder(spec).bind(weights)
    hidden, keys_values, *_ = decoder.on_rows(batch)
    ancestors = seen_by_targets(batch)
    first_slots = functools.partial(jnp.flatnonzero, size=_length(prompts.past))
    paths, rows = jax.vmap(jax.vmap(first_slots))(ancestors), jnp.arange(len(hidden))[:, None]
    owners = jnp.where(batch.owners < 0, len(prompts.lengths), places[batch.owners])

    def stored(whole: Array, packed: Array) -> Array:
        # As whole numbers: to move bfloat16 values, a CPU would widen the whole cache to float32.
        bits = jnp.uint16 if whole.dtype == jnp.bfloat16 else whole.dtype

        def add(i: Array, so_far: Array) -> Array:
            """A layer at a time, since each prompt has its own copy of what the prompts share."""
            found = packed[i].astype(whole.dtype).view(bits)[rows[..., None], paths]
            return so_far.at[i, owners].set(found.swapaxes(2, 3), mode="drop")

        return jax.lax.fori_loop(0, len(whole), add, whole.view(bits)).view(whole.dtype)

    filled = Prompts(
        jax.tree.map(stored, prompts.past, keys_values),
        prompts.lengths.at[owners].set(ancestors.sum(axis=2), mode="drop"),
        prompts.last.at[owners].set(decoder.norm(hidden[rows, batch.sources]), mode="drop"),
    )
    return _placed(spec, filled)


@functools.partial(jax.jit, static_argnums=0)
def first_logits(
    spec: ModelSpec, weights: Weights, prompts: Prompts, places: Places
) -> Float[Array, "count 1 vocab"]:
    return logits(spec, prompts.last[places, None], Decoder(spec).bind(weights).output_matrix())


@functools.partial(jax.jit, static_argnums=0)
def embedded(spec: ModelSpec, weights: Weights, tokens: PerLane) -> LaneStates:
    return Decoder(spec).bind(weights).embed(jnp.asarray(tokens))


@functools.partial(jax.jit, static_argnums=0)
def through_layers(
    spec: ModelSpec,
    weights: Weights,
    prompts: Prompts,
    lanes: Lanes,
    tokens: PerLane,
    x: LaneStates,
    held: PerLane,
    step: int,
) -> tuple[LaneStates, dict[str, KeysValues]]:
    """Of each lane's new token, which follows the `held` that the lane was fed before."""
    decoder, at = Decoder(spec).bind(weights), step % _length(lanes)
    positions = prompts.lengths[:, None] + held
    mix = functools.partial(_attend, spec, prompts.lengths, held, at)
    past = {name: (*prompts.past[name], *own) for name, own in lanes.items()}
    return decoder.run_layers(jnp.asarray(tokens), positions, mix, x=x, cache=past)[:2]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _written(spec: ModelSpec, lanes: Lanes, new: dict[str, KeysValues], step: int) -> Lanes:
    """A call of its own, since XLA copies a whole array that one program both reads and changes."""

    def grown(whole: Array, part: Array) -> Array:
        at = step % _length(lanes)
        return jax.lax.dynamic_update_index_in_dim(whole, part.astype(whole.dtype), at, axis=4)

    return _placed_lanes(spec, jax.tree.map(grown, lanes, new))


def _length(past: dict[str, tuple[Array, Array]]) -> int:
    return jax.tree.leaves(past)[0].shape[-2]


@functools.partial(jax.jit, static_argnums=0)
def next_logits(spec: ModelSpec, weights: Weights, hidden: LaneStates) -> LaneLogits:
    decoder = Decoder(spec).bind(weights)
    return logits(spec, decoder.norm(hidden), decoder.output_matrix())


@jax.jit
def follow(lanes: Lanes, parents: PerLane) -> Lanes:
    """Each lane takes over its parent's past, as beams do."""
    take = jax.vmap(lambda past, chosen: past[:, chosen], in_axes=(1, 0), out_axes=1)
    return jax.tree.map(lambda whole: take(whole, parents), lanes)


def _attend(
    spec: ModelSpec,
    lengths: Int[Array, " prompts"],
    held: PerLane,
    at: int,
    window: Int[Array, ""],
    cached: tuple[Array, Array, Array, Array],
    q: Float[Array, "prompts lanes heads head"],
    k: Float[Array, "prompts lanes kv_heads head"],
    v: Float[Array, "prompts lanes kv_heads head"],
) -> Float[Array, "prompts lanes heads head"]:
    """One softmax over the prompt, the lane's past and the new token itself."""
    prompt_keys, prompt_values, lane_keys, lane_values = cached
    times = functools.partial(ordered_product, dtype=spec.dtype)
    grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
    k, v = (x.astype(spec.dtype).astype(jnp.float32)[:, :, :, None] for x in (k, v))
    parts = [
        times("plhgd,phkd->plhgk", grouped, prompt_keys),
        times("plhkd,plhgd->plhgk", lane_keys, grouped),
        (grouped * k).sum(axis=-1, keepdims=True),
    ]
    scores = soft_cap(jnp.concatenate(parts, axis=-1), spec.architecture.attention_cap)

    length, new = prompt_keys.shape[2], lane_keys.shape[3]
    before_end, fed = lengths[:, None, None] - jnp.arange(length)[None, None], held[..., None]
    back = 1 + (at - 1 - jnp.arange(new)[None, None]) % new
    of_prompt = (before_end > 0) & (before_end + fed < window)
    of_lane = (back <= fed) & (back < window)
    visible = jnp.concatenate([of_prompt, of_lane, jnp.ones(fed.shape, bool)], axis=2)
    probs = jax.nn.softmax(jnp.where(visible[:, :, None, None], scores, -jnp.inf))

    mixed = times("plhgk,phkd->plhgd", probs[..., :length], prompt_values)
    mixed += times("plhgk,plhkd->plhgd", probs[..., length:-1], lane_values)
    return (mixed + probs[..., -1:] * v).reshape(q.shape)


def _placed(spec: ModelSpec, prompts: Prompts) -> Prompts:
    axes = (None, "rows", "heads", None, None)
    past = jax.tree.map(lambda x: constrain(x, spec.mesh, *axes), prompts.past)
    lengths = constrain(prompts.lengths, spec.mesh, "rows")
    return Prompts(past, lengths, constrain(prompts.last, spec.mesh, "rows", None))


def _placed_lanes(spec: ModelSpec, lanes: Lanes) -> Lanes:
    axes = (None, "rows", None, "heads", None, None)
    return jax.tree.map(lambda x: constrain(x, spec.mesh, *axes), lanes)
