"""The packed, chunked, accumulated gradient against the naive one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax.data.packing import Example, Shape, pack
from catto_jax.models.hub import open_pretrained
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import load_weights
from catto_jax.training.objective import Objective
from catto_jax.training.step import add_gradients

import naive
import tiny


class SmallTiles(ModelSpec):
    attention_block, head_chunk = 8, 8


def make_pairs():
    """Prompts that share their start, responses that share theirs, and one of a single token."""
    rng = np.random.RandomState(0)

    def tokens(count, after=()):
        return np.array([*after, *rng.randint(4, tiny.VOCAB, count)], np.int32)

    system, opening = tokens(3), tokens(2)
    return [
        Example(tokens(7, system), (tokens(9), tokens(12))),
        Example(tokens(1, system), (tokens(3, opening), tokens(8, opening))),
        Example(tokens(4, system), (tokens(1), tokens(5))),
        Example(tokens(9, system), (tokens(4, opening), opening)),
    ]


def fast_gradient(spec, weights, frozen, pairs, reference, objective):
    batches = pack(pairs, Shape(rows=1, slots=48, targets=40))
    assert 1 < len(batches) < len(pairs)
    step = jax.jit(functools.partial(add_gradients, spec))
    loss, grads = 0, jax.tree.map(jnp.zeros_like, weights)
    for batch in batches:
        grads, share = step(grads, weights, frozen, batch, reference, objective)
        loss += share["loss"]
    return loss, grads


@pytest.mark.parametrize(
    ("family", "calibration", "settings"),
    [
        ("llama2", "expected", {}),
        ("llama3", "none", {"remat": True}),
        ("gemma1", "brier", {"lora_rank": 2, "lora_alpha": 3.0}),
        ("gemma2", "absolute", {}),
        ("gemma3", "brier", {}),
        ("llama3", "brier", {"dtype": "bfloat16"}),
        ("gemma2", "brier", {"dtype": "bfloat16", "lora_rank": 1, "lora_alpha": 1.0}),
    ],
)
def test_loss_and_gradients_equal_the_naive_ones(model, family, calibration, settings):
    source = open_pretrained(str(model(family)))
    arch = source.architecture
    spec = dataclasses.replace(SmallTiles(arch, make_mesh("", arch)), **settings)
    weights, frozen, rng = load_weights(source, spec), {}, np.random.RandomState(1)
    if spec.lora_rank:
        shapes = trainable_shapes(spec).items()
        weights, frozen = {k: jnp.array(0.1 * rng.randn(*v.shape)) for k, v in shapes}, weights
    pairs = make_pairs()
    reference = np.float32([[-6 * len(r) for r in pair.responses] for pair in pairs])

    sft = 0.5 * (calibration in ("none", "absolute"))

    def slow(weights):
        how = {"beta": 0.2, "calibration": calibration, "weight": 2.0, "sft": sft}
        scale = spec.lora_rank and spec.lora_alpha / spec.lora_rank
        return naive.loss(arch, frozen | weights, pairs, reference, lora_scale=scale, **how)

    wanted_loss, wanted = jax.jit(jax.value_and_grad(slow))(weights)
    objective = Objective.named(
        calibration, beta=0.2, calibration_weight=2.0, sft_weight=sft, sft_smoothing=0.3
    )
    loss, grads = fast_gradient(spec, weights, frozen, pairs, reference, objective)

    tolerance = 0.1 if spec.dtype == "bfloat16" else 1e-4
    assert float(loss) == pytest.approx(float(wanted_loss), abs=tolerance / 10)
    for path, gradient in wanted.items():
        size = np.abs(gradient).max()
        assert size > 1e-4 and grads[path].dtype == jnp.float32, path
        np.testing.assert_allclose(grads[path], gradient, 0, tolerance * size, err_msg=path)
