"""Commands with stages: a refusal changes nothing, and a stopped one ends as an unbroken one."""

import os
import signal

import pytest

from catto_jax.cli.main import main
from catto_jax.methods.litcab.fitting import Head
from catto_jax.models import weights
from catto_jax.store import Store
from catto_jax.training.logs import Logs

import tiny
from rounding import nearly


class Killed(BaseException):
    pass


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def at_call(patch, owner, name, count, action):
    """Acts just before that call of the method."""
    method, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(1)
        if len(calls) == count:
            action()
        return method(*args, **kwargs)

    patch.setattr(owner, name, counted)


def kill():
    raise Killed


@pytest.fixture
def flags(file, tmp_path):
    """For each command."""
    shared = {"model": tiny.write_stater(tmp_path / "model"), "dtype": "float32", "batch_size": 6}
    shared |= {"train_data": file(tiny.questions(18)[:12]), "max_new_tokens": 6}
    shared |= {"eval_data": file(tiny.questions(18)[12:], "h.jsonl"), "output_dir": tmp_path / "o"}
    tuning = {"learning_rate": 3e-3, "warmup_steps": 1, "max_steps": 4, "lora_rank": 1}
    return {
        "dca": shared | tuning | {"format_steps": 3, "save_steps": 1, "loss": "dpo"},
        "litcab": shared | {"baselines": "label_smoothing"},
    }


@pytest.mark.slow
def test_a_refused_dca_names_its_own_flags_and_changes_no_file(catto, flags, file, tmp_path):
    flags = flags["dca"]
    catto("dca", **flags)
    before = contents(flags["output_dir"])
    other = tiny.write_model(tmp_path / "other", "llama3")
    for change, words in [
        ({"format_steps": 4}, "--format_steps was 3 and is now 4"),
        ({"format_steps": 0}, "--format_steps was 3 and is now 0"),
        ({"format_learning_rate": 0.1}, "--format_learning_rate was 0.0001"),
        ({"seed": 1}, "--seed was 0"),
        ({"temperature": 0.5}, "--temperature was 1.0"),
        ({"max_steps": 9}, "--max_steps was 4"),
        ({"model": other}, "(--model)"),
        ({"tokenizer": other}, "(--tokenizer)"),
        ({"train_data": file(tiny.questions(9), "fewer.jsonl")}, "(--train_data"),
    ]:
        message = catto.refusal("dca", **flags | change)
        assert words in message and "flags.cfg" not in message
        assert contents(flags["output_dir"]) == before, change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "moments"),
    [
        # In the format's stage, asking, in DPO, and asking again.
        (
            "dca",
            [
                (Logs, "update", 2),
                (Store, "put_many", 2),
                (Logs, "update", 3),
                (Store, "put_many", 1),
            ],
        ),
        # Sampling, fitting, in label smoothing, and asking its model.
        (
            "litcab",
            [
                (Store, "put_many", 2),
                (Head, "epochs", 1),
                (Logs, "update", 2),
                (Store, "put_many", 1),
            ],
        ),
    ],
)
def test_weights_are_read_once_and_each_stage_resumes(catto, flags, monkeypatch, command, moments):
    flags, reads, load = flags[command], [], weights.load_weights
    folder = flags["output_dir"]
    monkeypatch.setattr(weights, "load_weights", lambda *a, **k: reads.append(1) or load(*a, **k))
    wanted = catto(command, **flags)
    assert len(reads) == 1
    unbroken = folder.rename(folder.with_name("unbroken"))

    for moment in moments:
        with monkeypatch.context() as patch, pytest.raises(Killed):
            at_call(patch, *moment, kill)
            catto(command, **flags)
    assert catto(command, **flags) == nearly(wanted)  # Other rows now share a sampler's step.
    for path in unbroken.glob("*.jsonl"):
        assert tiny.read_jsonl(folder / path.name) == nearly(tiny.read_jsonl(path)), path.name


@pytest.mark.slow
def test_a_signal_in_label_smoothing_stops_litcab(catto, flags, monkeypatch):
    flags = flags["litcab"]
    at_call(monkeypatch, Logs, "update", 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["litcab", *tiny.flags(**flags)]) == 128 + signal.SIGTERM
    assert "label_smoothing" in catto("litcab", **flags)["baselines"]

    stage = contents(flags["output_dir"] / "label_smoothing")
    pairs = (flags["output_dir"] / "label_smoothing_pairs.jsonl").read_text()
    assert "label_smoothing" in catto("litcab", **flags, seed=1)["baselines"]
    assert contents(flags["output_dir"] / "label_smoothing") == stage
    assert (flags["output_dir"] / "label_smoothing_pairs.jsonl").read_text() == pairs


@pytest.mark.slow
def test_a_sweep_trains_no_new_run_on_data_that_its_old_runs_refuse(catto, run_flags):
    catto("sweep", **run_flags, grid="seed=1")
    before = contents(run_flags["output_dir"])
    tiny.write_jsonl(run_flags["train_data"], tiny.random_pairs(20, seed=5))
    assert "--train_data changed" in catto.refusal("sweep", **run_flags, grid="seed=0,1")
    assert before.items() <= contents(run_flags["output_dir"]).items()
    assert not (run_flags["output_dir"] / "seed=0").exists()


@pytest.mark.slow
def test_a_refused_quickstart_names_its_own_flag(catto, model, tmp_path):
    catto("quickstart", model=model(), output_dir=tmp_path, max_steps=3)
    before = contents(tmp_path)
    message = catto.refusal("quickstart", model=model(), output_dir=tmp_path, max_steps=2)
    assert "--max_steps was 3" in message and "flags.cfg" not in message
    assert contents(tmp_path) == before


def test_a_stopped_score_keeps_its_rows_and_ends_the_same(
    catto, model, file, tmp_path, monkeypatch
):
    flags = {"model": model(), "data": file(tiny.questions(140)), "dtype": "float32"}
    catto("score", **flags, output=tmp_path / "unbroken.jsonl")
    assert "scoring: 64 of 140 rows" in catto.log
    flags["output"] = tmp_path / "scores.jsonl"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        at_call(patch, Store, "put_many", 3, kill)
        catto("score", **flags)
    assert not flags["output"].exists()
    at_call(monkeypatch, Store, "put_many", 2, kill)  # Only the last of three groups is left.
    catto("score", **flags)
    assert flags["output"].read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert not list(tmp_path.glob("*.journal"))
