"""Leaves runs half made: PYTHONPATH=tests python tests/stored/write_half_made.py NEW_FOLDER

`unbroken.json` gets each one's command, and what it printed and logged when it was not stopped.
The model is `tiny.write_stater`'s, which tests make again. All paths in the files are relative.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

from catto_jax.cli.main import main
from catto_jax.training.logs import Logs

import tiny

SHARED = {"model": "model", "train_data": "questions.jsonl", "dtype": "float32", "batch_size": 6}
TUNING = SHARED | {"lora_rank": 1, "learning_rate": 0.1, "max_steps": 4}
PAIRS = TUNING | {"train_data": "pairs.jsonl", "calibration": "none", "sft_weight": 1}
DCA = TUNING | {"eval_data": "held_out.jsonl", "max_new_tokens": 6}
# The command, its flags, and the updates after which it is stopped.
CASES = {
    "train": ("train", PAIRS, 2),
    "sweep": ("sweep", PAIRS | {"grid": "seed=0,1,2", "save_model": False}, 6),
    "dca": ("dca", DCA | {"format_steps": 3, "format_learning_rate": 1e-3}, 2),
}


def catto(command, flags, stop_after=0):
    update, made = Logs.update, []

    def counted(self, line):
        made.append(line)
        if len(made) == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        update(self, line)

    with (
        mock.patch.object(Logs, "update", counted),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        main([command, *tiny.flags(**flags)])
    return json.loads(out.getvalue() or "null")


def losses(folder):
    """Of each run in the folder."""
    runs = sorted(path.parent for path in folder.rglob("metrics.jsonl"))
    return {str(run.relative_to(folder)): tiny.logged(run) for run in runs}


def write(cases):
    tiny.write_stater(Path("model"))
    tiny.write_jsonl(Path("questions.jsonl"), tiny.questions(18)[:12])
    tiny.write_jsonl(Path("held_out.jsonl"), tiny.questions(18)[12:])
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.random_pairs(12))
    unbroken = {}
    for name, (command, given, stop_after) in cases.items():
        flags = given | {"output_dir": name}
        unbroken[name] = {"command": command, "flags": flags, "printed": catto(command, flags)}
        unbroken[name]["losses"] = losses(Path(name))
        shutil.rmtree(name)
        catto(command, flags, stop_after)
    text = json.dumps(unbroken, indent=1).replace(f"{Path.cwd()}/", "")
    Path("unbroken.json").write_text(text + "\n")


def tidy():
    for folder in ("model", *Path().rglob("cache"), *Path().rglob("tensorboard")):
        shutil.rmtree(folder)
    for pattern in (".lock", "*.html", "*.csv", "results.*"):
        for path in Path().rglob(pattern):
            path.unlink()
    for pattern in ("run.json", "*.cfg", "*.txt"):
        for path in Path().rglob(pattern):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    write(CASES)
    tidy()
