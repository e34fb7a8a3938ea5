"""A sweep's tables and figures, from outcomes that are written out here."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from catto_jax.experiments.sweep.grid import GridRun
from catto_jax.experiments.sweep.outcomes import PENDING
from catto_jax.experiments.sweep.results import Results
from catto_jax.reports import labels, overlays, tables
from catto_jax.runtime.errors import UserError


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


def result_of(*runs):
    """Each run is its swept values and its outcome."""
    named = [GridRun(str(i), swept, None, {}) for i, (swept, _) in enumerate(runs)]
    outcomes = {run.name: each for run, (_, each) in zip(named, runs, strict=True)}
    return Results(named, outcomes, {name: name for name in outcomes}).result(None)


def test_a_sweep_that_its_starting_model_beats_says_so():
    runs = [({"w": w}, outcome(ece)) for w, ece in ((0.0, 0.4), (0.5, 0.3), (2.0, 0.2))]
    (table,) = (result := result_of(*runs)).tables.values()
    assert table.header == ["w", "n", "Skipped", "Accuracy", "ECE"]
    assert table.rows[:3] == [
        ["Starting model", "4", "–", "0.750", "0.100"],
        ["Even guessing", "–", "–", "0.250", "0.000"],
        [tables.Cell("0.0"), "4", "2", "0.500", "0.400"],
    ]
    assert "No setting has a lower ECE than the starting model." in table.note
    ece, accuracy = result.plot("s_w").axes
    levels = [
        {x.get_label(): x.get_ydata()[0] for x in axes.lines if x.get_label()[0] in "SE"}
        for axes in (ece, accuracy)
    ]
    assert levels == [
        {"Starting model": 0.1, "Even guessing": 0},
        {"Starting model": 0.75, "Even guessing": 0.25},
    ]
    assert ece.lines[0].get_xydata().tolist() == [[0, 0.4], [0.5, 0.3], [2, 0.2]]
    assert "No setting" not in result_of(*runs, ({"w": 3.0}, outcome(0.05))).tables["s"].note


def test_each_swept_model_has_its_own_starting_row():
    runs = [
        ({"w": w, "model": model}, outcome(0.2, start + w * 1e-6))
        for model, start in (("org/a", 0.1), ("org/b", 0.3))
        for w in (0, 1)
    ]
    table = result_of(*runs).tables["s"]
    assert [(row[0], row[-1]) for row in table.rows[:4]] == [
        ("Starting model (a)", "0.100"),
        ("Starting model (b)", "0.300"),
        ("Even guessing", "0.000"),
        (tables.Cell("0"), "0.200"),
    ]
    assert "starting model (a)." in table.note and "(b)" not in table.note


def test_seeds_are_pooled_in_reliability_and_averaged_in_curves():
    second = outcome(0.4, counts=(0, 12), accuracy=(0, 1), losses=(3.0, 0.0))
    failed = {"status": "failed", "error": "It diverged."}
    result = result_of(({"seed": 0}, outcome(0.2)), ({"seed": 1}, second), ({"seed": 2}, failed))
    assert "| Trained | 2, 1 failed | 4 | 2 | 0.500 ± 0.000 | 0.300 ± 0.141 |" in result.markdown
    _, trained, _ = result.plot("s_reliability").axes[0].lines
    assert trained.get_xydata().tolist() == [[0.75, 14 / 16]]
    assert result.plot("training").axes[0].lines[0].get_xydata().tolist() == [[1, 2], [2, 0.25]]


def test_a_sweep_in_which_nothing_finished_is_still_tabled():
    result = result_of(({"w": 0}, {"status": "failed", "error": "No."}), ({"w": 1}, PENDING))
    assert "| 0 | 1 failed |\n| 1 | 1 pending |" in result.markdown
    assert result.frame["ece"].isna().all() and result.summary["failed"] == {"0": "No."}
    with pytest.raises(UserError, match="nothing to plot"):
        result.plot()


def test_a_recipe_has_one_colour_in_all_figures_and_nothing_is_clipped():
    runs = [
        ({"calibration_weight": weight, "flagfile": f"a_recipe_with_a_long_name_{n}"}, outcome(0.2))
        for weight in (0.0, 0.5)
        for n in (1, 2)
    ]
    runs[0][1]["context"]["curves"] = {}  # So one figure lacks the first recipe.
    result, colours = result_of(*runs), {}
    for figure in map(result.plot, result.drawings):
        (legend,) = figure.legends
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            colours.setdefault(text.get_text(), set()).add(handle.get_color())
        figure.draw_without_rendering()
        assert (figure.get_tightbbox().min >= 0).all()
        assert (figure.get_tightbbox().max <= figure.get_size_inches()).all()
    own = [found for label, found in colours.items() if label.startswith("λ = ")]
    assert len(result.drawings) == 4 and [*map(len, own)] == [1] * 4 and len(set.union(*own)) == 4


def test_labels_are_short_and_tell_recipes_apart():
    def of(**columns):
        return labels.labels_of(pd.DataFrame(columns))

    assert of(flagfile=["dpo", "sft"], learning_rate=[1e-3, 1e-4]) == ["dpo", "sft"]
    assert of(beta=[0.1, 0.1, 1.0], shuffle=[True, False, True], lora_rank=[2] * 3) == [
        "β = 0.1, shuffle",
        "β = 0.1, no shuffle",
        "β = 1, shuffle",
    ]
    assert of(model=["a/model", "b/model"]) == ["a/model", "b/model"]
    assert of(beta=[0.1, 1.0], margin_scale=[1, 4])[1] == "β = 1, margin scale = 4"
    many = dict(zip("abcd", np.eye(5, dtype=int).tolist(), strict=False))
    assert of(**many) == ["a = 1", "b = 1", "c = 1", "d = 1", "As most others"]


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
    panel = overlays.Panel([overlays.Point("a", value, 0.5) for value in values])
    (axes,) = overlays.against({"ECE": panel}, "w", ["a"]).axes
    drawn = axes.transScale.transform(axes.lines[0].get_xydata())[:, 0]
    assert (drawn - drawn[0]) / np.ptp(drawn) == pytest.approx(places)
    assert ("log scale" in axes.get_xlabel()) == (axes.get_xscale() != "linear")


def test_a_wide_table_is_split_for_the_page_and_loses_no_column():
    header = ["a", "b", *map(str, range(25))]
    parts = [[cell.text for cell in part[0]] for part in tables.Table(header, [], 2).side_by_side()]
    assert all(part[:2] == ["a", "b"] and len(part) <= 12 for part in parts)
    assert [text for part in parts for text in part[2:]] == header[2:]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles(tmp_path, packages):
    rows = [["[λ=0.5 − β]", *[tables.Cell("−0.100", "*0.1 to 5%")] * 12], ["*", *["–"] * 12]]
    text = tables.as_latex({"a_b #1": tables.Table(["$", *"&" * 12], rows, 1, "“~” ±", [1])})
    opening = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (tmp_path / "paper.tex").write_text(f"{opening}\n{text}\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stdout
