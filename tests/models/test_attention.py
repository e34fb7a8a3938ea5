"""Each kernel against attention with its whole mask, in Pallas's interpreter."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax.data.packing import SPREAD, Example, Shape, pack
from catto_jax.models import attention
from catto_jax.models.attention import choice, fused
from catto_jax.models.hub import open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec

import tiny

SLOTS = 192


@pytest.fixture
def spec_of(model):
    def spec(family, kernel, **changes):
        arch = dataclasses.replace(open_files(str(model(family))).architecture, **changes)
        return ModelSpec(arch, make_mesh("", arch), attention=kernel, max_length=80)

    return spec


def packed():
    """Two rows that span several blocks, with a shared opening, three branches and padding."""
    rng = np.random.RandomState(0)

    def tokens(least, most):
        return rng.randint(0, 3, rng.randint(least, most)).astype(np.int32)

    examples = [
        Example(np.int32([7, 7, *tokens(1, 30)]), tuple(tokens(1, 45) for _ in range(2 + i % 2)))
        for i in range(6)
    ]
    fullest = pack(examples, Shape(1, SLOTS, 2 * SLOTS, SPREAD * SLOTS))[:2]
    return jax.tree.map(lambda *rows: np.concatenate(rows), *fullest)


def plain(q, k, v, batch, window, cap):
    slot = np.arange(SLOTS)
    sees = (slot[None, None] <= slot[None, :, None]) & (slot[None, :, None] < batch.ends[:, None])
    sees &= batch.positions[:, :, None] - batch.positions[:, None] < window
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("rqhd,rkhd->rhqk", q, k, precision="highest")
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    probs = jax.nn.softmax(scores, where=sees[:, None])
    return jnp.einsum("rhqk,rkhd->rqhd", probs, v, precision="highest")


@pytest.mark.parametrize("family", ["llama3", "gemma2"])  # The second has windows and a soft-cap.
@pytest.mark.parametrize("kernel", ["blocked", "splash", "fused"])
def test_values_and_gradients(spec_of, family, kernel):
    spec, batch, rng = spec_of(family, kernel), packed(), np.random.RandomState(1)
    arch = spec.architecture
    q, k, v, pull = (
        rng.randn(2, SLOTS, heads, arch.head_size).astype(np.float32)
        for heads in (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    )
    used = (np.arange(SLOTS)[None] <= batch.sources.max(axis=1, keepdims=True))[..., None, None]
    assert 0.6 < used.mean() < 1

    def with_gradients(function):
        def both(window):
            out, pull_back = jax.vjp(lambda *qkv: function(*qkv, window) * used, q, k, v)
            return out, *pull_back(pull)

        return jax.jit(both)

    layout = attention.lay_out(spec, jnp.array(batch.positions), jnp.array(batch.ends))
    ours = with_gradients(lambda q, k, v, w: attention.attend(spec, q, k, v, layout, w))
    theirs = with_gradients(lambda q, k, v, w: plain(q, k, v, batch, w, arch.attention_cap))
    for window in {window or attention.NO_WINDOW for window in arch.windows}:
        for found, wanted in zip(ours(window), theirs(window), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("kernel", ["splash", "fused"])
@pytest.mark.slow
def test_training_with_a_kernel(catto, run_flags, model, kernel, tmp_path):
    flags = run_flags | {"model": model("gemma2"), "max_steps": 2}
    catto("train", **flags)
    catto("train", **flags | {"attention": kernel, "output_dir": tmp_path / kernel})
    assert f"with {kernel} attention" in catto.log
    for name in ("loss", "grad_norm"):
        wanted = tiny.logged(flags["output_dir"], name)
        assert tiny.logged(tmp_path / kernel, name) == pytest.approx(wanted, abs=1e-4)


def test_a_kernel_that_is_wrong_on_these_devices_is_not_used(spec_of, monkeypatch, caplog):
    monkeypatch.setattr(fused, "attend", lambda spec, q, *_: q)
    monkeypatch.setattr(logging.getLogger("catto_jax"), "handlers", [caplog.handler])
    assert choice.checked_attention(spec_of("llama3", "fused")).attention == "blocked"
    assert "is off by" in caplog.text


@pytest.mark.parametrize("head_size", [64, 256])
def test_the_fused_kernel_lowers_for_a_gpu(spec_of, monkeypatch, head_size):
    spec = dataclasses.replace(spec_of("gemma2", "fused", head_size=head_size), dtype="bfloat16")
    monkeypatch.setattr(ModelSpec, "platform", "gpu")
    batch, q = packed(), jnp.ones((2, SLOTS, 2, head_size), jnp.bfloat16)
    tree = attention.lay_out(spec, jnp.array(batch.positions), jnp.array(batch.ends))
    gradient = jax.grad(lambda q: fused.attend(spec, q, q, q, tree, 8).sum().astype(float))
    gpu = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu)):
        lowered = jax.jit(gradient).trace(q).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("triton") >= 2
