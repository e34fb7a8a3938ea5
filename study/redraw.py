"""Writes the tables of docs/study.md and draws docs/study.png, from study/results alone."""

import collections
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from catto_jax.reports.plots import COLOURS, plain
from catto_jax.runtime import files

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
TASKS = {"arc": "ARC-Challenge", "mmlu": "MMLU", "sciq": "SciQ"}  # Trained on.
SETS = {"test": "ARC-Challenge", "mmlu": "MMLU"}  # Tested on, after ARC-Challenge.
RECIPES = {
    "dpo_1_7b": "DPO",
    "catto_1_7b": "CATTO, tuned",
    "rcft": "DPO, then RCFT",
    "sft": "SFT alone",
    "recommended_1_7b": "recommended",
}
MEASURES = {
    "accuracy": "accuracy",
    "mean_confidence": "mean confidence",
    "ece": "ECE",
    "vocabulary_ece": "ECE, whole vocabulary",
    "brier": "Brier",
}
START, SCALED = "the starting model", "DPO, then a temperature"

Figures = Mapping[str, float]  # By `SET/MEASURE`.
Rows = dict[str, list[Figures]]  # For each label, the figures of each seed.


class Run(NamedTuple):
    swept: dict[str, str]
    figures: Figures
    start: Figures


def read(task: str, stage: str) -> list[Run]:
    runs = []
    for path in sorted((RESULTS / task / stage / "outcomes").glob("*.json")):
        outcome = files.read_json(path)
        swept = dict(part.split("=") for part in path.stem.split(",") if "=" in part)
        runs.append(Run(swept, outcome["measures"], outcome["context"]["start"]))
    return runs


def by_flags(runs: Iterable[Run]) -> Rows:
    def label(swept: Mapping[str, str]) -> str:
        text = " ".join(f"{flag}={value}" for flag, value in swept.items())
        return "`" + re.sub(r"=true|\.0\b", "", text).replace("study_", "study/") + "`"

    runs = list(runs)
    return {START: [runs[0].start]} | {label(run.swept): [run.figures] for run in runs}


def by_recipe(task: str) -> Rows:
    runs, seeds = read(task, "final_dpo") + read(task, "final"), collections.defaultdict(list)
    for run in runs:
        seeds[RECIPES[run.swept["flagfile"]]].append(run.figures)
    scaled = [
        {key: value for key, value in each.items() if key.endswith("/accuracy")}
        | {key.replace("scaled_", ""): value for key, value in each.items() if "/scaled_" in key}
        for each in seeds["DPO"]
    ]
    first = {START: [runs[0].start], "DPO": seeds["DPO"], SCALED: scaled}
    return first | {label: seeds[label] for label in RECIPES.values()}


def mean(seeds: Sequence[Figures], key: str) -> float:
    return statistics.mean(each[key] for each in seeds)


def cell(seeds: Sequence[Figures], key: str) -> str:
    if key not in seeds[0]:
        return "–"
    spread = f" ± {statistics.stdev(each[key] for each in seeds):.3f}" if seeds[1:] else ""
    return f"{mean(seeds, key):z.3f}{spread}".replace("-", "−")


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * len(header[1:])
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


def table(rows: Rows, name: str, against: str = "") -> str:
    """Of one set. `against` is the row of whose ECE the others' are given as a share."""

    lines, ece = [], f"{name}/ece"
    for label, seeds in rows.items():
        share = [f"{mean(seeds, ece) / mean(rows[against], ece):.0%}"] if against else []
        lines.append([label, *(cell(seeds, f"{name}/{key}") for key in MEASURES), *share])
    return markdown(["", *MEASURES.values(), *["of DPO's ECE"] * bool(against)], lines)


def lambdas(task: str) -> list[Run]:
    return sorted(read(task, "lambda"), key=lambda run: float(run.swept["calibration_weight"]))


def page() -> str:
    final, drift = by_recipe("arc"), by_flags(read("ultrafeedback", "drift"))
    tables = {
        **{
            f"lambda_{task}": table(by_flags(lambdas(task)), "validation", "`calibration_weight=0`")
            for task in TASKS
        },
        **{name: table(final, name, "DPO") for name in ("test", "mmlu")},
        "drift_mmlu": table(drift, "mmlu"),
    }
    return with_tables(DOCS / "study.md", tables)


def with_tables(path: Path, tables: Mapping[str, str]) -> str:
    """The page, with each table that follows a marker such as `<!-- test -->` made anew."""
    text = files.read_text(path)
    return re.sub(r"(<!-- (\w+) -->)\s(?:\|.*\n)*", lambda m: f"{m[1]}\n{tables[m[2]]}", text)


def draw_lambdas(axes: Axes, task: str) -> None:
    runs = lambdas(task)
    weights = [float(run.swept["calibration_weight"]) for run in runs]
    for key, colour in zip(("mean_confidence", "accuracy", "ece"), COLOURS, strict=False):
        values = [run.figures[f"validation/{key}"] for run in runs]
        axes.plot(weights, values, "o-", color=colour, ms=4, label=MEASURES[key])
    axes.set(xlabel="λ", ylim=(0, 1), title=f"CATTO on {TASKS[task]}")
    axes.legend(frameon=False, fontsize="small")


def draw_finals(axes: Axes, rows: Rows, name: str) -> None:
    colours = ["black", COLOURS[1], "grey", *(COLOURS[i] for i in (4, 3, 2, 0))]
    for (label, seeds), colour in zip(rows.items(), colours, strict=True):
        points = [(each[f"{name}/accuracy"], each[f"{name}/mean_confidence"]) for each in seeds]
        axes.scatter(*zip(*points, strict=True), 24, colour, alpha=0.8, lw=0, label=label, zorder=3)
    axes.axline((0, 0), slope=1, color="#bbbbbb", lw=1)
    axes.set(xlabel="accuracy", ylabel="mean confidence", xlim=(0.3, 0.7), ylim=(0.3, 1))
    axes.set_title(f"Test rows of {SETS[name]}")


def draw_tasks(axes: Axes) -> None:
    """A line through the tasks, from the hardest, for the starting model and for each of some λ."""
    tasks = sorted(map(lambdas, TASKS), key=lambda runs: runs[0].start["validation/accuracy"])
    lines = {"start": [runs[0].start for runs in tasks]}
    for weight in ("0.0", "1.0", "2.0"):
        own = (run for runs in tasks for run in runs if run.swept["calibration_weight"] == weight)
        lines[f"λ {weight[0]}"] = [run.figures for run in own]
    for (label, points), colour in zip(lines.items(), ["black", *COLOURS[1:]], strict=False):
        x, y = (
            [each[f"validation/{k}"] for each in points] for k in ("accuracy", "mean_confidence")
        )
        axes.plot(x, y, "o-", color=colour, ms=4, label=label)
    axes.axline((0, 0), slope=1, color="#bbbbbb", lw=1)
    axes.set(xlabel="accuracy", ylabel="mean confidence", xlim=(0.3, 0.85), ylim=(0.3, 1))
    axes.set_title("CATTO across the three tasks")
    axes.legend(frameon=False, fontsize="small", loc="lower right")


def picture() -> Figure:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    upper, (across, *lower) = figure.subplots(2, 3)
    draw_tasks(plain(across))
    for axes, task in zip(upper, TASKS, strict=True):
        draw_lambdas(plain(axes), task)
    for axes, name in zip(lower, SETS, strict=True):
        draw_finals(plain(axes), by_recipe("arc"), name)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right lower", frameon=False)
    return figure


if __name__ == "__main__":
    files.write_text(DOCS / "study.md", page())
    picture().savefig(DOCS / "study.png", dpi=130)
