"""The chunked head: a few numbers for each response token, and never all their logits at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from catto_jax.models import litcab
from catto_jax.models.precision import product, project, projection_gradients, soft_cap
from catto_jax.models.sharding import constrain, shard_count
from catto_jax.models.spec import ModelSpec

Matrix = Float[Array, "vocab embed"]


class TokenStats(NamedTuple):
    """All that the losses need of the distribution over each next token."""

    target_logp: Float[Array, "*tokens"]
    rival_logp: Float[Array, "*tokens"]  # Of the likeliest token other than the target.
    sum_squared_probs: Float[Array, "*tokens"]
    mean_logp: Float[Array, "*tokens"]  # Over the vocabulary, for label smoothing.


class _Softmax(NamedTuple):
    """What the backward pass needs beside the logits."""

    log_total: Float[Array, "*tokens"]
    rival: Int[Array, "*tokens"]
    squares: Float[Array, "*tokens"]


def _summarize(
    logits: Float[Array, "*tokens vocab"], targets: Int[Array, "*tokens"]
) -> tuple[TokenStats, _Softmax]:
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    target = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    others = jnp.where(ids == targets[..., None], -jnp.inf, logits)
    rival = others.max(axis=-1)
    # An argmax, written as the kind of reduction that every device does quickly.
    rival_id = jnp.where(others == rival[..., None], ids.astype(jnp.float32), 0).max(axis=-1)
    top = jnp.maximum(target, rival)
    weights = _exp(others - top[..., None])
    own = jnp.exp(target - top)
    total = weights.sum(axis=-1) + own
    squares = (jnp.square(weights).sum(axis=-1) + jnp.square(own)) / jnp.square(total)
    target, rival, mean = (x - top - jnp.log(total) for x in (target, rival, logits.mean(axis=-1)))
    stats = TokenStats(target, rival, squares, mean)
    return stats, _Softmax(top + jnp.log(total), rival_id.astype(jnp.int32), squares)


def _pull_back(
    logits: Float[Array, "*tokens vocab"],
    targets: Int[Array, "*tokens"],
    softmax: _Softmax,
    d: TokenStats,
) -> Float[Array, "*tokens vocab"]:
    """The gradient of the logits, in one pass over them.

    d log p_k / d logit_v = 1[v = k] - p_v, and d Σp² / d logit_v = 2 p_v (p_v - Σp²).
    """
    targets, softmax, d = jax.tree.map(lambda x: x[..., None], (targets, softmax, d))
    ids = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    probs = _exp(logits - softmax.log_total)
    of_logps = d.target_logp + d.rival_logp + d.mean_logp
    return (
        probs * (2 * d.sum_squared_probs * (probs - softmax.squares) - of_logps)
        + d.mean_logp / logits.shape[-1]
        + jnp.where(ids == targets, d.target_logp, 0)
        + jnp.where(ids == softmax.rival, d.rival_logp, 0)
    )


def _exp(x: Array) -> Array:
    """Zero where no float32 sum could notice: subnormal numbers are slow on a CPU."""
    return jnp.where(x > -40, jnp.exp(x), 0)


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
) -> TokenStats:
    """`head` is the output matrix, and a LitCab layer or none. Wanted targets come first."""
    rows, capacity = targets.shape
    size = min(capacity, spec.head_chunk)

    def chunks(x: Array) -> Array:
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    used = chunks(wanted).any(axis=(1, 2)).sum()
    stats = _chunked_stats(spec, chunks(hidden), *head, chunks(targets), used)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, capacity), stats)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked_stats(
    spec: ModelSpec,
    hidden: Float[Array, "chunks rows chunk embed"],
    matrix: Matrix,
    layer: litcab.Layer,
    targets: Int[Array, "chunks rows chunk"],
    used: Int[Array, ""],
) -> TokenStats:
    """The statistics of the first `used` chunks; zeros for the rest, which cost nothing.

    The backward pass computes each chunk's logits again. Neither loop sends the matrix or its
    gradient between chips: the one is rounded and gathered before, and the other is summed after.
    """
    return _forward(spec, hidden, matrix, layer, targets, used)[0]


def _forward(
    spec: ModelSpec, hidden: Array, matrix: Array, layer: litcab.Layer, targets: Array, used: Array
) -> tuple[TokenStats, tuple]:
    rounded = constrain(matrix.astype(spec.dtype), spec.mesh, "vocab", "embed")
    whole = constrain(rounded, spec.mesh, "vocab", None)

    def fill(i: Array, filled: tuple[TokenStats, _Softmax]) -> tuple[TokenStats, _Softmax]:
        raw = project(hidden[i], whole, spec.dtype)
        chunk = _summarize(_finish(spec, raw, hidden[i], layer), targets[i])
        return jax.tree.map(lambda every, part: every.at[i].set(part), filled, chunk)

    zero = jnp.zeros(targets.shape)
    start = TokenStats(zero, zero, zero, zero), _Softmax(zero, jnp.zeros_like(targets), zero)
    stats, softmax = jax.lax.fori_loop(0, used, fill, start)
    return stats, (hidden, matrix, whole, layer, targets, used, softmax)


def _backward(spec: ModelSpec, saved: tuple, d_stats: TokenStats) -> tuple[Any, ...]:
    hidden, matrix, whole, layer, targets, used, softmax = saved
    rows, dtype, mesh = hidden.shape[1], spec.dtype, spec.mesh
    apart = rows > 1 and rows == shard_count(spec.mesh, "rows")  # Each chip sums its own row's.

    def add(i: Array, sums: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        x, each = hidden[i], jax.tree.map(lambda x: x[i], (targets, softmax, d_stats))
        raw = project(x, whole, dtype)
        chunk, pull_back = jax.vjp(functools.partial(_finish, spec), raw, x, layer)
        d_raw, through_layer, d_layer = pull_back(_pull_back(chunk, *each))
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
    return d_hidden, d_matrix.astype(matrix.dtype), d_layer, None, None


_chunked_stats.defvjp(_forward, _backward)
