"""The study's committed figures are those of its committed configs, and the manual shows them."""

import json
import re
import runpy
from pathlib import Path

import pytest

from catto_jax.experiments.sweep.earlier import as_begun, outcome_of
from catto_jax.experiments.sweep.grid import runs_of
from catto_jax.experiments.sweep.results import Results

from surface import parse_flags

ROOT = Path(__file__).parents[2]
STAGES = sorted(ROOT.glob("study/results/*/*"))


@pytest.mark.parametrize("folder", STAGES, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_each_run_of_a_stage_is_finished_with_its_flags(folder, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = ("common", folder.parent.name, folder.name)
    if folder.parent.name == "pairs":
        names = ("pairs/common", f"pairs/{folder.name}")
    given = [f"--flagfile=configs/study/{name}.cfg" for name in names]
    runs = as_begun(runs_of(parse_flags("sweep", [*given, f"--output_dir={folder}"])), folder)
    assert [outcome_of(folder, run.name)["flags"] for run in runs] == [run.deciding for run in runs]
    assert len(runs) == len(list(folder.glob("outcomes/*.json")))
    stored = {run.name: outcome_of(folder, run.name) for run in runs}
    result = Results(runs, stored, {name: name for name in stored}).result(None)
    for row in result.frame.itertuples():
        assert row.ece == stored[row.name]["measures"][f"{row.set}/ece"]


def test_the_manuals_tables_are_those_that_the_figures_give():
    redraw = runpy.run_path(str(ROOT / "study/redraw.py"))
    assert redraw["page"]() == (ROOT / "docs/study.md").read_text()
    assert len(redraw["picture"]().axes) == 6


def test_so_are_those_of_the_study_on_pairs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "study")
    redraw = runpy.run_path(str(ROOT / "study/redraw_pairs.py"))
    assert redraw["page"]() == (ROOT / "docs/study_pairs.md").read_text()
    assert len(redraw["picture"]().axes) == 4


def test_the_pairs_are_made_without_a_model_and_share_no_prompt(shared_data, monkeypatch):
    monkeypatch.setattr("catto_jax.score", None)
    monkeypatch.setattr("catto_jax.generate", None)
    prepare = runpy.run_path(str(ROOT / "study/pairs/prepare.py"))
    for name in ("polite", "strong_weak", "ultrafeedback"):
        splits = prepare[name](shared_data)
        trained = {row["prompt"] for k in splits if k.startswith("train") for row in splits[k]}
        held_out = [row["prompt"] for k in splits if not k.startswith("train") for row in splits[k]]
        assert len(set(held_out) - trained) == len(held_out) > 300
    splits = prepare["traces"](shared_data)
    trained = str([row["prompt"][-1]["content"].split("\n")[0] for row in splits["train"]])
    assert len(splits["train"]) > 100 and not any(x["question"] in trained for x in splits["test"])


@pytest.mark.slow
def test_the_methods_tables_are_those_that_their_predictions_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "study")
    pages = runpy.run_path(str(ROOT / "study/methods.py"))["pages"]()
    for path, text in pages.items():
        # An ECE's interval, which is drawn at random, moves a little with the CPU and XLA's flags.
        drawn = re.compile(r"(?<=\()[−+]\d\.\d{3} to [−+]\d\.\d{3}(?=\) \| [−+]\d\.\d{3} \()")
        assert drawn.sub("", path.read_text()) == drawn.sub("", text)
        shown, made = (
            [float(x) for ends in drawn.findall(each) for x in ends.replace("−", "-").split(" to ")]
            for each in (path.read_text(), text)
        )
        assert shown == pytest.approx(made, abs=0.01)
    for folder in [*ROOT.glob("study/predictions/dca_*"), *ROOT.glob("study/predictions/litcab_*")]:
        texts = [path.read_text() for path in folder.iterdir()]
        ids = {tuple(json.loads(line)["id"] for line in text.splitlines()) for text in texts}
        assert len(ids) == 1  # The differences are paired by position.
