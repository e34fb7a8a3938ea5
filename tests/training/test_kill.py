"""A real process dies by SIGKILL at each kind of moment, and the same command goes on."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import tiny

MOMENTS = [
    ("os.rename", "run.json", []),  # Claiming the folder.
    ("os.rename", r"checkpoints/2\S*tmp\S* \S*checkpoints/2 ", []),  # The first save's last act.
    ("open", r"checkpoints/4\S*tmp", [2]),  # Within a later save.
    ("os.rmdir", "checkpoints/2", None),  # Deleting an old checkpoint.
    ("os.rename", r"/model\b", [6]),  # Exporting.
]


@pytest.mark.slow
def test_a_run_killed_again_and_again_equals_an_unbroken_one(catto, run_flags, tmp_path):
    flags = run_flags | {"max_steps": 6, "save_steps": 2, "save_total_limit": 1}
    flags |= {"lr_scheduler_type": "linear", "warmup_steps": 1}
    flags["eval_data"] = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.random_pairs(5, seed=1))
    run, unbroken = flags["output_dir"], tmp_path / "unbroken"
    wanted = catto("train", **flags | {"output_dir": unbroken})

    for event, pattern, complete in MOMENTS:
        command = [
            sys.executable,
            "-c",
            tiny.KILLED_AT,
            event,
            pattern,
            "train",
            *tiny.flags(**flags),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == -signal.SIGKILL, (event, pattern, done.stderr)
        steps = [int(p.name) for p in (run / "checkpoints").glob("*") if p.name.isdigit()]
        assert complete is None or steps == complete, (event, pattern)
    with (run / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 7, "lo')

    assert catto("train", **flags)["eval"] == wanted["eval"]
    assert tiny.logged(run, "step") == [1, 2, 3, 4, 5, 6]
    assert tiny.logged(run) == tiny.logged(unbroken)
    np.testing.assert_equal(
        *(load_file(r / "model" / "model.safetensors") for r in (run, unbroken))
    )
    assert not list(run.glob(".*partial")) and not list(run.glob("checkpoints/*tmp*"))
