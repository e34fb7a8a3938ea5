"""`catto check` passes what is right, and fails what is broken."""

import json
import math

import jax
import pytest

from catto_jax.models import cache, head
from catto_jax.models.attention import blocked
from catto_jax.models.experts import tiles
from catto_jax.training import step

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "float32"), ("llama3", "bfloat16")])
def test_a_sound_device_passes_and_is_measured(catto, model, family, dtype, tmp_path):
    flags = {"model": model(family), "dtype": dtype, "output": tmp_path / "check.json"}
    result = catto("check", **flags, row_length=64, peak_tflops=2)
    assert json.loads(flags["output"].read_text()) == {"format_version": 1} | result
    assert list(result["tests"]) == ["attention", "head", "update", "sampling"] and result["passed"]
    gaps = [each["gap"] for each in result["tests"].values()]
    assert max(gaps) < 1e-4 if dtype == "float32" else min(gaps) > 1e-4
    training = result["training"]
    assert training["utilisation"] == pytest.approx(training["tflops"] / 2)
    assert 0 < result["sampling"]["tokens_per_second"] < math.inf and training["peak_gib"] > 0.1


def test_the_experts_have_a_test_of_their_own(catto, model, tmp_path, monkeypatch):
    flags = {"model": model("gemma4_experts"), "dtype": "float32", "output": tmp_path / "c.json"}
    sound = tiles.forward
    monkeypatch.setattr(tiles, "forward", lambda *x: (1.01 * (found := sound(*x))[0], found[1]))
    try:
        assert "fail the test of experts;" in catto.refusal("check", **flags)
    finally:
        jax.clear_caches()
    gap = json.loads(flags["output"].read_text())["tests"]["experts"]["gap"]
    assert gap == pytest.approx(0.01, rel=0.01)


def test_each_test_finds_a_fault_in_its_own_part(catto, model, tmp_path, monkeypatch):
    def spoil(module, name, change):
        sound = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: change(sound(*args, **kwargs)))

    spoil(blocked, "attend", lambda out: 1.01 * out)
    spoil(head, "_chunked_stats", lambda stats: stats._replace(mean_logp=stats.mean_logp + 0.1))
    spoil(step, "add_gradients", lambda out: (jax.tree.map(lambda x: 1.1 * x, out[0]), out[1]))
    monkeypatch.setattr(cache, "next_logits", lambda *_: 1 / 0)
    jax.clear_caches()
    try:
        flags = {"model": model("qwen3"), "dtype": "float32", "output": tmp_path / "check.json"}
        assert "attention and head and update and sampling" in catto.refusal("check", **flags)
    finally:
        jax.clear_caches()
    result = json.loads(flags["output"].read_text())
    assert result["tests"]["attention"]["gap"] == pytest.approx(0.01, rel=0.01)
    assert result["tests"]["update"]["gap"] > 0.05 and "training" not in result
    assert "division by zero" in result["tests"]["sampling"]["error"]
