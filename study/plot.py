"""Draws docs/study.png from the final runs in study/results, a dot a seed."""

import csv
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

HERE = Path(__file__).parent
TASKS = {"sst5": "SST-5", "snli": "SNLI"}
PANELS = {"ece": "ECE", "accuracy": "accuracy", "brier": "Brier score"}
SETS = {"test": ("test rows", "#0072b2", -0.14), "shifted": ("out of domain", "#d55e00", 0.14)}

Run = dict[str, str]


def recipe(run: Run) -> str:
    if run["calibration"] != "none":
        return "CATTO, as published"
    if int(run.get("rcft_steps", 0)):
        return "DPO, then RCFT"
    if not float(run["sft_weight"]):
        return f"DPO, β {float(run['beta']):g}"
    return "DPO + SFT on the answer" if float(run.get("dpo_weight", 1)) else "SFT alone"


def read(task: str) -> list[Run]:
    lines = (HERE / f"results/{task}.csv").read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(lines))


def draw(axes: Axes, runs: list[Run], key: str) -> None:
    names = sorted(set(map(recipe, runs)), key=lambda name: ("SFT" in name, name))
    for name, (label, colour, offset) in SETS.items():
        places = [names.index(recipe(run)) + offset for run in runs]
        values = [float(run[f"{name}/{key}"]) for run in runs]
        axes.scatter(values, places, 22, colour, alpha=0.75, lw=0, label=label, zorder=3)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")


def main() -> None:
    tasks = {title: read(task) for task, title in TASKS.items()}
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    heights = [len(runs) for runs in tasks.values()]
    grid = figure.subplots(
        len(tasks), len(PANELS), sharex="col", sharey="row", height_ratios=heights
    )
    for row, (task, runs) in zip(grid, tasks.items(), strict=True):
        row[0].set_title(task, loc="left", fontweight="bold")
        for axes, key in zip(row, PANELS, strict=True):
            draw(axes, runs, key)
    for axes, title in zip(grid[-1], PANELS.values(), strict=True):
        axes.set_xlabel(title)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(HERE.parent / "docs/study.png", dpi=130)


if __name__ == "__main__":
    main()
