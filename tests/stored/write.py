"""Writes what a release stores into a new folder: PYTHONPATH=tests python tests/stored/write.py NEW

The model is that of `tiny`, which tests make again. All paths in the files are relative.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp

from catto_jax.cli.main import main
from catto_jax.models import litcab
from catto_jax.models.hub import open_files

import surface
import tiny


def catto(command, **flags):
    assert main([command, *tiny.flags(**flags)]) == 0


def write():
    tiny.write_model(Path("model"), "llama3")
    tiny.write_jsonl(Path("questions.jsonl"), tiny.random_questions(12))
    run = {"model": "model", "train_data": "questions.jsonl", "eval_data": "questions.jsonl"}
    run |= {"dtype": "float32", "lora_rank": 1, "learning_rate": 3e-3, "batch_size": 6}
    run |= {"warmup_steps": 0, "lr_scheduler_type": "constant", "cache_dir": "cache"}
    catto("train", **run, max_steps=4, output_dir="longer")
    Path("losses.json").write_text(json.dumps(tiny.logged(Path("longer"))) + "\n")
    catto("sweep", **run, max_steps=2, save_model=False, grid="seed=0", output_dir="sweep")

    catto("score", model="model", data="questions.jsonl", output="predictions.jsonl")
    rows = [{"probs": [n / 20, 1 - n / 20], "label": int(n % 3 > 0)} for n in range(1, 20)]
    tiny.write_jsonl(Path("probs.jsonl"), rows)
    for method in (
        "temperature",
        "vector",
        "matrix",
        "dirichlet",
        "decision",
        "platt",
        "isotonic",
        "histogram",
    ):
        catto(
            "calibrate",
            method=method,
            predictions="probs.jsonl",
            output=f"calibrators/{method}.json",
        )
        catto(
            "apply",
            calibrator=f"calibrators/{method}.json",
            predictions="probs.jsonl",
            output=f"calibrators/{method}.jsonl",
        )

    source = open_files("model")
    layer = litcab.new_layer(source.architecture, 1, 0)
    layer["weight"] = jnp.linspace(-1, 1, tiny.VOCAB)[:, None]
    litcab.FittedLayer(layer, source.name, source.fingerprint).save(litcab.FILE)
    catto("score", model="model", data="questions.jsonl", litcab=".", output="with_litcab.jsonl")
    Path("public.json").write_text(
        _by_line({"flags": surface.recorded(), "names": surface.names()})
    )

    for folder in ("model", "longer", "cache", "sweep/.shards", "sweep/seed=0/tensorboard"):
        shutil.rmtree(folder)
    for pattern in ("*.html", ".lock", "results.*", "summary.csv"):
        for path in Path().rglob(pattern):
            path.unlink()
    for path in [
        path for name in ("run.json", "flags.cfg", "*.txt") for path in Path().rglob(name)
    ]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def _by_line(parts):
    def lines(entries):
        return ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())

    return (
        "{" + ",\n".join(f'"{name}": {{\n{lines(each)}\n}}' for name, each in parts.items()) + "}\n"
    )


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    write()
