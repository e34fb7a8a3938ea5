"""The chunked head: a few numbers for each response token, and never all their logits at once."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models import litcab, statistics
from catto_jax.models.precision import product, project, projection_gradients, soft_cap
from catto_jax.models.sharding import constrain, shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import Softmax, TokenStats

Matrix = Float[Array, "vocab embed"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReferenceHead:
    """What gives another model's logits for the same targets. It gets no gradient."""

    hidden: Float[Any, "*chunks rows targets embed"]
    matrix: Float[Any, "vocab embed"]
    cap: float | None = dataclasses.field(metadata={"static": True})


def logits(
    spec: ModelSpec, hidden: Float[Array, "rows tokens embed"], matrix: Matrix
) -> Float[Array, "rows tokens vocab"]:
    return _finish(spec, project(hidden, matrix, spec.dtype), hidden, {})


def _finish(spec: ModelSpec, raw: Array, hidden: Array, layer: litcab.Layer) -> Array:
    """The logits, from the product of the hidden states and the output matrix."""
    capped = soft_cap(constrain(raw, spec.mesh, "rows", None, "vocab"), spec.architecture.logit_cap)
    return litcab.adjust(capped, hidden, layer, spec.dtype)


def head_stats(
    spec: ModelSpec,
    hidden: Float[Array, "rows targets embed"],
    head: tuple[Matrix, litcab.Layer],
    targets: Int[Array, "rows targets"],
    wanted: Bool[Array, "rows targets"],
    reference: ReferenceHead | None = None,
) -> TokenStats:
    """`head` is the output matrix, and a LitCab layer or none. Wanted targets come first."""
    rows, capacity = targets.shape
    size = min(capacity, spec.head_chunk)

    def chunks(x: Array) -> Array:
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    used = chunks(wanted).any(axis=(1, 2)).sum()
    if reference:
        whole = _gathered(spec, reference.matrix)
        reference = ReferenceHead(chunks(reference.hidden), whole, reference.cap)
    stats = _chunked_stats(spec, chunks(hidden), *head, chunks(targets), used, reference)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, capacity), stats)


def _gathered(spec: ModelSpec, matrix: Matrix) -> Matrix:
    rounded = constrain(matrix.astype(spec.dtype), spec.mesh, "vocab", "embed")
    return constrain(rounded, spec.mesh, "vocab", None)


def _reference_logits(spec: ModelSpec, reference: ReferenceHead | None, i: Array) -> Array | None:
    if not reference:
        return None
    raw = project(reference.hidden[i], reference.matrix, spec.dtype)
    return soft_cap(constrain(raw, spec.mesh, "rows", None, "vocab"), reference.cap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_stats(
    spec: ModelSpec,
    hidden: Float[Array, "chunks rows chunk embed"],
    matrix: Matrix,
    layer: litcab.Layer,
    targets: Int[Array, "chunks rows chunk"],
    used: Int[Array, ""],
    reference: ReferenceHead | None,
) -> TokenStats:
    """The statistics of the first `used` chunks; zeros for the rest, which cost nothing.

    The backward pass computes each chunk's logits again. Neither loop sends the matrix or its
    gradient between chips: the one is rounded and gathered before, and the other is summed after.
    """
    return _summaries(spec, hidden, _gathered(spec, matrix), layer, targets, used, reference)[0]


def _summaries(
    spec: ModelSpec,
    hidden: Array,
    whole: Array,
    layer: litcab.Layer,
    targets: Array,
    used: Array,
    reference: ReferenceHead | None,
) -> tuple[TokenStats, Softmax]:
    def fill(i: Array, filled: tuple[TokenStats, Softmax]) -> tuple[TokenStats, Softmax]:
        own = _finish(spec, project(hidden[i], whole, spec.dtype), hidden[i], layer)
        chunk = statistics.summarize(own, targets[i], _reference_logits(spec, reference, i))
        return jax.tree.map(lambda every, part: every.at[i].set(part), filled, chunk)

    zero = jnp.zeros(targets.shape)
    stats = TokenStats(*[zero] * len(TokenStats._fields))
    return jax.lax.fori_loop(0, used, fill, (stats, Softmax(zero, jnp.zeros_like(targets), zero)))


def _forward(spec: ModelSpec, *given: Any) -> tuple[TokenStats, tuple]:
    hidden, matrix, *others = custom_vjp_primal_tree_values(given)
    whole = _gathered(spec, matrix)
    summary = _summaries(spec, hidden, whole, *others)
    return summary[0], (hidden, matrix, whole, *others, summary)


def _backward(spec: ModelSpec, saved: tuple, d_stats: TokenStats) -> tuple[Any, ...]:
    hidden, matrix, whole, layer, targets, used, reference, summary = saved
    rows, dtype, mesh = hidden.shape[1], spec.dtype, spec.mesh
    apart = rows > 1 and rows == shard_count(spec.mesh, "rows")  # Each chip sums its own row's.
    slopes = {name: d for name, d in d_stats._asdict().items() if not isinstance(d, SymbolicZero)}

    def add(i: Array, sums: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        x, each = hidden[i], jax.tree.map(lambda x: x[i], (targets, summary, slopes))
        raw = project(x, whole, dtype)
        chunk, pull_back = jax.vjp(functools.partial(_finish, spec), raw, x, layer)
        d_logits = statistics.pull_back(chunk, _reference_logits(spec, reference, i), *each)
        d_raw, through_layer, d_layer = pull_back(d_logits)
        dx, d_matrix = projection_gradients(x, whole, d_raw, dtype)
        if apart:
            d_matrix = constrain(
                product("rti,rto->rio", x, d_raw, dtype), mesh, "rows", None, "vocab"
            )
        return (
            sums[0].at[i].set(dx + through_layer),
            sums[1] + d_matrix,
            optax.tree.add(sums[2], d_layer),
        )

    d_matrix = jnp.zeros((rows, *matrix.shape[::-1]) if apart else matrix.shape)
    start = jnp.zeros_like(hidden), d_matrix, optax.tree.zeros_like(layer)
    d_hidden, d_matrix, d_layer = jax.lax.fori_loop(0, used, add, start)
    d_matrix = constrain(d_matrix.sum(axis=0).T if apart else d_matrix, mesh, "vocab", "embed")
    return d_hidden, d_matrix.astype(matrix.dtype), d_layer, None, None, None


_chunked_stats.defvjp(_forward, _backward, symbolic_zeros=True)
