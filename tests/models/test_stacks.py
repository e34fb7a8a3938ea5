"""Gemma 4, whose layers have several shapes and may use an earlier layer's keys."""

import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import catto_jax as catto
from catto_jax.data.packing import Example, Shape, pack
from catto_jax.inference.trunk import Trunk
from catto_jax.models import stacks
from catto_jax.models.decoder import Decoder, Model
from catto_jax.models.hub import architecture_of
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.training.trained import merged_weights

import tiny


def test_the_48_layers_of_gemma_4_compile_as_two():
    arch = architecture_of("google/gemma-4-12B-it")
    spec = ModelSpec(arch, make_mesh("", arch))

    def found(layers):
        return [([n for _, n in each.runs], each.repeats) for each in stacks.cycles(spec, layers)]

    assert found(range(48)) == [([5, 1], 8)]
    assert found(range(33, 48)) == [([2], 1), ([1, 5], 2), ([1], 1)]


def gradient(spec, frozen, trained, batch):
    """As an update takes it, into references."""

    def loss(own):
        return Decoder(spec).bind(frozen | own)(batch).target_logp.sum()

    value, pull_back = jax.vjp(loss, trained)
    sums = jax.tree.map(lambda x: jax.new_ref(0 * x), trained)
    pull_back.with_refs(sums)(np.float32(1))
    return value, jax.tree.map(jax.freeze, sums)


# Layers 4 and 5 lend their keys, so the trunk holds neither, one or both.
@pytest.mark.parametrize("trunk", [0, 5, 7])
def test_adapters_above_a_trunk_have_the_gradient_of_the_merged_model(model, trunk):
    base, frozen = catto.load(model("gemma4"), dtype="float32").for_scoring()
    spec = dataclasses.replace(base, lora_rank=2, lora_alpha=2.0, trunk_layers=trunk)
    draw, tokens = np.random.RandomState(0), np.array(tiny.TOKENS, np.int32)
    adapters = {k: np.float32(draw.randn(*v.shape) / 9) for k, v in trainable_shapes(spec).items()}
    (batch,) = pack([Example(tokens[:20], (tokens[20:28], tokens[28:36]))], Shape(1, 64, 16))
    compiled = jax.jit(gradient, static_argnums=0)
    value, ours = compiled(spec, frozen, adapters, Trunk(Model(spec, frozen), None)(batch))
    wanted, whole = compiled(base, {}, merged_weights(Model(spec, frozen | adapters)), batch)

    assert float(value) == pytest.approx(float(wanted), abs=1e-3)
    for path in (path for path in ours if path.endswith("lora_b")):
        a = adapters[path.replace("lora_b", "lora_a")]
        by_hand = whole[path.replace("lora_b", "weight")][-len(a) :] @ a.swapaxes(1, 2)
        assert np.linalg.norm(ours[path] - by_hand) < 1e-3 * np.linalg.norm(by_hand), path


def test_a_checkpoint_may_hold_keys_that_are_never_used(tmp_path):
    file = tiny.write_model(tmp_path, "gemma4") / "model.safetensors"
    spare = {"model.layers.6.self_attn.k_proj.weight": np.zeros((8, 32), np.float32)}
    save_file(load_file(file) | spare, file)
    assert "layers_2.self_attn.k_proj.weight" not in catto.load(tmp_path).weights
