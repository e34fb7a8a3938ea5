"""Real processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from catto_jax.runtime import folders

import tiny

# Runs the command, and sends itself a signal as the given update begins.
SCRIPT = """
import os, sys
from catto_jax.cli.main import main
from catto_jax.runtime import hosts
from catto_jax.training import trainer
hosts._PIECE = 256  # So that the cached reference values take several.
number, step, *argv = sys.argv[1:]
moment = trainer.StageContext
def signalling(now, *rest):
    if now == int(step):
        os.kill(os.getpid(), int(number))
    return moment(now, *rest)
trainer.StageContext = signalling
sys.exit(main(argv))
"""
TERMS = """
import jax.numpy as jnp
import catto_jax as catto
SCALE = jnp.array(2.0)  # Made when the file is run, which must be after the processes have met.
TERMS = [catto.Term("doubt", lambda p: p.rejected.mean(SCALE * p.rejected.sum_squared_probs))]
"""


@pytest.fixture
def two():
    """Trains in two processes. The second may get a signal, or other flags."""
    env = os.environ | {"JAX_PLATFORMS": "cpu"}

    def run(flags, signal_at=(0, 0), second=None, command="train", homes=(None, None)):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = flags | {"coordinator_address": address, "num_processes": 2, "peer_timeout": 30}
        signals, owns = ((0, 0), map(int, signal_at)), ({}, {"process_id": 1} | (second or {}))
        children = [
            subprocess.Popen(
                [sys.executable, "-c", SCRIPT, *map(str, at), command, *tiny.flags(**flags | own)],
                env=env,
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for at, own, folder in zip(signals, owns, homes, strict=True)
        ]
        try:
            outputs = [child.communicate(timeout=300) for child in children]
        finally:
            for child in children:
                child.kill()
        return [child.returncode for child in children], *zip(*outputs, strict=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("lora_rank", "mesh"), [(0, "fsdp=2"), (4, "tensor=2")])
def test_two_processes_give_the_run_of_one_through_every_stop(
    catto, two, run_flags, lora_rank, mesh, tmp_path
):
    flags = run_flags | {"lora_rank": lora_rank, "max_steps": 8, "save_steps": 3, "row_length": 64}
    questions = tiny.write_jsonl(tmp_path / "questions.jsonl", tiny.random_pairs(5, seed=1))
    flags |= {"eval_data": questions, "save_total_limit": 9}
    flags["calibration"] = "brier"  # CATTO's term has kinks, where rounding can flip a gradient.
    flags["terms"] = tmp_path / "terms.py"
    flags["terms"].write_text(TERMS)
    one, run = tmp_path / "one", flags["output_dir"]
    wanted = catto("train", **flags | {"output_dir": one})

    codes, _, logs = two(flags | {"mesh": mesh}, signal_at=(signal.SIGTERM, 2))
    assert codes == [143, 143] and "update 2 saved" in logs[0], logs

    codes, _, logs = two(flags | {"mesh": mesh}, signal_at=(signal.SIGKILL, 6))
    assert codes[0] in (75, -signal.SIGABRT) and "Resuming after update 2" in logs[0], logs
    assert "Lost touch with another process" in logs[0] and "Traceback" not in logs[0], logs[0]

    alone = tmp_path / "alone"
    subprocess.run(["cp", "-r", run, alone], check=True)
    catto("train", **flags | {"output_dir": alone})
    assert "Resuming after update" in catto.log

    codes, printed, logs = two(flags | {"mesh": mesh})
    assert codes == [0, 0] and "Update" not in logs[1] and "{" not in printed[1], logs
    after = json.loads(printed[0].splitlines()[-1])["eval"]["questions"]["after"]
    assert after == pytest.approx(wanted["eval"]["questions"]["after"], abs=1e-4)
    assert "--process_id" not in (run / "flags.cfg").read_text()
    assert "--num_processes" not in (run / "flags.cfg").read_text()

    assert np.ptp(tiny.logged(one)) > 0.01
    for other in (run, alone):
        assert tiny.logged(other) == pytest.approx(tiny.logged(one), abs=1e-4)
        ours, theirs = (load_file(each / "model" / "model.safetensors") for each in (one, other))
        assert max(np.abs(ours[name] - theirs[name]).mean() for name in ours) < 1e-5


@pytest.mark.slow
def test_two_processes_fit_the_temperature_of_one(catto, two, run_flags, tmp_path):
    flags = run_flags | {"sft_weight": 1, "exact_kl_weight": 0.1, "match_confidence": True}
    flags |= {"eval_data": run_flags["train_data"], "learning_rate": 0.01, "max_steps": 6}
    wanted = catto("train", **flags | {"output_dir": tmp_path / "one"})
    codes, printed, logs = two(flags | {"mesh": "fsdp=2"})
    assert codes == [0, 0] and wanted["drift"]["temperature"] > 1.01, logs
    found = json.loads(printed[0].splitlines()[-1])
    assert found["drift"] == pytest.approx(wanted["drift"], abs=5e-3)


@pytest.mark.slow
def test_processes_with_different_flags_all_stop_and_say_which(two, run_flags):
    codes, _, logs = two(run_flags, second={"beta": 0.2})
    assert codes == [1, 1]
    assert all("--beta is 0.1 in process 0 but 0.2 in process 1" in log for log in logs)
    assert not run_flags["output_dir"].exists()


def test_a_sweep_does_not_fail_a_run_that_another_holds(two, run_flags):
    folder = run_flags["output_dir"]
    folders.stamp(folder, "sweep")
    with folders.locked(folder / "seed=0"):
        codes, _, logs = two(run_flags | {"grid": "seed=0,1"}, command="sweep")
    assert codes == [1, 1] and "Run 2 of 2" not in logs[0], logs
    assert not list(folder.glob("outcomes/*"))


def test_a_mistake_that_one_process_meets_stops_both(two, run_flags, model, tmp_path):
    # The second row is tokenised by the second process alone.
    rows = [tiny.PAIRS[0], tiny.PAIRS[0] | {"chosen": "\ud800"}]
    codes, _, logs = two(run_flags | {"train_data": tiny.write_jsonl(tmp_path / "p.jsonl", rows)})
    assert codes == [1, 1]
    assert all("In process 1:" in log and "line 2: half of a" in log for log in logs), logs


@pytest.mark.slow
def test_two_processes_check_their_devices(two, model, tmp_path):
    flags = {"model": model(), "dtype": "float32", "row_length": 64, "output": tmp_path / "c.json"}
    codes, outputs, logs = two(flags, command="check")
    assert codes == [0, 0], logs
    result = json.loads(outputs[0].splitlines()[-1])
    assert result["passed"] and result["chips"] == 2 and result["training"]["tflops"] > 0
    assert result["tests"]["sampling"]["passed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("score", {"mesh": "fsdp=2"}),
        ("generate", {"mesh": "fsdp=2", "num_samples": 3, "max_new_tokens": 5}),
        ("generate", {"mesh": "tensor=2", "num_beams": 2, "max_new_tokens": 5}),
    ],
)
def test_two_processes_score_and_generate_what_one_does(
    catto, two, model, file, tmp_path, command, more
):
    flags = {"model": model(), "data": file(tiny.questions(7)), "dtype": "float32"} | more
    catto(command, **flags | {"mesh": "", "output": tmp_path / "one.jsonl"})
    codes, printed, logs = two(flags | {"output": tmp_path / "two.jsonl"}, command=command)
    assert codes == [0, 0] and "rows" in printed[0] and "{" not in printed[1], logs
    ours, theirs = (tiny.read_jsonl(tmp_path / f"{name}.jsonl") for name in ("two", "one"))
    numbers = "logits" if command == "score" else "confidence"
    assert [line.get("text") for line in ours] == [line.get("text") for line in theirs]
    np.testing.assert_allclose(*([x[numbers] for x in run] for run in (ours, theirs)), atol=1e-4)
    assert not list(tmp_path.glob("*.journal"))


@pytest.mark.slow
def test_two_processes_fill_a_table_around_a_model_that_fails(catto, two, model, file, tmp_path):
    flags = {"models": f"a={model()},b={tmp_path}", "eval_data": file(tiny.questions(7))}
    flags |= {"dtype": "float32", "resamples": 0}
    catto("table", **flags, output_dir=tmp_path / "one")
    codes, printed, logs = two(flags | {"output_dir": tmp_path / "two"}, command="table")
    assert codes == [0, 0] and json.loads(printed[0].splitlines()[-1])["finished"] == 1, logs
    ours, theirs = ((tmp_path / name / "results.md").read_text() for name in ("two", "one"))
    assert ours == theirs


@pytest.mark.slow
def test_two_processes_generate_a_held_out_set_while_they_train(
    catto, two, run_flags, file, tmp_path
):
    sums = file(
        [{"question": f"{i} + 1?", "answer": f"#### {i + 1}"} for i in range(5)], "sums.jsonl"
    )
    flags = run_flags | {"eval_data": sums, "max_steps": 1}
    catto("train", **flags | {"output_dir": tmp_path / "one"})
    codes, _, logs = two(flags)
    assert codes == [0, 0], logs
    ours, theirs = (
        [line["text"] for line in tiny.read_jsonl(folder / "eval/sums/1.jsonl")]
        for folder in (flags["output_dir"], tmp_path / "one")
    )
    assert ours == theirs and len(ours) == 5


@pytest.mark.slow
def test_two_processes_stream_the_run_of_one(catto, two, run_flags, tmp_path):
    flags = run_flags | {"stream": "always", "max_length": 64, "calibration": "brier"}
    catto("train", **flags | {"output_dir": tmp_path / "one"})
    codes, _, logs = two(flags | {"max_steps": 2})
    assert codes == [0, 0], logs
    shutil.rmtree(flags["output_dir"] / "cache")
    catto("train", **flags)
    assert "Resuming after update 2" in catto.log
    assert tiny.logged(flags["output_dir"]) == pytest.approx(
        tiny.logged(tmp_path / "one"), abs=1e-4
    )


@pytest.mark.slow
def test_hosts_that_hold_other_weights_under_one_name_are_stopped(two, file, tmp_path):
    homes = [tmp_path / name for name in "ab"]
    for seed, folder in enumerate(homes):
        tiny.write_model(folder / "m", "llama3", seed=seed)
    flags = {"model": "./m", "data": file(tiny.questions(2)), "output": tmp_path / "out.jsonl"}
    codes, _, logs = two(flags, command="score", homes=homes)
    assert codes == [1, 1] and all("hash of the model's weights" in log for log in logs), logs
