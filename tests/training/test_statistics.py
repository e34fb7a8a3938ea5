"""Entropy, the exact KL and their gradients, against `golden/write_statistics.py`."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from safetensors.numpy import load_file

import catto_jax
from catto_jax.models.head import ReferenceHead, head_stats
from catto_jax.training import programs, reference, run
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.settings import TrainSettings

import tiny

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/statistics.json").read_text())
TERMS = list(GOLDEN["llama2"])
RATE = 64.0  # So that the change of a weight is far above its rounding.


def by_place(name, pairs):
    place = jnp.cos(jnp.arange(pairs.chosen.mask.shape[1]))[None]
    return sum(x.sum(getattr(x, name) * place) for x in (pairs.chosen, pairs.rejected)) / 2


OWN = [
    catto_jax.Term(name, functools.partial(by_place, name.removeprefix("by_place_")), weight=0)
    for name in TERMS
    if name.startswith("by_place_")
]


def check_against_transformers(family, root, tolerance=1e-4, dtype="float32", **keywords):
    """One step of plain descent on each term, so that the weights' change is its gradient."""
    start = tiny.write_model(root / "start", family)
    keywords |= {
        "reference_model": tiny.write_model(root / "other", family, seed=1),
        "optimizer": optax.sgd(RATE),
        "max_length": tiny.TRAINING["max_length"],
    }
    keywords |= {"max_grad_norm": 0, "max_steps": 1, "batch_size": 4, "dtype": dtype}
    keywords |= {"dpo_weight": 0, "calibration": "none", "kl_weight": 1e-30, "terms": OWN}
    setups = {
        name: TrainSettings.of(
            {"model": start, "train_data": tiny.pairs_for(family), f"{name}_weight": 1, **keywords}
        )
        for name in TERMS
    }
    spare = [p for each in setups.values() for p in schedule_of(each).held_out_objective.programs]
    for name, wanted in GOLDEN[family].items():
        result = run.run_training(setups[name], spare=spare)
        loss = result.history[0][f"{name}_loss"]
        assert loss == pytest.approx(wanted["loss"], rel=tolerance, abs=tolerance / 10), name
        result.model.save(root / name)
        before, after = (load_file(each / "model.safetensors") for each in (start, root / name))
        assert bool(wanted["gradients"]) != name.startswith("by_place_ref_")
        for path, sketch in wanted["gradients"].items():
            found = tiny.sketch((before[path] - after[path]) / RATE)
            assert found == pytest.approx(sketch, abs=tolerance * sketch[0]), (name, path)


@pytest.mark.parametrize("family", ["llama2", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_values_and_gradients_are_those_of_transformers(family, tmp_path):
    check_against_transformers(family, tmp_path)


@pytest.mark.slow
def test_in_bfloat16_they_are_near(tmp_path):
    check_against_transformers("llama2", tmp_path, 0.25, "bfloat16")


@pytest.mark.slow
def test_on_a_mesh_too(tmp_path):
    code = (
        "import pathlib, sys, test_statistics as t; t.check_against_transformers("
        "'gemma2', pathlib.Path(sys.argv[1]), mesh='data=2,fsdp=2,tensor=2')"
    )
    paths = [str(Path(__file__).parent), str(Path(tiny.__file__).parent), os.environ["PYTHONPATH"]]
    environment = {"JAX_NUM_CPU_DEVICES": "8", "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=os.environ | environment, check=True)


def test_a_statistic_that_nothing_reads_is_not_computed(model):
    spec = catto_jax.load(model(), dtype="float32").spec
    hidden, matrix = jnp.ones((1, 16, tiny.HIDDEN)), jnp.ones((tiny.VOCAB, tiny.HIDDEN))
    targets = jnp.zeros((1, 16), int)

    def arithmetic(*names, other=None):
        def loss(hidden, matrix, targets):
            stats = head_stats(spec, hidden, (matrix, {}), targets, targets >= 0, other)
            return sum(getattr(stats, name).sum() for name in ("target_logp", *names))

        compiled = jax.jit(jax.value_and_grad(loss)).lower(hidden, matrix, targets).compile()
        return compiled.cost_analysis()["flops"] / targets.size / tiny.VOCAB

    least = arithmetic()
    for name in ("entropy", "sum_squared_probs", "rival_logp"):
        assert least + 2 < arithmetic(name) < least + 2 * tiny.HIDDEN, name
    assert arithmetic("kl", other=ReferenceHead(hidden, matrix, None)) > least + 2 * tiny.HIDDEN


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_layers": 1}], ids=["all", "lora"])
def test_the_exact_kl_starts_at_0_and_resumes(catto, run_flags, tmp_path, monkeypatch, lora):
    """The reference is read once, and stays the starting model, also after the first pass."""
    loads, init = [], reference.Reference.__init__

    def counting(self, load, *others):
        init(self, lambda: loads.append(1) or load(), *others)

    monkeypatch.setattr(reference.Reference, "__init__", counting)
    flags = run_flags | lora | {"exact_kl_weight": 1, "max_steps": 6, "learning_rate": 0.01}
    flags |= {"eval_data": run_flags["train_data"], "precompute_ref_log_probs": True}
    result = catto("train", **flags | {"output_dir": tmp_path / "unbroken"})
    wanted, held_out = tiny.logged(tmp_path / "unbroken", "exact_kl_loss"), result["eval"]["pairs"]
    assert len(loads) == 1 and wanted[0] == pytest.approx(0, abs=1e-6) and min(wanted[1:]) > 1e-4
    assert held_out["before"]["exact_kl_loss"] == 0 < held_out["after"]["exact_kl_loss"]
    catto("train", **flags | {"max_steps": 3})
    resumed = catto("train", **flags)["eval"]["pairs"]["after"]
    assert tiny.logged(flags["output_dir"], "exact_kl_loss") == pytest.approx(wanted, abs=1e-6)
    assert resumed["exact_kl_loss"] == pytest.approx(held_out["after"]["exact_kl_loss"], abs=1e-6)


def test_an_exact_kl_to_another_vocabulary_is_refused(catto, run_flags, tmp_path):
    other = tiny.write_model(tmp_path / "other", "llama3")
    config = json.loads((other / "config.json").read_text()) | {"vocab_size": tiny.VOCAB + 8}
    (other / "config.json").write_text(json.dumps(config))
    flags = {"dpo_weight": 0, "exact_kl_weight": 1, "reference_model": other}
    assert "has another vocabulary" in catto.refusal("train", **run_flags, **flags)
    assert not run_flags["output_dir"].exists()


def test_terms_that_read_alike_values_are_different_programs():
    """Else the second would silently run the code that was compiled for the first."""

    def digest(name, side):
        def first(pairs):
            return getattr(getattr(pairs, side), name)[:, 0] * pairs.chosen.logp

        return programs.program_of(catto_jax.Term("first", first)).digest

    names = ("ref_token_logp", "ref_entropy")
    assert len({digest(name, side) for name in names for side in ("chosen", "rejected")}) == 4


def test_a_jitted_term_reads_only_what_it_uses():
    program = programs.program_of(catto_jax.Term("own", jax.jit(lambda pairs: pairs.chosen.logp)))
    assert program.fields == {"token_logp", "mask"} and not program.reads_rejected
