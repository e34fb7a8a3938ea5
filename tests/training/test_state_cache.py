"""The frozen layers' cached output: who shares it, and when it must not be used."""

import shutil
import types

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from catto_jax.inference import trunk

import tiny


@pytest.fixture
def flags(run_flags, file):
    return run_flags | {
        "train_data": file(tiny.random_questions(12), "questions.jsonl"),
        "eval_data": file(tiny.random_questions(5, seed=1), "held_out.jsonl"),
        "lora_rank": 2,
        "lora_layers": 1,
    }


@pytest.fixture
def cached(tmp_path):
    return {"cache_dir": tmp_path / "cache", "cache_states": True, "lora_layers": 1}


@pytest.fixture
def passes(monkeypatch):
    """Grows with each pass through the frozen layers."""
    made, states = [], trunk._states
    monkeypatch.setattr(trunk, "_states", lambda *args: made.append(1) or states(*args))
    return made


@pytest.fixture
def score(catto, flags, tmp_path):
    def logits(**more):
        output = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        given = {"model": flags["model"], "data": flags["eval_data"], "dtype": "float32"}
        catto("score", **given | more, output=output)
        return np.concatenate([line["logits"] for line in tiny.read_jsonl(output)])

    return logits


def kept(cached):
    return sorted(cached["cache_dir"].glob("states/*/*"))


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [("float32", 1e-4), pytest.param("bfloat16", 0.1, marks=pytest.mark.slow)],
)
def test_seeds_batch_sizes_and_an_export_share_the_states(
    catto, flags, cached, passes, score, tmp_path, dtype, rounding
):
    flags |= {"dtype": dtype}
    other = {"seed": 1, "batch_size": 4}
    catto("train", **flags | other | {"output_dir": tmp_path / "plain"})
    score(data=flags["train_data"], dtype=dtype, **cached)  # That needs no letter's own state.
    catto("train", **flags | cached)
    assert len(kept(cached)) == 12 + 5

    passes.clear()
    catto("train", **flags | cached | other | {"output_dir": tmp_path / "shared"})
    export = {"model": tmp_path / "shared/model", "dtype": dtype}
    logits = score(**export, **cached)
    assert not passes
    losses = (tiny.logged(tmp_path / name) for name in ("plain", "shared"))
    np.testing.assert_allclose(*losses, atol=rounding)
    np.testing.assert_allclose(logits, score(**export), atol=rounding)


@pytest.mark.parametrize("damage", ["cut", "one bit", "another prompt's"])
def test_a_damaged_file_is_computed_again(cached, passes, score, damage):
    wanted = score(**cached)
    victim, other, *_ = kept(cached)
    whole = victim.read_bytes()
    wrong = {
        "cut": whole[:100],
        "one bit": whole[:-200] + bytes([whole[-200] ^ 64]) + whole[-199:],
        "another prompt's": other.read_bytes(),
    }
    victim.write_bytes(wrong[damage])
    passes.clear()
    np.testing.assert_allclose(score(**cached), wanted, atol=1e-5)
    assert len(passes) == 1 and victim.read_bytes() == whole


@pytest.mark.parametrize("change", ["weights", "dtype"])
def test_states_of_another_model_are_not_used_even_if_copied_in(cached, score, tmp_path, change):
    other = {"dtype": "bfloat16"}
    if change == "weights":
        other = {"model": tiny.write_model(tmp_path / "other", "llama3", seed=1)}
    score(**cached)
    first = kept(cached)
    wanted = score(**cached, **other)
    (folder,) = {path.parent for path in kept(cached)} - {first[0].parent}
    np.testing.assert_allclose(wanted, score(**other), atol=0.1 if change == "dtype" else 1e-4)

    for path in first:
        shutil.copy(path, folder)
    np.testing.assert_array_equal(score(**cached, **other), wanted)


def test_weights_that_are_stored_in_bfloat16_give_the_same_logits(flags, cached, score, tmp_path):
    found = []
    for kind in (ml_dtypes.bfloat16, np.float32):
        path = shutil.copytree(flags["model"], tmp_path / kind.__name__) / "model.safetensors"
        rounded = {k: v.astype(ml_dtypes.bfloat16).astype(kind) for k, v in load_file(path).items()}
        save_file(rounded, path)
        own = cached | {"cache_dir": tmp_path / f"cache of {kind.__name__}"}
        found += [score(model=path.parent), score(model=path.parent, **own)]
    np.testing.assert_allclose(found[:-1], [found[-1]] * 3, atol=1e-4)


def test_a_cache_that_would_not_fit_is_refused_with_its_size(
    catto, flags, cached, passes, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
        message = catto.refusal("train", **flags | cached)
    assert "1e-06 GB free" in message and not passes and not kept(cached)

    catto("train", **flags | cached)
    foretold = 1e9 * float(message.partition("would write ")[2].split()[0])
    assert foretold == pytest.approx(sum(path.stat().st_size for path in kept(cached)), rel=0.1)


def test_score_needs_all_three_flags(catto, flags, tmp_path):
    given = {"model": flags["model"], "data": flags["eval_data"], "output": tmp_path / "p.jsonl"}
    assert "go together" in catto.refusal("score", **given, cache_states=True)
