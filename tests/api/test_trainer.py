"""A loop of `Trainer.step` is `train`, and whatever happens between its steps leaves no trace."""

import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import catto_jax
from catto_jax import Term, Trainer, UserError
from catto_jax.training.objective import Objective

import tiny

PAIRS, QUESTIONS = tiny.random_pairs(24), tiny.random_questions(6)
HOW = {"learning_rate": 3e-3, "max_length": 64, "batch_size": 6, "sft_weight": 0.5}
AS_TRAINER = {"warmup_steps": 0, "lr_scheduler_type": "constant", "shuffle": False}
SPEEDS = {"pairs_per_second", "tokens_per_second", "tflops"}


def logps(model):
    return [line["chosen_logp"] for line in catto_jax.score(model, PAIRS)]


def steps(trainer, first, last):
    lines = (trainer.step(PAIRS[6 * i : 6 * i + 6]) for i in range(first, last))
    return [{name: line[name] for name in line.keys() - SPEEDS} for line in lines]


@pytest.mark.parametrize(
    ("dtype", "lora", "tolerance"),
    [
        ("float32", {}, 1e-5),
        ("float32", {"lora_rank": 2, "lora_layers": 1}, 1e-5),
        ("bfloat16", {"lora_rank": 2}, 1e-2),
    ],
)
def test_steps_with_sampling_between_them_are_trains(model, compiles, dtype, lora, tolerance):
    start = catto_jax.load(model(), dtype=dtype)
    trainer, models = Trainer(start, **HOW, **lora), []
    for i in range(4):
        catto_jax.generate(trainer.model, QUESTIONS, max_new_tokens=2)
        steps(trainer, i, i + 1)
        models.append(trainer.model)
    assert compiles() == 1
    run = catto_jax.train(start, PAIRS, **HOW, **AS_TRAINER, **lora)
    for name in ("loss", "sft_loss", "grad_norm", "confidence"):
        wanted = [line[name] for line in run.history]
        found = [line[name] for line in trainer.history]
        assert found == pytest.approx(wanted, abs=tolerance, rel=tolerance)
    assert logps(models[-1]) == pytest.approx(logps(run.model), rel=10 * tolerance)
    first = catto_jax.train(start, PAIRS, **HOW, **AS_TRAINER, **lora, max_steps=1)
    assert logps(models[0]) == pytest.approx(logps(first.model), rel=10 * tolerance)


def test_any_number_of_rows_makes_one_update_with_one_program(loaded, compiles):
    counts = (1, 5, 17)
    lines = [Trainer(loaded, **HOW).step(PAIRS[:count]) for count in counts]
    assert compiles() == 1
    for count, line in zip(counts, lines, strict=True):
        run = catto_jax.train(loaded, PAIRS[:count], **HOW | {"batch_size": count}, **AS_TRAINER)
        assert line["pairs"] == count
        for name in ("loss", "sft_loss", "grad_norm", "logps/chosen", "tokens"):
            assert line[name] == pytest.approx(run.history[0][name], rel=1e-5)


@pytest.mark.parametrize(
    "how",
    [
        {"lora_rank": 2, "learning_rate": optax.linear_schedule(3e-3, 0, 4)},
        {"learning_rate": None, "optimizer": optax.lion(1e-3)},
    ],
)
def test_a_restored_trainer_goes_on_identically(catto, loaded, how, tmp_path):
    how = HOW | how | {"terms": [Term("sure", lambda p: p.chosen.mean(p.chosen.confidence))]}
    trainer, folder = Trainer(loaded, **how), tmp_path / "saved"
    for i in range(2):
        steps(trainer, i, i + 1)
        trainer.save(folder)
    saved, again = logps(trainer.model), Trainer(loaded, **how).restore(folder)
    assert again.history == trainer.history and logps(again.model) == saved
    assert steps(again, 2, 4) == steps(trainer, 2, 4)
    catto("export", run_dir=folder, output=tmp_path / "exported")
    exported = catto_jax.load(tmp_path / "exported", dtype="float32")
    assert logps(exported) == pytest.approx(saved, abs=1e-4)


def test_a_schedule_gives_each_updates_rate(loaded, tmp_path):
    trainer = Trainer(loaded, **HOW | {"learning_rate": lambda done: done * 1e-3})
    lines = steps(trainer, 0, 3)
    assert [line["learning_rate"] for line in lines] == [0, 1e-3, 2e-3]
    assert [line["rewards/accuracies"] for line in lines[:2]] == [0.5, 0.5]
    trainer.save(tmp_path / "saved")
    with pytest.raises(UserError, match="learning_rate of update 1"):
        Trainer(loaded, **HOW | {"learning_rate": None}).restore(tmp_path / "saved")


def test_a_finished_run_without_checkpoints_is_read_and_never_overwritten(loaded, quick, tmp_path):
    how = quick | {"output_dir": tmp_path / "run", "save_model": False}
    history = catto_jax.train(loaded, PAIRS, **how).history
    shutil.rmtree(tmp_path / "run/checkpoints")
    steps(trainer := Trainer(loaded, **HOW), 0, 1)
    with pytest.raises(UserError, match="holds another run"):
        trainer.save(tmp_path / "run")
    assert catto_jax.train(loaded, PAIRS, **how).history == history


def test_a_step_that_is_interrupted_can_be_made_again(loaded, monkeypatch):
    troubled, plain = Trainer(loaded, **HOW), Trainer(loaded, **HOW)
    lines = steps(troubled, 0, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Objective, "coefficients", mock.Mock(side_effect=KeyboardInterrupt))
        steps(troubled, 1, 2)
    assert lines + steps(troubled, 1, 2) == steps(plain, 0, 2)


def test_another_trainers_folder_is_neither_overwritten_nor_restored(catto, loaded, run_flags):
    first, second, folder = Trainer(loaded, **HOW), Trainer(loaded, **HOW), run_flags["output_dir"]
    steps(first, 0, 1), steps(second, 1, 3)
    first.save(folder)
    with pytest.raises(UserError, match="holds another run"):
        second.save(folder)
    with pytest.raises(UserError, match="`beta` was 0.1 and is now 0.2"):
        Trainer(loaded, **HOW, beta=0.2).restore(folder)
    assert "differs" in catto.refusal("train", **run_flags | HOW)
    assert second.restore(folder).history == first.history


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], "0 of 1 rows used"),
        ([{"prompt": "a", "chosen": "b"}], "no 'rejected'"),
        ([{"prompt": "a", "chosen": "b" * 40, "rejected": "c"}], "not finite, in the term 'short'"),
    ],
)
def test_a_step_that_fails_leaves_the_trainer_as_it_was(loaded, rows, message):
    terms = [Term("short", lambda p: jnp.log(35 - p.chosen.length) * p.chosen.logp, 0.01)]
    troubled, plain = (Trainer(loaded, **HOW, terms=terms) for _ in range(2))
    lines = steps(troubled, 0, 1)
    with pytest.raises(UserError, match=message):
        troubled.step(rows)
    assert lines + steps(troubled, 1, 3) == steps(plain, 0, 3)
    assert np.isfinite(logps(troubled.model)).all()


@pytest.mark.parametrize("given", [{"max_steps": 9}, {"lr_scheduler_type": "cosine"}, {"betta": 1}])
def test_a_keyword_that_it_cannot_honour_is_refused(loaded, given):
    with pytest.raises(TypeError, match=min(given)):
        Trainer(loaded, **given)
