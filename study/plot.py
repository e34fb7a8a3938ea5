"""Draws a task's final runs, a dot a seed: python study/plot.py RESULTS.csv PICTURE.png"""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"ece": "ECE", "accuracy": "accuracy", "brier": "Brier score"}
SETS = {"test": ("test rows", "#0072b2", -0.14), "shifted": ("out of domain", "#d55e00", 0.14)}


def recipe(row: dict[str, str]) -> str:
    if row["calibration"] != "none":
        return "CATTO, as published"
    if not float(row["sft_weight"]):
        return f"DPO, β {float(row['beta']):g}"
    return "DPO + SFT on the answer" if float(row.get("dpo_weight", 1)) else "SFT alone"


def main(results: str, output: str) -> None:
    lines = Path(results).read_text(encoding="utf-8").splitlines()
    rows = [row for row in csv.DictReader(lines) if row["status"] == "finished"]
    names = sorted(set(map(recipe, rows)), key=lambda name: ("SFT" in name, name))
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), PANELS.items(), strict=True):
        for name, (label, colour, offset) in SETS.items():
            places = [names.index(recipe(row)) + offset for row in rows]
            values = [float(row[f"{name}/{key}"]) for row in rows]
            axes.scatter(values, places, 22, colour, alpha=0.75, lw=0, label=label, zorder=3)
        axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#eeeeee")
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(output, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
