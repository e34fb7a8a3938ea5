"""The forward pass over packed examples."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch, Example, Shape, fingerprint
from catto_jax.inference.batching import choose_shape, device_batches
from catto_jax.models.decoder import Decoder, Model, Weights
from catto_jax.models.sharding import shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import TokenStats
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import progress
from catto_jax.store import NO_STORE, Store, key_of

_EXAMPLES_A_ROW = 64  # Packed together: enough to fill rows well, few enough to show progress.

BatchTransform = Callable[[Batch], Batch]  # Adds the states after a frozen trunk.


@functools.partial(jax.jit, static_argnums=0)
def forward(
    spec: ModelSpec, weights: Weights, batch: Batch, layer: Weights | None = None
) -> TokenStats:
    return Decoder(spec).bind(weights)(batch, layer)


@functools.partial(jax.jit, static_argnums=0)
def target_logps(
    spec: ModelSpec, weights: Weights, batch: Batch, layer: Weights | None = None
) -> Float[Array, "rows targets"]:
    """The compiler leaves out the other statistics."""
    return forward(spec, weights, batch, layer).target_logp


@functools.partial(jax.jit, static_argnums=0)
def target_states(
    spec: ModelSpec, weights: Weights, batch: Batch
) -> Float[Array, "rows targets embed"]:
    return Decoder(spec).bind(weights).target_states(batch)[0]


@functools.partial(jax.jit, static_argnums=2)
def response_sums(
    values: Float[Array, "rows targets"], owners: Int[Array, "rows targets"], responses: int
) -> Float[Array, " responses"]:
    """Each response's sum. Unlike a scatter-add, a masked sum repeats exactly on a GPU."""
    owned = owners[None] == jnp.arange(responses)[:, None, None]
    return jnp.where(owned, values[None], 0).sum(axis=(1, 2))


def token_stats(
    model: Model, examples: Sequence[Example], title: str, layer: Weights | None = None
) -> Iterator[list[TokenStats]]:
    """For each example in order, the statistics of each response's tokens, as NumPy arrays."""

    def of_batch(batch: Batch) -> np.ndarray:
        return stacked(forward(*model, batch, layer))

    for responses in _per_token(model, examples, title, of_batch):
        yield [TokenStats(*values.T) for values in responses]


def stacked(stats: TokenStats) -> Float[np.ndarray, "rows targets stats"]:
    return np.stack([*map(hosts.to_numpy, stats)], axis=-1)


def token_states(
    model: Model, examples: Sequence[Example], title: str
) -> Iterator[list[Float[np.ndarray, "tokens embed"]]]:
    """For each example in order, the hidden states that predict each response's tokens."""
    return _per_token(model, examples, title, lambda b: hosts.to_numpy(target_states(*model, b)))


def _per_token(
    model: Model,
    examples: Sequence[Example],
    title: str,
    of_batch: Callable[[Batch], Float[np.ndarray, "rows targets values"]],
) -> Iterator[list[Float[np.ndarray, "tokens values"]]]:
    for group, shape in in_groups(model.spec, examples, title):
        batches = device_batches(model.spec, group, shape)
        yield from by_response(group, batches, require_finite(list(map(of_batch, batches))))


def in_groups(
    spec: ModelSpec, examples: Sequence[Example], title: str
) -> Iterator[tuple[Sequence[Example], Shape]]:
    """The examples that are packed together, with the shape that all share. Shows progress."""
    if not examples:
        return
    shape = choose_shape(spec, groups := _groups(spec, examples))
    with progress(title, len(examples)) as advance:
        for group in groups:
            yield group, shape
            advance(len(group))


def _groups(spec: ModelSpec, examples: Sequence[Example]) -> list[Sequence[Example]]:
    size = _EXAMPLES_A_ROW * shard_count(spec.mesh, "rows")
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def require_finite(values: Sequence[np.ndarray]) -> np.ndarray:
    """The batches' values as one array."""
    if not np.isfinite(whole := np.stack(values)).all():
        raise UserError("The model's output is not finite. Check its weights for NaN.")
    return whole


def by_response(
    examples: Sequence[Example],
    batches: Sequence[Batch],
    values: Float[np.ndarray, "batches rows targets ..."],
) -> Iterator[list[Float[np.ndarray, "tokens ..."]]]:
    """Unpacks values of the batches' targets: for each example, those of each response."""
    owners = np.stack([hosts.to_numpy(batch.owners) for batch in batches]).ravel()
    order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    ends = np.cumsum([count for example in examples for count in example.target_counts])
    parts = iter(np.split(values.reshape(len(owners), *values.shape[3:])[order], ends[:-1]))
    for example in examples:
        yield [next(parts) for _ in example.responses]


def response_logps(
    model: Model,
    examples: Sequence[Example],
    title: str,
    layer: Weights | None = None,
    with_states: BatchTransform | None = None,
    store: Store = NO_STORE,
    model_key: str = "",
) -> list[list[float]]:
    """For each example in order, each response's log-probability.

    Args:
        model: The model.
        examples: Prompts with their responses.
        title: Of the progress bar.
        layer: A LitCab layer, or none.
        with_states: Adds the states of the model's frozen trunk, if it has one.
        store: Gets each group's result. The groups that it holds are not computed again.
        model_key: The part of the store's keys that stands for the model and the layer.
    """

    def of_batch(batch: Batch) -> np.ndarray:
        batch = with_states(batch) if with_states else batch
        return hosts.to_numpy(target_logps(*model, batch, layer))

    keys = [key_of(model_key, fingerprint(group)) for group in _groups(model.spec, examples)]
    found, stored = [], store.get_many(keys)
    for (group, shape), key in zip(in_groups(model.spec, examples, title), keys, strict=True):
        if key not in stored:
            batches = device_batches(model.spec, group, shape)
            logps = by_response(group, batches, require_finite(list(map(of_batch, batches))))
            stored[key] = [[float(each.sum(dtype=np.float64)) for each in own] for own in logps]
            store.put_many({key: stored[key]})
        found += stored[key]
    return found
