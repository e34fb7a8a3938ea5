"""Runs as a sweep shows them: for each set, each recipe beside the starting model and a guess.

A recipe is the runs that differ only in their seeds.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from catto_jax.reports import labels, overlays
from catto_jax.reports.comparison import Drawing
from catto_jax.reports.expected import EVEN, EVEN_NOTE
from catto_jax.reports.overlays import Bins, Curve, Panel, Point
from catto_jax.reports.sections import term_headings
from catto_jax.reports.tables import Table, number
from catto_jax.runtime.flag_files import as_text

NO_SET = ""  # The `set` of a run that was measured on none.
OF_TRAINING = "train_"  # Opens the name of each loss of a run's last update.

_BASELINES = {"start_": "Starting model", "even_": EVEN}
_PREFERENCE = "rewards/accuracies"
_COUNTS = {
    "pairs": "Pairs",
    "n": "n",
    "skipped": "Skipped",
    "unread": "Replies with no answer",
    "cut": "Replies cut short",
}
_COLUMNS = {
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "ece_noise_floor": "ECE's noise floor",
    "brier": "Brier",
    "scaled_ece": "ECE after scaling",
    "scaled_brier": "Brier after scaling",
    "confidence_at_4": "Confidence@4",
    _PREFERENCE: "Preference accuracy",
    "loss": "Loss",
}
_PLOTTED = (_PREFERENCE, "ece", "accuracy", "brier")
_STATUSES = ["finished", "failed", "pending"]
_ROUNDING = 5e-4  # Of a figure in a table.
_SPREAD_NOTE = "Mean ± sample standard deviation over the seeds that finished."
_PAIRS_NOTE = (
    "This set holds pairs. Accuracy, confidence, ECE and Brier are those of the next-token "
    "predictions on the chosen responses, and n counts their tokens."
)


class BySet:
    """`cells` has a row for each run on each set, and a column for each of the `swept` settings."""

    def __init__(self, cells: pd.DataFrame, swept: Sequence[str]) -> None:
        names = [name for name in swept if name != "seed"]
        cells = cells.assign(recipe=labels.labels_of(cells[names]))
        # A seed that repeats another run would only make the spread look small.
        cells = cells.drop_duplicates(["recipe", "set", "same_as"])
        runs = cells.drop_duplicates("name")
        self._recipes = runs.drop_duplicates("recipe").set_index("recipe")[names].astype(object)
        statuses = pd.crosstab(runs["recipe"], runs["status"])
        self._statuses = statuses.reindex(
            index=self._recipes.index, columns=_STATUSES, fill_value=0
        )
        self._finished = cells[cells["status"] == "finished"].drop(columns=list(swept))
        self._sets = {
            name: self._over_seeds(self._of_set(name)) for name in self._finished["set"].unique()
        } or {NO_SET: (pd.DataFrame(index=self._recipes.index),) * 2}

    def summary(self, measures: pd.DataFrame) -> list[dict[str, Any]]:
        """For each recipe, the means of the runs' `measures`, and their spreads as NAME_sd."""
        runs = self._finished.drop_duplicates("name").set_index("name")[["recipe"]]
        mean, spread = self._over_seeds(runs.join(measures))
        both = mean.join(spread.add_suffix("_sd"))[
            [key + end for key in mean for end in ("", "_sd")]
        ]
        return pd.concat([self._recipes, self._statuses, both], axis="columns").to_dict("records")

    def tables(self) -> dict[str, Table]:
        return {_title(name): self._table(name) for name in self._sets}

    def drawings(self) -> dict[str, Drawing]:
        found, recipes = {}, list(self._recipes.index)
        for name, (mean, _) in self._sets.items():
            settings, title = self._recipes.loc[mean.dropna(how="all").index], _title(name)
            for setting in (each for each in settings if settings[each].nunique() > 1):
                draw = functools.partial(self._against, name, setting)
                found[_stem(name, setting)] = Drawing(title, f"{title}, against {setting}", draw)
            if lines := self._pooled(name, "reliability"):
                starts = self._pooled(name, "start_reliability")
                shared = self._baselines(name, "start_").items()
                before = {label: starts[own[0]] for label, own in shared if own[0] in starts}
                draw = functools.partial(overlays.reliability, {name: lines}, before, recipes)
                note = f"{overlays.DOTS} A setting's seeds are pooled."
                found[_stem(name, "reliability")] = Drawing(title, "Reliability", draw, note)
        if panels := self._curves():
            note = "Each line is a mean over seeds. Terms are shown before their weights."
            draw = functools.partial(overlays.curves, panels, recipes)
            found["training"] = Drawing("Training", "Training curves", draw, note)
        return found

    def _of_set(self, name: str) -> pd.DataFrame:
        """Without a set, the last update's losses take the place of its figures."""
        cells = self._finished[self._finished["set"] == name].dropna(axis="columns", how="all")
        losses = {k: k.removeprefix(OF_TRAINING) for k in cells if k.startswith(OF_TRAINING)}
        return cells.rename(columns=losses) if name == NO_SET else cells.drop(columns=list(losses))

    def _over_seeds(self, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """By recipe: the mean and the sample standard deviation of what all its seeds have."""
        seeds = runs.select_dtypes("number").groupby(runs["recipe"])
        is_whole = seeds.count().eq(seeds.size(), axis="index")
        mean, spread = (each.where(is_whole) for each in (seeds.mean(), seeds.std()))
        return mean.reindex(self._recipes.index), spread.reindex(self._recipes.index)

    def _baselines(self, name: str, prefix: str) -> dict[str, list[str]]:
        """By label, the recipes that share it: all, unless a swept model or wording changes it."""
        mean, _ = self._sets[name]
        figures = mean.filter([prefix + key for key in _COUNTS | _COLUMNS]).dropna(how="all")
        first = {  # To within the rounding that another packing of the rows brings.
            recipe: ((figures - row).abs() > _ROUNDING).any(axis="columns").idxmin()
            for recipe, row in figures.iterrows()
        }
        groups = {one: [r for r in first if first[r] == one] for one in first.values()}
        if len(groups) < 2:
            return {_BASELINES[prefix]: list(first)} if first else {}
        settings = self._recipes.loc[list(first)]
        is_deciding = settings.groupby(pd.Series(first)).nunique().max() == 1
        deciding = settings.loc[list(groups), is_deciding]
        suffices = not (deciding.empty or deciding.duplicated().any())
        told = labels.labels_of(deciding if suffices else settings.loc[list(groups)])
        return {
            f"{_BASELINES[prefix]} ({a})": b for a, b in zip(told, groups.values(), strict=True)
        }

    def _table(self, name: str) -> Table:
        mean, spread = self._sets[name]
        headings = _COUNTS | _COLUMNS | term_headings(mean)
        shown = [key for key in headings if key in mean and mean[key].notna().any()]

        def cells(recipe: str, prefix: str = "") -> Iterator[str]:
            for key in shown:
                value, sd = (each.loc[recipe].get(prefix + key, np.nan) for each in (mean, spread))
                if np.isnan(value) or key in _COUNTS:
                    yield "" if np.isnan(value) else f"{value:,.0f}"
                elif np.isnan(sd) or (prefix and sd < _ROUNDING):
                    yield number(value)
                else:
                    yield f"{number(value)} ± {sd:.3f}"

        names = list(self._recipes) or ["Model"]
        baselines = [
            [label, *[""] * len(names), *cells(own[0], prefix)]
            for prefix in _BASELINES
            for label, own in self._baselines(name, prefix).items()
        ]
        rows = []
        for recipe, counts in self._statuses.iterrows():
            runs = (f"{n} {status}".removesuffix(" finished") for status, n in counts.items() if n)
            values = [as_text(value) for value in self._recipes.loc[recipe]]
            rows.append([*(values or ["Trained"]), ", ".join(runs), *cells(recipe)])
        header = [*names, "Runs", *(headings[key] for key in shown)]
        return Table.of_groups(header, [baselines, rows], len(names) + 1, self._notes(name))

    def _notes(self, name: str) -> Iterator[str]:
        (mean, _), starts = self._sets[name], self._baselines(name, "start_")
        for label, own in starts.items():
            errors = mean.reindex(index=own, columns=["ece", "start_ece"])
            if errors["ece"].min() >= errors["start_ece"].iloc[0]:
                yield f"No setting has a lower ECE than the s{label[1:]}."
        if name != NO_SET and not starts:
            yield "The starting model's figures are unknown, since the runs' folders are gone."
        if "pairs" in mean:
            yield _PAIRS_NOTE
        elif "even_accuracy" in mean:
            yield EVEN_NOTE
        if "scaled_ece" in mean:
            yield "Scaling is by a temperature, fitted for each model on another set."
        yield _SPREAD_NOTE

    def _against(self, name: str, setting: str) -> Figure:
        """A line joins the recipes that differ in nothing else."""
        mean, spread = self._sets[name]
        settings = self._recipes.loc[mean.dropna(how="all").index]
        lines = labels.labels_of(settings.drop(columns=setting))
        headings = {key: _COLUMNS[key] for key in _PLOTTED}
        if name == NO_SET:
            headings = {"loss": "Loss"} | term_headings(mean)
        panels, baselines = {}, {prefix: self._baselines(name, prefix) for prefix in _BASELINES}
        for key in (key for key in headings if key in mean):
            points = []
            for recipe, x, line in zip(settings.index, settings[setting], lines, strict=True):
                if not np.isnan(y := mean[key][recipe]):
                    sd = spread[key][recipe]
                    points.append(Point(recipe, x, y, y - sd, y + sd, line))
            starts, guesses = (
                {k: mean[prefix + key][own[0]] for k, own in found.items() if prefix + key in mean}
                for prefix, found in baselines.items()
            )
            panels[headings[key]] = Panel(points, starts, guesses)
        return overlays.against(panels, labels.axis_name(setting), list(self._recipes.index))

    def _pooled(self, name: str, column: str) -> dict[str, Bins]:
        """By recipe, the reliability bins of all its seeds' rows."""
        cells = self._finished[self._finished["set"] == name].dropna(subset=column)
        pooled: dict[str, Bins] = {}
        for recipe, seeds in cells.groupby("recipe", sort=False)[column]:
            counts = np.array([each["counts"] for each in seeds])
            shares = counts / np.maximum(counts.sum(axis=0), 1)
            means = {k: (shares * [each[k] for each in seeds]).sum(axis=0) for k in seeds.iloc[0]}
            pooled[recipe] = means | {"counts": counts.sum(axis=0)}
        return pooled

    def _curves(self) -> dict[str, dict[str, Curve]]:
        """By heading, then by recipe."""
        runs = self._finished.drop_duplicates("name").dropna(subset="curves")
        headings = {"loss": "Loss"} | term_headings(key for each in runs["curves"] for key in each)
        headings |= {"rewards/margins": "Reward margin", _PREFERENCE: _COLUMNS[_PREFERENCE]}
        by_recipe = runs.groupby("recipe", sort=False)["curves"]
        panels = {
            heading: {
                recipe: _mean_curve([each[key] for each in seeds])
                for recipe, seeds in by_recipe
                if all(key in each for each in seeds)
            }
            for key, heading in headings.items()
        }
        return {heading: lines for heading, lines in panels.items() if lines}


def _mean_curve(seeds: Sequence[Mapping[str, Any]]) -> Curve:
    """At the first seed's updates."""
    steps = seeds[0]["step"]
    values = [np.interp(steps, each["step"], each["value"]) for each in seeds]
    return {"step": steps, "value": np.mean(values, axis=0)}


def _title(name: str) -> str:
    return "The last update" if name == NO_SET else name


def _stem(name: str, kind: str) -> str:
    """Of a figure's file, in which a dot would begin the suffix."""
    return (kind if name == NO_SET else f"{name}_{kind}").replace(".", "_")
