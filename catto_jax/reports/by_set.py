"""One set of a sweep or a table: each recipe beside the starting model and a guess.

A recipe is the runs that differ only in their seeds. A table's models are each one run.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from catto_jax.reports import columns, labels, overlays
from catto_jax.reports.columns import COUNTS, DISAGREED, PREFERENCE, Row
from catto_jax.reports.overlays import Bins, Panel, Point
from catto_jax.reports.tables import Cell, Table
from catto_jax.runtime.flag_files import as_text

_START, _EVEN = "start_", "even_"  # Each opens the names of a baseline's figures.
_BASELINES = {_START: "Starting model", _EVEN: "Even guessing"}
_MAIN = ("accuracy", "mean_confidence", "ece", "ece_noise_floor", "brier", *columns.SCALED)
_STATUSES = ["finished", "failed", "pending"]
_ROUNDING = 5e-4  # Of a figure in a table.
_EVEN_NOTE = "Even guessing gives every option the same probability; its figures are expectations."
_PICKS_NOTE = (
    "Confidence@k is the accuracy of keeping the most confident of k sampled answers: exact with "
    "options, and for generated answers the mean over every k of the samples."
)


class SetResults:
    """`cells` has each run's `recipe`, `status` and figures. `recipes` has their settings.

    Attributes:
        statuses: By recipe, how many runs have each status.
        figures: By recipe, the mean of what all its finished runs have, and as NAME_sd the sample
            standard deviation.
    """

    def __init__(self, cells: pd.DataFrame, recipes: pd.DataFrame) -> None:
        self._recipes, self._finished = recipes, cells[cells["status"] == "finished"]
        self.statuses = pd.crosstab(cells["recipe"], cells["status"]).reindex(
            index=recipes.index, columns=_STATUSES, fill_value=0
        )
        seeds = self._finished.select_dtypes("number").groupby(self._finished["recipe"])
        is_whole = seeds.count().eq(seeds.size(), axis="index")
        mean, spread = (each.where(is_whole) for each in (seeds.mean(), seeds.std()))
        order = [key + end for key in mean for end in ("", "_sd")]
        self.figures = mean.join(spread.add_suffix("_sd")).reindex(recipes.index)[order]

        known = self.figures.dropna(axis="columns", how="all")
        self._picks = [key for key in known if key.removeprefix("confidence_at_").isdigit()]
        keys = [*(key for key in COUNTS if key in known and known[key].any()), *_MAIN, *self._picks]
        keys += [
            *columns.OTHER_PICKS,
            PREFERENCE,
            DISAGREED,
            "entropy",
            "loss",
            *columns.terms(known),
        ]
        self._keys = [key for key in keys if key in known]

    def table(
        self, notes: Iterable[str] = (), baseline: str = "", links: Mapping[str, str] = {}
    ) -> Table:
        """With the paired differences from any `baseline`. `links` are by recipe."""
        is_counted = (self.statuses != [1, 0, 0]).any(axis=None)  # Else each is one finished run.
        header = [*(list(self._recipes) or ["Model"]), *(["Runs"] if is_counted else [])]
        blanks = [""] * (len(header) - 1)
        baselines = [
            Row([label, *blanks], self._of_baseline(own[0], prefix))
            for prefix in _BASELINES
            for label, own in self._baselines(prefix).items()
        ]
        rows, differences = [], []
        for recipe, counts in self.statuses.iterrows():
            values = [as_text(value) for value in self._recipes.loc[recipe]] or ["Trained"]
            runs = (f"{n} {status}".removesuffix(" finished") for status, n in counts.items() if n)
            first, *others = [*values, ", ".join(runs)] if is_counted else values
            figures = self.figures.loc[recipe].dropna()
            rows.append(Row([Cell(first, link=links.get(recipe, "")), *others], figures))
            if baseline and not (paired := figures.filter(like="_difference")).empty:
                paired = paired.rename(lambda key: key.replace("_difference", ""))
                differences.append(Row([f"{recipe} − {baseline}", *blanks], paired, signed=True))
        notes = [*notes, *self._notes()]
        if differences:
            notes.append("Differences are paired, on the questions that both models answered.")
        return columns.table(header, [baselines, rows, differences], self._keys, notes)

    def varying(self) -> list[str]:
        """The settings in which the measured recipes differ."""
        settings = self._measured()
        return [name for name in settings if settings[name].nunique() > 1]

    def against(self, setting: str, keys: Sequence[str]) -> Figure:
        """A line joins the recipes that differ in nothing else."""
        settings, panels = self._measured(), {}
        lines = labels.labels_of(settings.drop(columns=setting))
        for key in (key for key in keys if key in self._keys):
            points = []
            for recipe, x, line in zip(settings.index, settings[setting], lines, strict=True):
                y, sd = self.figures.loc[recipe, [key, f"{key}_sd"]]
                if not np.isnan(y):
                    points.append(Point(recipe, x, y, y - sd, y + sd, line))
            levels = (self._levels(prefix, key) for prefix in _BASELINES)
            panels[columns.heading(key)] = Panel(points, *levels)
        return overlays.against(panels, labels.axis_name(setting), list(self._recipes.index))

    def reliability(self, column: str = "reliability") -> dict[str, Bins]:
        """By recipe, the bins of all its seeds' rows."""
        pooled: dict[str, Bins] = {}
        for recipe, seeds in self._finished.dropna(subset=column).groupby("recipe", sort=False):
            bins = list(seeds[column])
            counts = np.array([each["counts"] for each in bins])
            shares = counts / np.maximum(counts.sum(axis=0), 1)
            means = {k: (shares * [each[k] for each in bins]).sum(axis=0) for k in bins[0]}
            pooled[recipe] = means | {"counts": counts.sum(axis=0)}
        return pooled

    def start_reliability(self) -> dict[str, Bins]:
        """By the starting model's label."""
        bins, shared = self.reliability("start_reliability"), self._baselines(_START).items()
        return {label: bins[own[0]] for label, own in shared if own[0] in bins}

    def _measured(self) -> pd.DataFrame:
        return self._recipes[self.statuses["finished"] > 0]

    def _baselines(self, prefix: str) -> dict[str, list[str]]:
        """By label, the recipes that share it: all, unless a swept model or wording changes it."""
        figures = self.figures.filter([prefix + key for key in self._keys]).dropna(how="all")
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

    def _of_baseline(self, recipe: str, prefix: str) -> dict[str, float]:
        """Without the spreads that are only rounding."""
        return {
            key.removeprefix(prefix): value
            for key, value in self.figures.loc[recipe].dropna().items()
            if key.startswith(prefix) and not (key.endswith("_sd") and value < _ROUNDING)
        }

    def _levels(self, prefix: str, key: str) -> dict[str, float]:
        found = {k: self._of_baseline(own[0], prefix) for k, own in self._baselines(prefix).items()}
        return {label: figures[key] for label, figures in found.items() if key in figures}

    def _notes(self) -> Iterator[str]:
        for label, own in self._baselines(_START).items():
            errors = self.figures.reindex(index=own, columns=["ece", "start_ece"])
            if errors["ece"].min() >= errors["start_ece"].iloc[0]:
                yield f"No setting has a lower ECE than the s{label[1:]}."
        if self._levels(_EVEN, "accuracy"):
            yield _EVEN_NOTE
        if self._picks:
            yield _PICKS_NOTE
        if self.statuses["finished"].max() > 1:
            yield "Mean ± sample standard deviation over the seeds that finished."
