"""An editor and a type checker see every keyword."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import catto_jax

import surface

ROOT = Path(__file__).parents[2]
FUNCTIONS = [
    "train",
    "score",
    "generate",
    "estimate",
    "evaluate",
    "calibrate",
    "dca",
    "litcab",
    "compare",
    "decide",
    "sweep",
    "table",
]
OF_A_LAUNCH = {
    "detect_cluster",
    "coordinator_address",
    "num_processes",
    "process_id",
    "peer_timeout",
}

RIGHT = """\
from pathlib import Path

import optax

import catto_jax as catto

rows = [{"question": "2 + 2?", "choices": ["4", "5"], "answer": 0}]
model = catto.load(Path("model"), dtype="float32")
term = catto.Term("sure", lambda pairs: pairs.chosen.mean(pairs.chosen.confidence))
run = catto.train(model, rows, eval_data={"a": rows}, terms=[term], output_dir=Path("run"))
catto.train(model=run.model, train_data="a.csv", columns={"choices": ["a", "b"]}, beta=1)
catto.train("name", rows, optimizer=optax.lion(1e-5), term_settings={"sure_weight": 2})
trainer = catto.Trainer(model, lora_rank=8, learning_rate=optax.linear_schedule(1e-4, 0, 9))
loss: float = trainer.step(rows)["loss"]
lines = catto.score(trainer.model, rows, keep=["subject"])
answers = catto.generate(model, ["Why?"], grade=lambda question, reply: True)
calibrator = catto.calibrate(lines, method="temperature")
catto.evaluate(lines, calibrator=calibrator, acc_at=[50, 80]).plot().savefig("a.pdf")
catto.decide(lines, task_loss="l1", calibrator=calibrator)
catto.compare(model, rows, task="sst5")
catto.dca(model, rows, rows, lora_rank=8).model.save("aligned")
catto.litcab(model, rows, rows, rank=8)
catto.sweep(model, rows, grid={"beta": [0.1, 1]}, eval_data=rows).frame
catto.table({"base": model, "dpo": run.model}, eval_data=rows).frame
"""
WRONG = {
    "catto.train(model, rows, lerning_rate=1e-4)": 'did you mean "learning_rate"',
    'catto.train(model, rows, learning_rate="fast")': 'Argument "learning_rate"',
    "catto.train(model, rows, output_dir=3)": 'Argument "output_dir"',
    "catto.train(model)": 'Missing positional argument "train_data"',
    "catto.Trainer(model, max_steps=3)": 'Unexpected keyword argument "max_steps"',
    "catto.Trainer(model, lora_rank=0.5)": 'Argument "lora_rank"',
    'catto.load("name", d_type="float32")': 'Unexpected keyword argument "d_type"',
    'catto.generate(model, rows, num_samples="4")': 'Argument "num_samples"',
    "catto.score(3, rows)": "Argument 1",
    "catto.evaluate(lines, bin=3)": 'Unexpected keyword argument "bin"',
    "catto.litcab(model, rows, rows, rnak=8)": 'Unexpected keyword argument "rnak"',
    "catto.trian(model, rows)": 'no attribute "trian"',
    "run.modle": 'no attribute "modle"',
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_flag_is_a_keyword_with_its_default_and_its_help(name):
    function, flags = getattr(catto_jax, name), surface.flags()[name]
    parameters = inspect.signature(function).parameters
    for flag in flags.keys() - OF_A_LAUNCH:
        default = parameters[flag].default
        assert default is inspect.Parameter.empty or repr(default) == flags[flag][0]
        assert f"\n    {flag}: " in function.__doc__
    assert all(each.annotation is not each.empty for each in parameters.values())


@pytest.mark.slow
def test_mypy_finds_the_mistakes_in_a_users_script_from_the_wheel_alone(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "catto_jax", source / "catto_jax")
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    (tmp_path / "script.py").write_text(RIGHT + "\n".join(WRONG) + "\n")

    # mypy takes what is on this path for an installed package, which needs its py.typed.
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--ignore-missing-imports", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    errors = dict(re.findall(r"script.py:(\d+): error: (.*)", done.stdout))
    first = RIGHT.count("\n") + 1
    assert list(errors) == [str(first + i) for i in range(len(WRONG))], done.stdout
    for error, wanted in zip(errors.values(), WRONG.values(), strict=True):
        assert wanted in error
