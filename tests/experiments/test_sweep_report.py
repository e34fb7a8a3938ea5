"""What a sweep shows beside its runs, also in a folder that an earlier release wrote."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny

RUN = Path("sweep/seed=0")


@pytest.fixture
def released(model, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored" / "0.1.0"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    shutil.copytree(model(), "model")


def tabled(catto):
    """As a shard with no run of its own, so that no outcome is written again."""
    catto("sweep", flagfile="sweep/sweep.cfg", num_shards=2, shard_index=1)
    rows = csv.DictReader(Path("sweep/baselines.csv").read_text().splitlines())
    return {row["baseline"]: row for row in rows}, Path("sweep/results.md").read_text()


def test_a_released_sweep_gets_its_baselines_from_the_run_folders(catto, released):
    lines = tiny.read_jsonl(RUN / "eval/questions/0.jsonl")
    accuracy = np.mean([np.argmax(line["logits"]) == line["label"] for line in lines])
    chance = np.mean([1 / len(line["logits"]) for line in lines])
    (RUN / "report.html").write_text("")
    baselines, shown = tabled(catto)
    assert float(baselines["start"]["questions/accuracy"]) == accuracy
    assert float(baselines["even"]["questions/accuracy"]) == pytest.approx(chance)
    assert f"| Starting model | 12 | {accuracy:.3f} |" in shown
    assert f"| Even guessing | – | {chance:.3f} |" in shown
    assert 'href="seed%3D0/report.html"' in Path("sweep/report.html").read_text()

    measures = json.loads(Path("sweep/outcomes/seed=0.json").read_text())["measures"]
    for name in ("results.csv", "summary.csv"):
        (row,) = csv.DictReader(Path("sweep", name).read_text().splitlines())
        assert {key: float(row[key]) for key in measures} == measures


def test_without_them_it_says_what_is_unknown(catto, released):
    shutil.rmtree(RUN)
    baselines, shown = tabled(catto)
    assert not baselines and "starting model's figures are unknown" in shown
    assert "| Trained | 12 | 0.583 |" in shown
    assert "seed%3D0" not in Path("sweep/report.html").read_text()
