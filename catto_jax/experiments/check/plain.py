"""The decoder in float32 with no packing, tiles or chunks: what the fast forms must equal."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.experts.tiles import Matrices
from catto_jax.models.head import logits
from catto_jax.models.layers import ACTIVATIONS, Heads, Hidden
from catto_jax.models.precision import product, soft_cap
from catto_jax.models.spec import ModelSpec
from catto_jax.models.statistics import TokenStats


def attend(spec: ModelSpec, window: Int[Array, ""], q: Heads, k: Heads, v: Heads) -> Heads:
    """Each row is one sequence."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = soft_cap(product("rqhd,rkhd->rhqk", q, k, "float32"), spec.architecture.attention_cap)
    back = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])[None]
    probs = jax.nn.softmax(scores, where=((back >= 0) & (back < window))[None, None])
    return product("rhqk,rkhd->rqhd", probs, v, "float32")


def experts(spec: ModelSpec, x: Hidden, chosen: Array, gates: Array, matrices: Matrices) -> Hidden:
    """Every expert on every token, weighted by 0 where it was not chosen."""
    inner = product("rti,egoi->grteo", x, matrices[0], "float32")
    weights = (jax.nn.one_hot(chosen, len(matrices[0])) * gates[..., None]).sum(axis=2)
    hidden = ACTIVATIONS[spec.architecture.activation](inner[0]) * inner[1] * weights[..., None]
    return product("rteo,eio->rti", hidden, matrices[1], "float32")


def head(
    spec: ModelSpec,
    hidden: Float[Array, "rows tokens embed"],
    matrix: Float[Array, "vocab embed"],
    targets: Int[Array, "rows tokens"],
    reference: tuple[Array, Array] | None = None,
) -> TokenStats:
    """`reference` is another model's hidden states and matrix."""
    logps = jax.nn.log_softmax(logits(_exact(spec), hidden, matrix))
    others = jax.nn.log_softmax(logits(_exact(spec), *reference)) if reference else logps
    is_target = jax.nn.one_hot(targets, len(matrix), dtype=bool)
    return TokenStats(
        target_logp=logps.sum(axis=-1, where=is_target),
        rival_logp=logps.max(axis=-1, where=~is_target, initial=-jnp.inf),
        sum_squared_probs=jnp.exp(2 * logps).sum(axis=-1),
        mean_logp=logps.mean(axis=-1),
        entropy=-(jnp.exp(logps) * logps).sum(axis=-1),
        kl=(jnp.exp(logps) * (logps - others)).sum(axis=-1),
        imbalance=jnp.zeros(targets.shape),
    )


def last_logps(
    spec: ModelSpec, weights: Weights, sequences: Int[Array, "rows tokens"], count: int
) -> Float[Array, "rows count"]:
    """Of each sequence's last `count` tokens."""
    decoder, tokens = Decoder(_exact(spec)).bind(weights), sequences[:, :-1]
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    found = decoder.run_layers(tokens, positions, lambda window, _, *x: attend(spec, window, *x))
    hidden = decoder.norm(found.hidden[:, -count:])
    return head(spec, hidden, decoder.output_matrix(), sequences[:, -count:]).target_logp


def _exact(spec: ModelSpec) -> ModelSpec:
    return dataclasses.replace(spec, dtype="float32")
