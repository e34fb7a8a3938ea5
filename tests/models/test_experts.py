"""The expert layer: its maths, its arithmetic, and the layouts of its weights."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import catto_jax as catto
from catto_jax.data.packing import Example, Shape, pack
from catto_jax.experiments.check import plain
from catto_jax.inference.forward import forward, token_stats
from catto_jax.models.decoder import Decoder
from catto_jax.models.experts import exchange, tiles
from catto_jax.models.traits import Experts

import tiny

TOKENS = np.array(tiny.TOKENS, np.int32)
MIXTURES = ["granite_moe", "mixtral", "qwen3_moe"]


def layer(model, total, active, slots, skew):
    """A spec, and inputs whose routing is as uneven as `skew`."""
    spec, draw = catto.load(model("mixtral"), dtype="float32").spec, np.random.RandomState(0)
    arch = dataclasses.replace(spec.architecture, experts=Experts(total, active, 8))
    shapes = (1, slots, tiny.HIDDEN), (1, slots, active)
    shapes += (total, 2, 8, tiny.HIDDEN), (total, tiny.HIDDEN, 8)
    inputs = [np.float32(draw.randn(*shape) / 3) for shape in shapes]
    chosen = np.argsort(draw.randn(1, slots, total) + skew * draw.randn(total))[..., :active]
    return dataclasses.replace(spec, architecture=arch), chosen, inputs


def with_gradients(function, spec, chosen, inputs):
    def both(*inputs):
        y, pull_back = jax.vjp(lambda x, g, *w: function(spec, x, chosen, g, w), *inputs)
        return y, *pull_back(jnp.sin(jnp.arange(y.size)).reshape(y.shape))

    return jax.block_until_ready(jax.jit(both)(*inputs))


@pytest.mark.parametrize(
    ("slots", "skew", "dtype"),
    [(1, 0, "float32"), (77, 1, "float32"), (77, 100, "float32"), (77, 1, "bfloat16")],
)
def test_tiles_equal_every_expert_on_every_token(model, slots, skew, dtype):
    spec, chosen, inputs = layer(model, 8, 3, slots, skew)
    chosen[:, 70:] = -1
    found = with_gradients(
        exchange.through_experts, dataclasses.replace(spec, dtype=dtype), chosen, inputs
    )
    for ours, wanted in zip(
        found, with_gradients(plain.experts, spec, chosen, inputs), strict=True
    ):
        limit = (1e-5 if dtype == "float32" else 0.02) * np.linalg.norm(wanted)
        assert ours.dtype == np.float32 and np.linalg.norm(ours - wanted) < limit


@pytest.mark.parametrize(("total", "slots", "skew"), [(32, 512, 1), (128, 512, 0), (128, 4096, 1)])
def test_the_arithmetic_follows_the_active_experts(model, monkeypatch, total, slots, skew):
    done = []

    def count(name, products):
        def counted(x, weight, *others, sound=getattr(tiles, name)):  # noqa: B008
            jax.debug.callback(lambda: done.append(products * x.size * weight.shape[0]))
            return sound(x, weight, *others)

        monkeypatch.setattr(tiles, name, counted)

    count("project", 1), count("projection_gradients", 2)
    with_gradients(exchange.through_experts, *layer(model, total, 8, slots, skew))
    jax.effects_barrier()
    # Three matrices, each with one product forwards and two backwards.
    assert 1 <= sum(done) / (slots * 8 * 3 * 3 * 8 * tiny.HIDDEN) < 1.25


@pytest.mark.parametrize(("tokens", "total"), [(512, 32), (512, 128), (4096, 128), (1000, 8)])
def test_no_routing_pads_by_more_than_half(tokens, total):
    sizes = np.array([0, *tiles.tile_sizes(tokens, 8, total)])
    assert total * (np.diff(sizes).max() - 1) < tokens * 8 / 2


@pytest.mark.parametrize("family", MIXTURES)
def test_a_sequence_has_transformers_balance_loss_whatever_shares_its_row(model, family):
    loaded = catto.load(model(family), dtype="float32").for_scoring()
    own = Example(TOKENS[:9], (np.append(TOKENS[9:], 5), TOKENS[:3]))
    others = [Example(TOKENS[:n], (TOKENS[::-1][:7],)) for n in (4, 30)]
    (alone,), (*_, beside) = (token_stats(loaded, x, "") for x in ([own], [*others, own]))
    np.testing.assert_allclose(alone[0], beside[0], atol=2e-5)
    assert alone[0].imbalance[-1] == pytest.approx(tiny.FAMILIES[family]["balance"], abs=1e-5)


def test_padding_goes_to_no_expert(model):
    spec, weights = catto.load(model("mixtral"), dtype="float32").for_scoring()
    (batch,) = pack([Example(TOKENS[:5], (TOKENS[5:9],))], Shape(1, 64, 16))
    _, routing = jax.jit(lambda: Decoder(spec).bind(weights).target_states(batch))()
    assert routing.picks().sum(axis=(1, 2, 3)).tolist() == [8 * 2] * tiny.LAYERS


@pytest.mark.parametrize("family", ["granite_moe", "gemma4", "gemma4_experts"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_stored_in_bfloat16_give_what_their_values_do(model, family, dtype):
    spec, weights = catto.load(model(family), dtype=dtype).for_scoring()
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), weights)
    (batch,) = pack([Example(TOKENS[:1], (TOKENS[1:],))], Shape(1, 64, 39))
    wide = forward(spec, jax.tree.map(lambda x: x.astype("float32"), narrow), batch)
    np.testing.assert_allclose(forward(spec, narrow, batch), wide, atol=1e-4)


def as_in_memory(family, tensors):
    """transformers 5 stacks a layer's experts, with each one's gate above its up projection."""
    found = {}
    for name in tiny.FAMILIES[family]["layout"]["names_in_memory"]:
        block = re.match(r"model\.layers\.\d+\.", name)[0]
        kinds = "gate.weight|router"
        if "experts" in name:
            kinds = (
                "w2|down_proj|output_linear" if "down" in name else "w1|w3|gate_p|up_p|input_lin"
            )
        parts = [tensors.pop(k) for k in sorted(tensors) if block in k and re.search(kinds, k)]
        rows = 2 * parts[0].shape[0] if "gate_up" in name else parts[0].shape[0]
        joined = np.concatenate(parts)
        found[name] = joined.reshape(-1, rows, joined.shape[-1]) if parts[1:] else joined
    return tensors | found


@pytest.mark.parametrize("family", MIXTURES)
def test_both_layouts_give_the_same_weights(model, family, tmp_path):
    file = tiny.write_model(tmp_path, family) / "model.safetensors"
    save_file(fused := as_in_memory(family, load_file(file)), file)
    assert any(name.endswith("experts.gate_up_proj") for name in fused)
    np.testing.assert_equal(
        *(jax.device_get(catto.load(x).weights) for x in (tmp_path, model(family)))
    )


def test_a_missing_expert_is_named(tmp_path):
    file = tiny.write_model(tmp_path, "qwen3_moe") / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "1.mlp.experts.5." not in k}, file)
    with pytest.raises(
        catto.UserError, match=r"1\.mlp\.experts\.5\.\w+\.weight is missing, and 2 more"
    ):
        catto.load(tmp_path)
