import json
import math
import os
import shutil
import signal

import filelock
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from catto_jax.cli.main import main
from catto_jax.training import loop, reference, trainer

import tiny


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.draws
def test_a_run_leaves_what_the_manual_lists(catto, run_flags, tmp_path):
    quiz = tiny.write_jsonl(tmp_path / "quiz.jsonl", tiny.questions(9))
    sets = f"{quiz},same={run_flags['train_data']}"
    result = catto("train", **run_flags, eval_data=sets, eval_steps=2)
    run = run_flags["output_dir"]

    lines = tiny.read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[0]["dpo_loss"] == pytest.approx(math.log(2), abs=1e-6)
    for line in lines:
        assert line["loss"] == pytest.approx(line["dpo_loss"] + 0.5 * line["calibration_loss"])

    same = result["eval"]["same"]
    assert same["after"]["dpo_loss"] < same["before"]["dpo_loss"] == pytest.approx(math.log(2))
    assert sorted(path.name for path in run.glob("eval/quiz/*.json")) == [
        "0.json",
        "2.json",
        "4.json",
    ]
    catto("score", model=run / "model", data=quiz, output=tmp_path / "p.jsonl", dtype="float32")
    rescored = catto("evaluate", predictions=tmp_path / "p.jsonl")
    after = {k: v for k, v in result["eval"]["quiz"]["after"].items() if k != "ece_noise_floor"}
    assert {name: rescored[name] for name in after} == pytest.approx(after, abs=1e-5)
    assert (run / "report.html").read_text().count("<figcaption>Reliability:") == 4
    assert 'src="data:image/svg+xml;base64,' in (run / "report.html").read_text()

    (events,) = (run / "tensorboard").iterdir()
    stream, losses = events.read_bytes(), []
    while stream:  # A length, its checksum, the event, and its checksum.
        size = int.from_bytes(stream[:8], "little")
        values = Event.FromString(stream[12 : 12 + size]).summary.value
        losses += [value.simple_value for value in values if value.tag == "train/loss"]
        stream = stream[16 + size :]
    assert losses == pytest.approx(tiny.logged(run))


def test_tokens_count_each_prompt_once(catto, run_flags, tmp_path):
    pair = {"prompt": "xyz", "chosen": "12", "rejected": "345"}
    data = tiny.write_jsonl(tmp_path / "one.jsonl", [pair])
    catto("train", **run_flags | {"train_data": data, "batch_size": 3, "max_steps": 1})
    # BOS and three letters; two digits and EOS; three digits and EOS. The batch is always full.
    assert tiny.logged(run_flags["output_dir"], "tokens") == [3 * (4 + 3 + 4)]


def test_saved_flags_repeat_the_run(catto, run_flags, tmp_path):
    catto("train", **run_flags, seed=3, calibration="Brier")
    run = run_flags["output_dir"]
    catto("train", flagfile=run / "flags.cfg", output_dir=tmp_path / "again")
    catto("train", flagfile=run / "flags.cfg", output_dir=tmp_path / "other", seed=4)
    assert tiny.logged(run) == tiny.logged(tmp_path / "again") != tiny.logged(tmp_path / "other")


def test_the_default_learning_rate_moves_the_weights_in_bfloat16(catto, run_flags):
    catto("train", **run_flags | {"learning_rate": 5e-7, "dtype": "bfloat16", "max_steps": 1})
    run, name = run_flags["output_dir"], "model.layers.1.mlp.up_proj.weight"
    assert tiny.logged(run, "dpo_loss") == pytest.approx([math.log(2)], abs=1e-5)
    moved = weights_in(run / "model")[name] - weights_in(run_flags["model"])[name]
    assert np.median(np.abs(moved)) == pytest.approx(5e-7, rel=0.05)  # Adam's first step.

    del run_flags["dtype"]  # A resumed run keeps the type that it began with.
    catto("train", **run_flags | {"learning_rate": 5e-7, "max_steps": 2})
    assert "Computed in bfloat16" in catto.log


def test_lora_merges_into_the_model_that_was_trained(catto, run_flags, tmp_path):
    data, run = run_flags["train_data"], run_flags["output_dir"]
    flags = run_flags | {"lora_rank": 2, "batch_size": 20, "save_steps": 3}
    catto("train", **flags)
    assert tiny.logged(run, "dpo_loss")[0] == pytest.approx(math.log(2), abs=1e-6)

    catto("export", run_dir=run, output=tmp_path / "at3", step=3)
    catto("score", model=tmp_path / "at3", data=data, output=tmp_path / "s.jsonl", dtype="float32")
    scored = np.mean([line["chosen_logp"] for line in tiny.read_jsonl(tmp_path / "s.jsonl")])
    first, *_, fourth = tiny.logged(run, "logps/chosen")
    assert scored == pytest.approx(fourth, abs=1e-3) and abs(fourth - first) > 0.1

    before, after = weights_in(run_flags["model"]), weights_in(run / "model")
    for name in before:
        change = np.atleast_2d(after[name] - before[name])
        assert np.linalg.matrix_rank(change, tol=1e-5) == (2 if "_proj" in name else 0)


def test_export_repeats_the_final_model_and_overwrites_nothing(catto, run_flags, tmp_path):
    run, output = run_flags["output_dir"], tmp_path / "out"
    assert "has no checkpoint" in catto.refusal("export", run_dir=run, output=output)
    catto("train", **run_flags)
    catto("export", run_dir=run, output=output, export_dtype="bfloat16")
    rounded = {k: v.astype(jnp.bfloat16) for k, v in weights_in(run / "model").items()}
    np.testing.assert_equal(weights_in(output), rounded)
    assert json.loads((output / "config.json").read_text())["dtype"] == "bfloat16"
    assert "is in use" in catto.refusal("export", run_dir=run, output=output)
    assert "Choose from [4]" in catto.refusal("export", run_dir=run, output=tmp_path / "x", step=3)


def test_after_a_resume_the_reference_is_still_the_starting_model(catto, run_flags, tmp_path):
    catto("train", **run_flags | {"output_dir": tmp_path / "unbroken"})
    catto("train", **run_flags | {"max_steps": 2})
    shutil.rmtree(run_flags["output_dir"] / "cache")
    catto("train", **run_flags, precompute_ref_log_probs=True)
    wanted = tiny.logged(tmp_path / "unbroken")
    assert tiny.logged(run_flags["output_dir"]) == pytest.approx(wanted, abs=1e-6)


def test_reference_values_are_cached_by_content(catto, run_flags, tmp_path, monkeypatch):
    passes, forward = [], reference.values_of
    monkeypatch.setattr(reference, "values_of", lambda *args: passes.append(1) or forward(*args))
    base = tiny.write_model(tmp_path / "base", "llama3")

    def computes(name, **changes):
        passes.clear()
        flags = {"model": base, "cache_dir": tmp_path / "cache", "output_dir": tmp_path / name}
        catto("train", **run_flags | flags | changes)
        assert tiny.logged(tmp_path / name, "dpo_loss")[0] == pytest.approx(math.log(2), abs=1e-5)
        return bool(passes)

    assert computes("first")
    assert not computes("reordered", seed=1)
    tiny.write_model(base, "llama3", seed=1)
    assert computes("other weights at the same path")
    tiny.write_jsonl(run_flags["train_data"], tiny.random_pairs(20, seed=1))
    assert computes("other pairs at the same path")
    for path in (tmp_path / "cache").rglob("*.entry"):
        stored = path.read_bytes()  # One wrong bit, in a value.
        path.write_bytes(stored[:-2] + bytes([stored[-2] ^ 1]) + stored[-1:])
    assert computes("damaged cache")


def test_a_resume_that_would_change_the_result_is_refused(catto, run_flags, tmp_path):
    flags = run_flags | {"lr_scheduler_type": "linear"}
    catto("train", **flags)
    before = contents(flags["output_dir"])
    other_model = tiny.write_model(tmp_path / "other", "llama3", seed=1)
    for change, named in [
        ({"beta": 0.3}, "--beta was 0.1 and is now 0.3"),
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"max_steps": 8}, "--max_steps was 4 and is now 8"),
        ({"max_length": 16}, "--max_length was 1024 and is now 16"),
        ({"model": other_model}, "the starting model"),
        ({"reference_model": other_model}, "the reference model"),
    ]:
        assert named in catto.refusal("train", **flags | change)
    tiny.write_jsonl(flags["train_data"], tiny.random_pairs(20)[::-1])
    assert "the content behind --train_data changed" in catto.refusal("train", **flags)
    assert before.items() <= contents(flags["output_dir"]).items()


def test_a_folder_with_something_else_is_left_alone(catto, run_flags):
    run = run_flags["output_dir"]
    run.mkdir()
    (run / "metrics.jsonl").write_text("another tool's\n")
    assert "not a catto run" in catto.refusal("train", **run_flags)
    assert contents(run) == {run / "metrics.jsonl": b"another tool's\n"}


def test_two_runs_cannot_share_a_folder(catto, run_flags):
    with filelock.FileLock(run_flags["output_dir"] / ".lock"):
        assert "Another run is using" in catto.refusal("train", **run_flags)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    catto, run_flags, tmp_path, monkeypatch
):
    run, values = run_flags["output_dir"], reference.Reference.table
    poison = iter([1, 1, 1, math.nan])

    def poisoned(*args):
        return values(*args) * next(poison)

    monkeypatch.setattr(reference.Reference, "table", poisoned)
    message = catto.refusal("train", **run_flags, save_steps=1, save_total_limit=1)
    assert "Stopped at update 4: the loss became nan" in message
    assert tiny.logged(run, "step") == [1, 2, 3] and not (run / "model").exists()
    assert catto("export", run_dir=run, output=tmp_path / "out")["step"] == 3
    assert all(np.isfinite(tensor).all() for tensor in weights_in(tmp_path / "out").values())


def test_a_host_that_runs_ahead_logs_and_stops_as_one_that_waits(
    catto, run_flags, tmp_path, monkeypatch
):
    flags = run_flags | {"max_steps": 9, "save_steps": 4}
    catto("train", **flags | {"output_dir": tmp_path / "waiting"})
    events, moment, update = [], trainer.StageContext, loop.Logs.update

    def begun(step, *rest):
        events.append(f"begin {step}")
        if step == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return moment(step, *rest)

    monkeypatch.setattr(loop, "_runs_ahead", lambda job: True)
    monkeypatch.setattr(trainer, "StageContext", begun)
    monkeypatch.setattr(
        loop.Logs, "update", lambda s, line: events.append(f"log {line['step']}") or update(s, line)
    )
    assert main(["train", *tiny.flags(**flags)]) == 143
    assert ", ".join(events) == (
        "begin 1, log 1, begin 2, begin 3, log 2, begin 4, log 3, log 4, "
        "begin 5, begin 6, log 5, log 6"
    )
    catto("train", **flags)
    assert "Resuming after update 6" in catto.log
    assert tiny.logged(flags["output_dir"]) == tiny.logged(tmp_path / "waiting")


def test_a_damaged_checkpoint_is_named(catto, run_flags):
    catto("train", **run_flags, save_steps=2)
    latest = run_flags["output_dir"] / "checkpoints" / "4"
    shutil.rmtree(latest / "optimizer")
    (run_flags["output_dir"] / "report.html").unlink()  # As if it had stopped just before the end.
    assert f"{latest} cannot be read" in catto.refusal("train", **run_flags)
    wanted = tiny.logged(run_flags["output_dir"])
    shutil.rmtree(latest)
    catto("train", **run_flags)
    assert tiny.logged(run_flags["output_dir"]) == wanted


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"mesh": "fsdp=4"}, "needs 4 device(s), but JAX sees 1"),
        ({"mesh": "pipeline=1"}, "cannot read 'pipeline=1'"),
        ({"train_data": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"eval_data": "a/x.jsonl,b/x.jsonl"}, "two sets called 'x'"),
        ({"model": "/no/such/model"}, "/no/such/model"),
        ({"output_dir": "memory://bucket/run"}, "Use a local or mounted path"),
    ],
)
def test_a_mistake_is_refused_before_a_folder_is_made(catto, run_flags, change, named):
    assert named in catto.refusal("train", **run_flags | change)
    assert not run_flags["output_dir"].exists()


def test_unusable_pairs_are_counted_in_the_log_and_the_report(catto, run_flags):
    odd = [("p", "", "b"), ("p", "a", "a"), ("p" * 80, "a", "b"), ("p", "a" * 80, "b")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in odd]
    tiny.write_jsonl(run_flags["train_data"], rows + tiny.random_pairs(20))
    catto("train", **run_flags, max_length=40)
    for text in (catto.log, (run_flags["output_dir"] / "report.html").read_text()):
        assert "21 of 24 rows used" in text
        assert "1 left out, a response is empty (line 1)" in text
        assert "1 left out, the responses are identical (line 2)" in text
        assert "1 left out, the prompt leaves no room within the length limit (line 3)" in text
        assert "1 kept, with a response cut to the length limit (line 4)" in text
