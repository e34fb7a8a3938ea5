"""A sweep's tables and figures, from outcomes that are written out here."""

import shutil
import subprocess

import numpy as np
import pytest

from catto_jax.reports import ablation, overlays, tables
from catto_jax.reports.seeds import over_seeds


def outcome(ece, start=0.1, counts=(0, 4), accuracy=(0, 0.5), losses=(1.0, 0.5)):
    bins = {"s": {"counts": counts, "confidence": (0, 0.75), "accuracy": accuracy}}
    return {
        "status": "finished",
        "measures": {"s/n": 4, "s/skipped": 2, "s/ece": ece, "s/accuracy": 0.5},
        "context": {
            "start": {"s/n": 4, "s/ece": start, "s/accuracy": 0.75},
            "even": {"s/ece": 0.0, "s/accuracy": 0.25},
            "reliability": bins,
            "start_reliability": bins,
            "curves": {"loss": {"step": [1, 2], "value": losses}},
        },
    }


def figures(settings, folder, monkeypatch):
    """By the name under which each would be saved."""
    saved = {}
    monkeypatch.setattr(ablation.plots, "save", lambda f, path: saved.update({path.name: f}))
    ablation.sections(settings, folder)
    return saved


def test_a_sweep_that_its_starting_model_beats_says_so(tmp_path, monkeypatch):
    settings = [over_seeds({"w": w}, [outcome(e)]) for w, e in ((0, 0.4), (0.5, 0.3), (2, 0.2))]
    (table,) = ablation.by_set(settings).values()
    assert table.header == ["w", "Runs", "n", "Skipped", "Accuracy", "ECE"]
    assert table.rows[:3] == [
        ["Starting model", "", "4", "", "0.750", "0.100"],
        ["Even guessing", "", "", "", "0.250", "0.000"],
        ["0", "1", "4", "2", "0.500", "0.400"],
    ]
    assert "No setting has a lower ECE than the starting model." in table.note
    ece, accuracy = figures(settings, tmp_path, monkeypatch)["s_w"].axes
    levels = [
        {line.get_label(): line.get_ydata()[0] for line in axes.lines if line.get_label()[0] != "_"}
        for axes in (ece, accuracy)
    ]
    assert levels == [
        {"Starting model": 0.1, "Even guessing": 0},
        {"Starting model": 0.75, "Even guessing": 0.25},
    ]
    assert ece.lines[0].get_xydata().tolist() == [[0, 0.4], [0.5, 0.3], [2, 0.2]]

    settings.append(over_seeds({"w": 3}, [outcome(0.05)]))
    assert "No setting" not in ablation.by_set(settings)["s"].note


def test_each_swept_model_has_its_own_starting_row():
    settings = [
        over_seeds({"model": model, "w": w}, [outcome(0.2, start + w * 1e-6)])
        for model, start in (("a", 0.1), ("b", 0.3))
        for w in (0, 1)
    ]
    table = ablation.by_set(settings)["s"]
    assert [(row[0], row[-1]) for row in table.rows[:4]] == [
        ("Starting model (model=a)", "0.100"),
        ("Starting model (model=b)", "0.300"),
        ("Even guessing", "0.000"),
        ("a", "0.200"),
    ]
    assert "starting model (model=a)." in table.note and "model=b" not in table.note


def test_seeds_are_pooled_in_reliability_and_averaged_in_curves(tmp_path, monkeypatch):
    seeds = [outcome(0.2), outcome(0.2, counts=(0, 12), accuracy=(0, 1), losses=(3.0, 0.0))]
    drawn = figures([over_seeds({}, seeds)], tmp_path, monkeypatch)
    _, trained, _ = drawn["s_reliability"].axes[0].lines
    assert trained.get_xydata().tolist() == [[0.75, 14 / 16]]
    assert drawn["training"].axes[0].lines[0].get_xydata().tolist() == [[1, 2], [2, 0.25]]


@pytest.mark.parametrize(
    ("values", "places"),
    [
        ([0, 0.1, 0.5, 2], [0, 0.05, 0.25, 1]),
        ([1e-6, 1e-5, 1e-2], [0, 0.25, 1]),
        ([0, 0.01, 0.1, 10], [0, 0.25, 0.5, 1]),
        ([-1, 0, 3], [0, 0.25, 1]),
    ],
)
def test_numbers_lie_to_scale(values, places):
    panel = overlays.Panel({"line": dict.fromkeys(values, (0.5, None))}, {}, {})
    (axes,) = overlays.against_flag({"ECE": panel}, "w").axes
    drawn = axes.transScale.transform(axes.lines[0].get_xydata())[:, 0]
    assert (drawn - drawn[0]) / np.ptp(drawn) == pytest.approx(places)
    assert ("log scale" in axes.get_xlabel()) == (axes.get_xscale() != "linear")


def test_a_wide_table_is_split_for_the_page_and_loses_no_column():
    header = ["a", "b", *map(str, range(25))]
    parts = [[cell.text for cell in part[0]] for part in tables.Cells(header, [], 2).side_by_side()]
    assert all(part[:2] == ["a", "b"] and len(part) <= 12 for part in parts)
    assert [text for part in parts for text in part[2:]] == header[2:]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles(tmp_path, packages):
    rows = [["[λ=0.5 − β]", *[tables.Cell("−0.100", "*0.1 to 5%")] * 12], ["*", *["–"] * 12]]
    text = tables.as_latex({"a_b #1": tables.Cells(["$", *"&" * 12], rows, 1, "“~”", [1])}, "±")
    opening = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{text}\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stdout
