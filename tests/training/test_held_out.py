"""A set in `train` gives what `score` and `generate` give on the exported model."""

import json
from pathlib import Path

import numpy as np
import pytest

import catto_jax
from catto_jax.data.readers.sources import read_records
from catto_jax.inference.sampler import Sampler
from catto_jax.inference.sets import read_set
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE
from catto_jax.training.eval_sets import prepare_set, split_off_share
from catto_jax.training.settings import TrainSettings

import tiny

SUMS = [{"question": f"{i} + 10?", "answer": str(i + 10)} for i in range(4)]
LONG = [
    {"question": "cat " * 12 + str(i), "choices": ["in bed", "the", "is"], "answer": i % 3}
    for i in range(5)
]


def assert_alike(ours, theirs):
    for line, other in zip(ours, theirs, strict=True):
        assert line.keys() == other.keys()
        for name, value in line.items():
            is_number = name in ("logits", "confidence") and value is not None
            assert value == (pytest.approx(other[name], abs=1e-4) if is_number else other[name])


def test_a_set_has_its_own_settings_and_no_question_is_dropped(
    catto, run_flags, file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    file(LONG, "long.jsonl")
    own = "--data=long.jsonl[1:]\n--answer_by=text\n--length_norm=characters\n--plain\n"
    (tmp_path / "own.cfg").write_text(own + "--shots=1\n--shot_data=long.jsonl\n--keep=answer\n")
    run = run_flags["output_dir"] = tmp_path / "beta=1,seed=0"  # As a sweep names it.
    result = catto("train", **run_flags, max_length=48, eval_data="own.cfg,long.jsonl")
    assert [result["eval"][name]["after"]["n"] for name in ("own", "long")] == [4, 5]
    catto("score", flagfile="own.cfg", model=run / "model", output="s.jsonl", dtype="float32")
    assert_alike(tiny.read_jsonl(run / "eval/own/4.jsonl"), tiny.read_jsonl(tmp_path / "s.jsonl"))

    (tmp_path / "own.cfg").unlink()
    monkeypatch.chdir(run)
    assert catto("train", flagfile="flags.cfg") == result
    assert "is finished" in catto.log


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_layers": 1}], ids=["full", "lora"])
def test_open_questions_are_answered_by_the_model_of_that_step(run_flags, tmp_path, lora):
    talker = tiny.write_talker(tmp_path / "talker", "llama3")
    settings = {"max_new_tokens": 6, "temperature": 0, "grade": "exact"}
    sets = {"sums": {"data": SUMS, **settings}, "long": {"data": LONG, "cape": True}}
    flags = run_flags | lora | {"model": talker, "learning_rate": 0.03, "max_length": 48}
    run = catto_jax.train(**flags, eval_data=sets)
    folder, answers = run_flags["output_dir"], []
    for step, model in ((0, talker), (4, folder / "model")):
        answers.append(catto_jax.generate(model, SUMS, dtype="float32", **settings))
        assert_alike(tiny.read_jsonl(folder / f"eval/sums/{step}.jsonl"), answers[-1])
    assert [line["text"] for line in answers[0]] != [line["text"] for line in answers[1]]
    for name in ("n", "accuracy", "mean_confidence", "cut"):
        printed = answers[1].summary[name]
        assert run.evaluations["sums"]["after"][name] == pytest.approx(printed, abs=1e-4)
    scored = catto_jax.score(folder / "model", LONG, dtype="float32", cape=True)
    assert_alike(tiny.read_jsonl(folder / "eval/long/4.jsonl"), scored)


@pytest.mark.slow
def test_runs_that_share_a_cache_sample_the_starting_model_once(run_flags, tmp_path, monkeypatch):
    calls, run = [], Sampler.run
    monkeypatch.setattr(Sampler, "run", lambda *given: calls.append(1) or run(*given))
    flags = run_flags | {"cache_dir": tmp_path / "cache", "output_dir": None}
    sets = {"sums": {"data": SUMS, "max_new_tokens": 6}}
    first, second = (catto_jax.train(**flags, eval_data=sets, beta=beta) for beta in (0.1, 5))
    assert len(calls) == 3
    assert first.predictions("sums", "before") == second.predictions("sums", "before")
    assert first.predictions("sums") != second.predictions("sums")


@pytest.mark.slow
def test_changed_settings_are_measured_anew_and_a_sets_own_limit_skips_rows(run_flags):
    rows = [*tiny.questions(4), LONG[0] | {"id": "long"}]

    def nll(**settings):
        sets = {"q": {"data": rows, "answer_by": "text", **settings}}
        return catto_jax.train(**run_flags, eval_data=sets).evaluations["q"]["before"]

    assert nll()["nll"] != nll(length_norm="characters")["nll"]
    limited = nll(max_length=30)
    assert (limited["n"], limited["skipped"]) == (4, 1)
    assert "skipped" in tiny.read_jsonl(run_flags["output_dir"] / "eval/q/0.jsonl")[-1]


def test_what_an_earlier_release_measured_is_still_valid(model, monkeypatch):
    stored = Path(__file__).parents[1] / "stored/0.1.0"
    monkeypatch.chdir(stored)
    found = read_set("questions", "questions.jsonl")
    prepared = prepare_set(found, catto_jax.load(model()), 1024, NO_STORE)
    then = json.loads((stored / "sweep/seed=0/eval/questions/2.json").read_text())
    assert prepared.fingerprint == then["data"]


def share_of(path, share, **flags):
    options = TrainSettings(held_out_share=share, **flags)
    kept, held_out = split_off_share(str(path), read_records(str(path), options), options)
    return [each.id for each in kept], [each.id for each in held_out.content.records]


def test_the_held_out_share_is_a_sample_whatever_the_seed(file):
    path = file(tiny.random_questions(10))
    assert share_of(path, 0.3) == share_of(path, 0.3, seed=5) == ([0, 1, 3, 5, 6, 7, 9], [2, 4, 8])
    with pytest.raises(UserError, match="holds out 0 of the 10"):
        share_of(path, 0.01)


def test_pairs_of_one_prompt_stay_together(file):
    rows = [{"prompt": f"P{i // 2}", "chosen": f" {i}", "rejected": " no"} for i in range(10)]
    assert share_of(file(rows), 0.2)[1] == [2, 3, 8, 9]


def test_a_held_out_share_is_not_trained_on(catto, run_flags, file):
    rows = [pair | {"prompt": f"Story {i}:"} for i, pair in enumerate(tiny.random_pairs(20))]
    path = file(rows)
    result = catto("train", **run_flags | {"train_data": path}, held_out_share=0.25)
    assert result["eval"]["held_out"]["after"]["pairs"] == 5
    assert "15 of 15 rows used" in catto.log
    assert "also trained on" not in catto.log
    rest = np.delete(rows, np.random.RandomState(0).permutation(20)[:5]).tolist()
    alone = catto_jax.train(**run_flags | {"train_data": rest, "output_dir": None})
    assert [line["loss"] for line in alone.history] == tiny.logged(run_flags["output_dir"])


@pytest.mark.slow
def test_a_held_out_row_that_is_trained_on_is_warned_of(catto, run_flags, file, tmp_path):
    rows = tiny.random_questions(12)
    path, copy = file(rows), file(rows[5:], "copy.jsonl")
    (tmp_path / "reworded.cfg").write_text(f"--data={path}[7:]\n--answer_by=text\n")
    sets = f"{copy},{tmp_path}/reworded.cfg,apart={path}[8:]"
    catto("train", **run_flags | {"train_data": f"{path}[:8]", "max_steps": 1}, eval_data=sets)
    assert "'copy': 3 of its 7 rows have a prompt that is also trained on" in catto.log
    assert "'reworded': 1 of its 5 rows" in catto.log
    assert "'apart'" not in catto.log
    stored = json.loads((run_flags["output_dir"] / "run.json").read_text())
    assert stored["options"]["train_data"] == f"{path}[:8]"
