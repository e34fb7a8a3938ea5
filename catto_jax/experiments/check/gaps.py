"""How far each fast form is from the plain one, as a share of the plain one's size."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from catto_jax import losses
from catto_jax.experiments.check import plain
from catto_jax.experiments.check.random_inputs import random_pairs, random_weights
from catto_jax.experiments.plan.update import planned_objective
from catto_jax.inference.batching import choose_shape, device_batches
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.sampler import Sampler
from catto_jax.models import attention
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.experts import exchange
from catto_jax.models.head import ReferenceHead, head_stats
from catto_jax.models.sharding import constrain, shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import hosts
from catto_jax.training.optimizers import AdamW
from catto_jax.training.settings import TrainSettings
from catto_jax.training.step import Update, UpdateInputs
from catto_jax.training.unpacking import tabulate

_PROMPT, _RESPONSE, _ROUTED = 40, 12, 256  # Tokens.


def of_attention(spec: ModelSpec) -> float:
    """The output and the gradients, over two tiles and with a window that ends inside one."""
    arch, rows, slots = spec.architecture, shard_count(spec.mesh, "rows"), 2 * spec.attention_block

    def gap() -> Array:
        positions, window = jnp.tile(jnp.arange(slots), (rows, 1)), jnp.array(slots * 5 // 8)
        layout = attention.lay_out(spec, positions, jnp.full((rows, slots), slots))
        sizes = (arch.heads, arch.kv_heads, arch.kv_heads)
        q, k, v = (_normal(i, rows, slots, n, arch.head_size) for i, n in enumerate(sizes))
        return _with_gradients(
            lambda q, k, v: attention.attend(spec, q, k, v, layout, window),
            functools.partial(plain.attend, spec, window),
            *(q * arch.head_size**-0.5, k, v),
        )

    return float(jax.jit(gap)())


def of_head(spec: ModelSpec) -> float:
    """Over two chunks. The rival's gradient is left out, as rounding may pick another rival."""
    arch, shape = spec.architecture, (shard_count(spec.mesh, "rows"), 2 * spec.head_chunk)

    def gap() -> Array:
        targets = jax.random.randint(jax.random.key(2), shape, 0, arch.vocab_size)

        def of(stats: Any) -> Array:
            rival = jax.lax.stop_gradient(stats.rival_logp)
            return jnp.stack(stats._replace(rival_logp=rival, imbalance=0 * rival))

        matrix = _normal(1, arch.vocab_size, arch.hidden_size) * arch.hidden_size**-0.5
        other = _normal(3, *shape, arch.hidden_size), matrix
        reference = ReferenceHead(*other, arch.logit_cap)
        return _with_gradients(
            lambda x, w: of(head_stats(spec, x, (w, {}), targets, targets >= 0, reference)),
            lambda x, w: of(plain.head(spec, x, w, targets, other)),
            _normal(0, *shape, arch.hidden_size),
            matrix,
        )

    return float(jax.jit(gap)())


def of_experts(spec: ModelSpec) -> float:
    """The output and the gradients, where a few experts get most of the tokens."""
    arch, shape = spec.architecture, (shard_count(spec.mesh, "rows"), _ROUTED)
    assert arch.experts
    (total, active, size, *_), embed = arch.experts, arch.hidden_size

    def gap() -> Array:
        _, chosen = jax.lax.top_k(_normal(0, *shape, total) + _normal(1, 1, 1, total), active)
        inward = constrain(_normal(2, total, 2, size, embed), spec.mesh, *exchange.INWARD)
        outward = constrain(_normal(3, total, embed, size), spec.mesh, *exchange.OUTWARD)
        return _with_gradients(
            lambda x, gates, *both: exchange.through_experts(spec, x, chosen, gates, both),
            lambda x, gates, *both: plain.experts(spec, x, chosen, gates, both),
            *(_normal(4, *shape, embed) * embed**-0.5, _normal(5, *shape, active), inward, outward),
        )

    return float(jax.jit(gap)())


def of_update(spec: ModelSpec) -> float:
    """DPO's loss and gradient, from packed rows against each sequence by itself."""
    spec, settings = _unrouted(spec), TrainSettings.of({"calibration": "none"})
    pairs = random_pairs(spec, 2 * shard_count(spec.mesh, "rows"), (_PROMPT, _RESPONSE, _RESPONSE))
    weights, objective = random_weights(spec), planned_objective(settings)
    shape, update = choose_shape(spec, [pairs]), Update(spec, AdamW())
    table = tabulate(pairs, shape, with_rejected=True, answer_tokens_only=False)
    work = UpdateInputs(objective, {}, [(b, table) for b in device_batches(spec, pairs, shape)])
    loss = float(update.gradient(weights, work, objective.weights_at(0))["loss"])
    sequences = np.array([[*pair.prompt, *each] for pair in pairs for each in pair.responses])

    def plain_loss(weights: Weights) -> Array:
        logps = plain.last_logps(spec, weights, jnp.asarray(sequences), _RESPONSE).sum(axis=1)
        chosen, rejected, zero = logps[::2], logps[1::2], jnp.zeros(len(pairs))
        return losses.dpo_loss(
            chosen=chosen, rejected=rejected, ref_chosen=zero, ref_rejected=zero, beta=settings.beta
        ).mean()

    def gap(weights: Weights, total: Weights) -> Array:
        return _largest((loss, total), jax.value_and_grad(plain_loss)(weights))

    return float(jax.jit(gap)(weights, update.grads))


def of_sampling(spec: ModelSpec) -> float:
    """The log-probabilities of drawn tokens, around their mean, which would hide an error."""
    spec = _unrouted(spec)
    prompts = [pair.prompt for pair in random_pairs(spec, 4, (_PROMPT,))]
    weights, never = random_weights(spec), np.zeros(spec.architecture.vocab_size, bool)
    seeds, decoding = np.arange(8, dtype=np.uint32).reshape(4, 2), Decoding(_RESPONSE, 2, 1.0)
    drawn = [
        (np.concatenate([prompts[i], each.tokens]), each.logps)
        for batch in Sampler(Model(spec, weights), never).run(prompts, seeds, [decoding])
        for i, (samples,) in batch.items()
        for each in samples
    ]
    sequences, logps = map(np.stack, zip(*drawn, strict=True))
    plainly = jax.jit(plain.last_logps, static_argnums=(0, 3))
    wanted = hosts.to_numpy(plainly(spec, weights, sequences, _RESPONSE))
    return float(_largest([logps - wanted.mean()], [wanted - wanted.mean()]))


def _unrouted(spec: ModelSpec) -> ModelSpec:
    """With every expert active, since rounding would pick others than the plain form does."""
    if not (experts := spec.architecture.experts):
        return spec
    arch = dataclasses.replace(spec.architecture, experts=experts._replace(active=experts.total))
    return dataclasses.replace(spec, architecture=arch)


def _normal(seed: int, *shape: int) -> Float[Array, "*shape"]:
    return jax.random.normal(jax.random.key(seed), shape)


def _with_gradients(
    fast: Callable[..., Array], slow: Callable[..., Array], *inputs: Array
) -> Array:
    def run(function: Callable[..., Array]) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(function, *inputs)
        return out, *pull_back(_normal(9, *out.shape))

    return _largest(run(fast), run(slow))


def _largest(found: Any, wanted: Any) -> Float[Array, ""]:
    both = zip(found, wanted, strict=True)
    gaps = [optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b) for a, b in both]
    return jnp.stack(gaps).max()
