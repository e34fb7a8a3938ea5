"""What each release stored still opens, and what it made public is still there."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import surface
import tiny

RUN = "sweep/seed=0"
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def release(request, model, tmp_path, monkeypatch):
    """Makes a copy of a release's files the current folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    shutil.copytree(model(), "model")


def column(name, field):
    return np.concatenate([line[field] for line in tiny.read_jsonl(Path(name))])


def test_a_run_exports_and_resumes_from_its_flag_file(catto, release):
    catto("export", run_dir=RUN, output="exported")
    catto("score", model="exported", data="questions.jsonl", output="now.jsonl", dtype="float32")
    then = column(f"{RUN}/eval/questions/2.jsonl", "logits")
    np.testing.assert_allclose(column("now.jsonl", "logits"), then, atol=1e-4)
    catto("train", flagfile=f"{RUN}/flags.cfg", max_steps=4)
    assert "Resuming after update 2" in catto.log
    assert tiny.logged(Path(RUN)) == pytest.approx(
        json.loads(Path("losses.json").read_text()), abs=1e-4
    )


def test_a_sweep_is_tabled_from_its_outcomes(catto, release):
    last = tiny.logged(Path(RUN))[-1]
    shutil.rmtree(RUN)
    assert catto("sweep", flagfile="sweep/sweep.cfg")["finished"] == 1 and not Path(RUN).exists()
    (row,) = csv.DictReader(Path("sweep/results.csv").read_text().splitlines())
    assert float(row["loss"]) == last


def test_predictions_and_calibrators(catto, release):
    right = [
        np.argmax(x["logits"]) == x["label"] for x in tiny.read_jsonl(Path("predictions.jsonl"))
    ]
    assert catto("evaluate", predictions="predictions.jsonl")["accuracy"] == np.mean(right)
    assert len(calibrators := list(Path("calibrators").glob("*.json"))) >= 8
    for path in calibrators:
        catto("apply", calibrator=path, predictions="probs.jsonl", output="now.jsonl")
        np.testing.assert_allclose(
            column("now.jsonl", "probs"), column(f"{path}l", "probs"), atol=1e-9
        )


def test_a_litcab_layer(catto, release):
    catto(
        "score",
        model="model",
        data="questions.jsonl",
        litcab=".",
        output="now.jsonl",
        dtype="float32",
    )
    then = column("with_litcab.jsonl", "logits")
    np.testing.assert_allclose(column("now.jsonl", "logits"), then, atol=1e-4)
    assert np.abs(then - column("predictions.jsonl", "logits")).max() > 0.01


def test_flags_keep_their_values_and_the_changelog_names_each_new_default(release):
    now = surface.flags()
    for command, flags in json.loads(Path("public.json").read_text())["flags"].items():
        for flag, (default, *values) in flags.items():
            assert now[command][flag][0] == default or f"`--{flag}" in CHANGELOG.read_text(), flag
            assert {*values} <= {*now[command][flag]} or not now[command][flag][1:], flag


def test_names_keep_their_parameters(release):
    now = surface.names()
    for name, parameters in json.loads(Path("public.json").read_text())["names"].items():
        assert now[name][: len(parameters)] == parameters, name
        added = now[name][len(parameters) :]
        assert name.split(".")[1].isupper() or all("=" in each for each in added), name


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_an_earlier_run_keeps_the_first_rows_of_a_ready_made_set(catto, run_flags, file, command):
    """Version 2 read `[:6]` as today's `[ordered][:6]`."""
    rows = [row | {"choices": [*"wxyz"], "subject": "law"} for row in tiny.random_questions(12)]
    source, folder = f"@mmlu:{file(rows)}", run_flags["output_dir"]
    flags = run_flags | {"max_steps": 1} | ({"grid": "seed=0"} if command == "sweep" else {})
    data = {"train_data": f"{source}[ordered][:6]", "eval_data": f"{source}[ordered][6:]"}
    catto(command, **flags | data | {"sft_mean": "responses"})
    for path in folder.rglob("*.json"):
        if path.name in ("run.json", "sweep.json"):
            stored = json.loads(path.read_text().replace("[ordered]", ""))
            version = 2 if path.name == "run.json" else 1
            path.write_text(json.dumps(stored | {"format_version": version}))
    (start,) = folder.rglob("0.jsonl")
    then = start.read_text()
    catto(command, **flags | {name: each.replace("[ordered]", "") for name, each in data.items()})
    assert start.read_text() == then


def test_a_run_of_version_3_keeps_the_weights_of_its_terms(catto, run_flags):
    """They were a list then, and the settings of a launch stood beside the run's."""
    flags = run_flags | {"terms": CHANGELOG.with_name("examples") / "terms.py", "max_steps": 1}
    catto("train", **flags, certainty_weight=2)
    path = flags["output_dir"] / "run.json"
    stored = json.loads(path.read_text())
    settings = {k: v for k, v in stored["options"].items() if not k.startswith("certainty_")}
    settings |= {"term_weights": [["certainty", 2.0]], "num_processes": 1, "peer_timeout": 100}
    path.write_text(json.dumps(stored | {"format_version": 3, "options": settings}))
    assert "--certainty_weight was 2.0" in catto.refusal("train", **flags, certainty_weight=3)
    assert catto("train", **flags | {"max_steps": 2}, certainty_weight=2)["step"] == 2
