"""The reference model's statistics of each token, computed on first use and cached by content."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import in_groups, target_states
from catto_jax.inference.trunk import Trunk
from catto_jax.models.decoder import Decoder, Model, Weights, output_path
from catto_jax.models.head import ReferenceHead
from catto_jax.models.sharding import constrain, on_every_device
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import TokenStats
from catto_jax.runtime import hosts
from catto_jax.store import Arrays, Store, key_of
from catto_jax.training.unpacking import OF_REFERENCE, Table, as_table, spans

_CACHE_VERSION = 4  # Raise it whenever the same weights and tokens would give other values.

Value = Float[np.ndarray, "stats tokens"]  # `OF_REFERENCE`, of both responses end to end.
Values = dict[bytes, Value]  # By `Example.key`.


class Reference:
    """Values by the hash of a pair's tokens, in a store for the weights and the dtype.

    The model is loaded only when a value is missing. Each flush adds an entry, so runs can share.
    """

    def __init__(self, load: Callable[[], Model], store: Store, identity: object) -> None:
        self._load = load
        self._model: Model | None = None
        self._store = store / "reference" / key_of(_CACHE_VERSION, identity)
        self._values: Values = {}
        for arrays in self._store.get_many().values():
            self._values |= _from_arrays(arrays)
        self._unsaved: list[bytes] = []
        self._on_devices: tuple[Sequence[Example], Array] | None = None  # Not yet in `_values`.

    def table(self, pairs: Sequence[Example], batches: Sequence[Batch]) -> Table:
        """Missing values come from the very batches that the policy sees, so they round alike.

        They stay on the devices, and are fetched only when the next pairs are asked for.
        """
        lacks = self.lacks(pairs)
        table = as_table([self._values.get(x.key) for x in pairs], batches[0].targets.shape[1])
        if not lacks:
            return table
        firsts = {pair.key: i for i, pair in reversed([*enumerate(pairs)])}
        origins = np.array([-1 if p.key in self._values else firsts[p.key] for p in pairs])
        spec, weights = self._loaded()
        table, sides = on_every_device(table, spec.mesh), len(pairs[0].responses)
        for batch in batches:
            table = _with_batch(
                spec, sides, table, values_of(spec, weights, batch), batch.owners, origins
            )
            if spec.on_cpu:  # It allocates a call's scratch memory when the call is queued.
                table.block_until_ready()
        self._on_devices = pairs, table
        return table

    def fill(self, spec: ModelSpec, pairs: Sequence[Example], trunk: Trunk) -> None:
        """Computes and saves what it lacks of these pairs. A model read for that is freed again."""
        model = self._model
        for group, shape in in_groups(spec, pairs if self.lacks(pairs) else (), "reference"):
            self.table(group, list(map(trunk, device_batches(spec, group, shape))))
        self.flush()
        self._model = model

    def with_head(self, batch: Batch) -> Batch:
        """With what the exact KL needs. That is too large to cache, so the model runs each time."""
        spec, weights = self._loaded()
        hidden, matrix = target_states(spec, weights, batch), weights[output_path(spec)]
        if spec.on_cpu:
            hidden.block_until_ready()
        return batch._replace(reference=ReferenceHead(hidden, matrix, spec.architecture.logit_cap))

    def values(self, pairs: Sequence[Example]) -> list[Value]:
        """Of pairs that it does not lack."""
        self._fetch()
        return [self._values[pair.key] for pair in pairs]

    def learn(self, pair: Example, stats: TokenStats) -> None:
        """From a model that equals the reference, which then need not run."""
        self._fetch()
        self._add(pair, np.stack([getattr(stats, name) for name in OF_REFERENCE]))

    def lacks(self, pairs: Sequence[Example]) -> bool:
        self._fetch()
        return any(pair.key not in self._values for pair in pairs)

    def forget_new(self) -> None:
        """Keeps nothing of what the last `table` computed, which will not be needed again."""
        self._on_devices = None

    def forget_all(self) -> None:
        self._values, self._unsaved, self._on_devices = {}, [], None

    def flush(self) -> None:
        """Saves the values computed since the last flush."""
        self._fetch()
        if self._unsaved and self._store.keeps:
            arrays = _as_arrays({key: self._values[key] for key in self._unsaved})
            self._store.put(key_of(arrays["keys"]), arrays)
        self._unsaved = []

    def release(self) -> None:
        """Frees the model's memory."""
        self._model = None

    def _loaded(self) -> Model:
        self._model = self._model or self._load()
        return self._model

    def _add(self, pair: Example, value: Value) -> None:
        if pair.key not in self._values:
            self._values[pair.key] = value
            self._unsaved.append(pair.key)

    def _fetch(self) -> None:
        if not self._on_devices:
            return
        (pairs, table), self._on_devices = self._on_devices, None
        for pair, row in zip(pairs, hosts.to_numpy(table).swapaxes(0, 1), strict=True):
            self._add(pair, row[:, : pair.targets].copy())


@functools.partial(jax.jit, static_argnums=0)
def values_of(
    spec: ModelSpec, weights: Weights, batch: Batch
) -> Float[Array, "stats rows targets"]:
    decoder = Decoder(spec).bind(weights)
    hidden = batch.reference.hidden if batch.reference else decoder.target_states(batch)[0]
    return kept_stats(decoder.stats(hidden, None, batch._replace(reference=None)))


def kept_stats(stats: TokenStats) -> Float[Array, "stats rows targets"]:
    return jnp.stack([getattr(stats, name) for name in OF_REFERENCE])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_batch(
    spec: ModelSpec,
    sides: int,
    table: Table,
    values: Float[Array, "stats rows targets"],
    owners: Int[Array, "rows targets"],
    origins: Int[Array, " pairs"],
) -> Table:
    """Each pair takes the values of its origin, a pair, if the batch holds that. -1 takes none."""
    values = constrain(values, spec.mesh, None, None, None).reshape(len(values), -1)
    starts, lengths = spans(constrain(owners, spec.mesh, None, None).ravel(), len(origins))
    chosen, place = sides * origins[:, None], jnp.arange(table.shape[2])[None]
    last = chosen + sides - 1
    is_chosen = place < lengths[chosen]
    within = jnp.where(is_chosen, place, place - lengths[chosen])
    is_held = (chosen >= 0) & (is_chosen | ((sides > 1) & (within < lengths[last])))
    found = values[:, starts[jnp.where(is_chosen, chosen, last)] + within]
    return constrain(jnp.where(is_held[None], found, table), spec.mesh, None, None, None)


def _as_arrays(values: Values) -> Arrays:
    return {
        "keys": np.frombuffer(b"".join(values), np.uint8).reshape(-1, 16),
        "values": np.concatenate([*values.values()], axis=1),
        "ends": np.cumsum([each.shape[1] for each in values.values()], dtype=np.int64),
    }


def _from_arrays(arrays: Arrays) -> Values:
    values = np.split(arrays["values"], arrays["ends"], axis=1)[:-1]
    return dict(zip(map(bytes, arrays["keys"]), values, strict=True))
