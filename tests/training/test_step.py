"""The packed, chunked, accumulated gradient against the naive one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax.data.packing import Example, Shape, pack
from catto_jax.inference.trunk import Trunk
from catto_jax.models.decoder import Model
from catto_jax.models.hub import open_files
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import load_weights
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.settings import TrainSettings
from catto_jax.training.step import add_gradients
from catto_jax.training.unpacking import as_table, packed_sides, tabulate

import naive
import tiny


class SmallTiles(ModelSpec):
    attention_block, head_chunk = 8, 8


def make_pairs():
    """Prompts that share their start, responses that share theirs, and one of a single token."""
    rng = np.random.RandomState(0)

    def tokens(count, after=()):
        return np.array([*after, *rng.randint(4, tiny.VOCAB, count)], np.int32)

    system, opening, end = tokens(3), tokens(2), tokens(2)
    return [
        Example(tokens(7, system), (np.append(tokens(7), end), np.append(tokens(10), end))),
        Example(tokens(1, system), (tokens(3, opening), tokens(8, opening))),
        Example(tokens(4, system), (tokens(1), tokens(5))),
        Example(tokens(9, system), (tokens(4, opening), opening)),
    ]


# Where those responses differ. The last rejected one only repeats its partner's start.
ANSWERS = [np.s_[:7, :10], np.s_[2:, 2:], np.s_[:, :], np.s_[1:, 1:]]


def fast_gradient(spec, weights, frozen, pairs, reference, options):
    (objective,) = schedule_of(options).objectives.values()
    shape, both = Shape(rows=1, slots=48, targets=40), objective.reads_rejected
    batches = list(map(Trunk(Model(spec, frozen), None), pack(packed_sides(pairs, both), shape)))
    assert 1 < len(batches) < len(pairs) or not both
    table = tabulate(
        pairs,
        shape,
        with_rejected=both,
        answer_tokens_only=options.answer_tokens_only,
        reference=as_table([np.stack([each] * 3) for each in reference], shape.targets),
    )
    coefficients = objective.coefficients(objective.weights_at(0))
    step = jax.jit(functools.partial(add_gradients, spec, objective.programs))
    loss, grads = 0, jax.tree.map(jnp.zeros_like, weights)
    for batch in batches:
        grads, share = step(grads, weights, frozen, batch, table, coefficients)
        loss += share["loss"]
    return loss, grads


SFT = {"sft_weight": 0.5, "sft_smoothing": 0.3}
UNEVEN = {
    "calibration_chosen_weight": 0.5,
    "calibration_rejected_weight": 2,
    "margin_scale": 4,
    "answer_tokens_only": True,
}


@pytest.mark.parametrize(
    ("family", "terms", "settings"),
    [
        ("llama2", {"calibration": "expected", **UNEVEN, **SFT, "kl_weight": 0.3}, {}),
        ("llama3", {**UNEVEN, **SFT, "calibration": "none", "dpo_weight": 0}, {"remat": True}),
        ("gemma1", {"calibration": "bce", "kl_weight": 0.3}, {"lora_rank": 2, "lora_alpha": 3.0}),
        ("gemma2", {"calibration": "absolute", **SFT}, {}),
        ("gemma3", {"calibration": "brier", "dpo_weight": 0.5}, {}),
        (
            "gemma3",
            {"stop_surrogate_gradient": True, **UNEVEN},
            {"lora_rank": 2, "lora_alpha": 3.0, "trunk_layers": 1},
        ),
        ("llama3", {"calibration": "brier"}, {"dtype": "bfloat16"}),
        (
            "gemma2",
            {"calibration": "brier"},
            {"dtype": "bfloat16", "lora_rank": 1, "lora_alpha": 1.0},
        ),
    ],
)
def test_loss_and_gradients_equal_the_naive_ones(model, family, terms, settings):
    source = open_files(str(model(family)))
    arch = source.architecture
    spec = dataclasses.replace(SmallTiles(arch, make_mesh("", arch)), **settings)
    weights, frozen, rng = load_weights(source, spec), {}, np.random.RandomState(1)
    if spec.lora_rank:
        shapes = trainable_shapes(spec).items()
        weights, frozen = {k: jnp.array(0.1 * rng.randn(*v.shape)) for k, v in shapes}, weights
    pairs = make_pairs()
    reference = [np.float32(rng.uniform(-7, -5, pair.targets)) for pair in pairs]
    names = {"model": "m", "train_data": "d", "output_dir": "o", "max_steps": 1}
    options = TrainSettings(**names, **terms, beta=0.2, calibration_weight=2.0)

    def slow(weights):
        scale = spec.lora_rank and spec.lora_alpha / spec.lora_rank
        if spec.trunk_layers:  # A layer without adapters is one whose adapters are zero.
            weights = {k: jnp.pad(v, [(1, 0), (0, 0), (0, 0)]) for k, v in weights.items()}
        return naive.loss(arch, frozen | weights, pairs, reference, ANSWERS, options, scale)

    wanted_loss, wanted = jax.jit(jax.value_and_grad(slow))(weights)
    loss, grads = fast_gradient(spec, weights, frozen, pairs, reference, options)

    tolerance = 0.1 if spec.dtype == "bfloat16" else 1e-4
    assert float(loss) == pytest.approx(float(wanted_loss), abs=tolerance / 10)
    for path, gradient in wanted.items():
        size = np.abs(gradient).max()
        assert size > 1e-4 and grads[path].dtype == jnp.float32, path
        np.testing.assert_allclose(grads[path], gradient, 0, tolerance * size, err_msg=path)
