"""Stored work is never taken for that of other weights, terms or rows."""

import csv
import math
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import catto_jax

import tiny

PAIRS, QUESTIONS = tiny.random_pairs(20), tiny.random_questions(12)


def logps(model):
    return [line["chosen_logp"] for line in catto_jax.score(model, PAIRS, dtype="float32")]


def test_a_loaded_model_is_known_by_the_weights_that_were_read(loaded, quick, tmp_path):
    def train(model, **how):
        return catto_jax.train(model, PAIRS, **quick | how, dtype="float32")

    train(loaded, output_dir=tmp_path / "run")
    early = catto_jax.load(folder := tmp_path / "run" / "model", dtype="float32")
    train(loaded, output_dir=tmp_path / "run", max_steps=8)
    for model in (early, folder):
        first = train(model, cache_dir=tmp_path / "cache").history[0]
        assert first["dpo_loss"] == pytest.approx(math.log(2), abs=1e-5)
    names = {catto_jax.score(each, QUESTIONS)[0]["made_by"]["model"] for each in (early, folder)}
    assert len(names) == 2


def test_a_loaded_model_outlives_its_folder(model, quick, tmp_path):
    loaded = catto_jax.load(folder := shutil.copytree(model(), tmp_path / "m"), dtype="bfloat16")
    shutil.rmtree(folder)
    assert logps(loaded) == pytest.approx(logps(model()))
    catto_jax.train(loaded, PAIRS, **quick, dtype="float32", output_dir=tmp_path / "run")


@pytest.mark.parametrize("how", [{}, {"lora_rank": 2, "save_model": False, "save_total_limit": 1}])
def test_a_finished_runs_model_stays_when_the_run_is_extended(loaded, quick, how, tmp_path):
    how = quick | how | {"output_dir": tmp_path / "run"}
    wanted = logps(catto_jax.train(loaded, PAIRS, **how).model)
    finished = catto_jax.train(loaded, PAIRS, **how)
    later = catto_jax.train(loaded, PAIRS, **how | {"max_steps": 8})
    assert logps(finished.model) == pytest.approx(wanted, abs=1e-4)
    assert logps(later.model) != pytest.approx(wanted, abs=1e-2)


CONSTANTS = {  # The two values differ on no short response, or by next to nothing.
    "threshold": (lambda c, x: c.mean(c.confidence) * (c.length < x), 50, 60),
    "token": (lambda c, x: c.mean(c.confidence * (c.token_ids == x)), 100, 101),
    "slice": (lambda c, x: (c.mask * c.confidence)[:, :x].sum(axis=1), 30, 40),
    "small": (lambda c, x: x * c.mean(c.confidence), 1e-8, 2e-8),
    "array": (lambda c, x: c.mean(c.confidence * (jnp.arange(300) == x)[c.token_ids]), 100, 101),
    "table": (lambda c, x: c.mean(jnp.asarray(np.eye(300)[x])[c.token_ids] * c.confidence), 98, 99),
}


@pytest.mark.parametrize("case", [*CONSTANTS, "setting"])
def test_a_run_is_not_that_of_a_term_whose_constant_changed(loaded, quick, case, tmp_path):
    function, first, second = CONSTANTS.get(case, CONSTANTS["threshold"])

    def train(constant):
        def own(pairs, x=constant):
            return function(pairs.chosen, x)

        term = catto_jax.Term("own", own, settings={"x": constant} if case == "setting" else {})
        how = quick | {"max_steps": 1, "save_model": False, "output_dir": tmp_path / "run"}
        return catto_jax.train(loaded, PAIRS, terms=[term], **how).history

    assert train(first) == train(first)
    with pytest.raises(catto_jax.UserError, match="the term 'own' computes something else"):
        train(second)


def test_compiled_code_is_not_that_of_a_term_whose_slice_changed(loaded, quick):
    def counted(most):
        term = catto_jax.Term("own", lambda pairs: pairs.chosen.mask[:, :most].sum(axis=1) * 1.0)
        rows = [{"prompt": "Go", "chosen": "x" * 50, "rejected": "y"}]
        return catto_jax.train(loaded, rows, terms=[term], **quick).history[0]["own_loss"]

    assert [counted(30), counted(40)] == [30, 40]


@pytest.fixture
def sweep(catto, run_flags, file, tmp_path):
    """The flags of a finished sweep of one run, whose folder has been deleted."""
    flags = run_flags | {"eval_data": file(QUESTIONS, "q.jsonl"), "max_steps": 1}
    flags |= {"model": shutil.copytree(flags["model"], tmp_path / "m"), "save_model": False}
    catto("sweep", **flags, grid="seed=0")
    shutil.rmtree(flags["output_dir"] / "seed=0")
    return flags | {"grid": "seed=0,1"}


@pytest.mark.parametrize("changed", ["the training data", "the set 'q'", "the starting model"])
def test_a_sweep_never_tables_a_deleted_run_beside_runs_on_other_files(catto, sweep, changed):
    if changed == "the starting model":
        tiny.write_model(sweep["model"], "llama3", seed=1)
    else:
        path = sweep["train_data" if changed == "the training data" else "eval_data"]
        tiny.write_jsonl(path, tiny.read_jsonl(path)[1:])
    message, folder = catto.refusal("sweep", **sweep), sweep["output_dir"]
    assert changed in message and not (folder / "seed=1").exists()

    assert f"delete {folder}/outcomes/seed=0.json" in message
    (folder / "outcomes" / "seed=0.json").unlink()
    assert catto("sweep", **sweep)["finished"] == 2


def test_a_sweep_keeps_a_deleted_run_whose_files_only_moved(catto, sweep, tmp_path):
    sweep["train_data"] = sweep["train_data"].rename(tmp_path / "moved.jsonl")
    assert catto("sweep", **sweep)["finished"] == 2
    rows = csv.DictReader((sweep["output_dir"] / "results.csv").read_text().splitlines())
    assert [row["q/n"] for row in rows] == ["12", "12"]
    assert not (sweep["output_dir"] / "seed=0").exists()


def test_litcab_leaves_no_baseline_of_an_earlier_command(catto, model, file, tmp_path):
    rows = [{"id": i, "question": f"{i * 37} why?", "answer": "no"} for i in range(15)]
    flags = {"train_data": file(rows[:10]), "eval_data": file(rows[10:], "held.jsonl")}
    flags |= {"model": model(), "dtype": "float32", "max_new_tokens": 4, "num_train_epochs": 1}
    flags |= {"greedy_right_only": False, "platt": False}  # No answer is right.
    folder = flags["output_dir"] = tmp_path / "litcab"
    catto("litcab", **flags, baselines="self_consistency")
    assert (folder / "self_consistency.jsonl").exists()
    assert not catto("litcab", **flags, baselines="none")["baselines"]
    assert {path.name for path in folder.glob("*.jsonl")} == {"before.jsonl", "after.jsonl"}
    assert "Self-consistency" not in (folder / "report.html").read_text()
