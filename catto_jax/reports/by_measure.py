"""Models as a table shows them: for each measure, models by sets with an average."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from catto_jax.reports import overlays
from catto_jax.reports.comparison import Drawing
from catto_jax.reports.expected import EVEN, EVEN_NOTE
from catto_jax.reports.measures import OTHER_PICKS
from catto_jax.reports.tables import ABSENT, Cell, Table, number

_AVERAGED = ("accuracy", "mean_confidence", "ece", "ece_noise_floor", "brier", "top_brier", "nll")
_HEADINGS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "mean_confidence": "Mean confidence",
    "brier": "Brier score",
}
_NOTES = {
    "ece": (
        "Lower is better. The noise floor is the ECE that a perfectly calibrated model would "
        "score on this many questions. ECE is biased upwards, so its interval reaches lower."
    ),
    "brier": "Lower is better. It needs each option's probability, which generated answers lack.",
}
_PICKS_NOTE = (
    "The accuracy of keeping the most confident of {k} sampled answers. With options it is exact, "
    "from their probabilities. For generated answers it is the mean over every {k} of the samples."
)
_COUNTS_NOTE = (
    "The questions that each figure rests on. Skipped ones were too long, and are left out. An "
    "unread reply holds no answer, and counts as wrong. A cut one met the limit on new tokens. "
    "Ungraded ones are left out. One without a confidence counts in accuracy alone."
)
_COUNTED = {"skipped": "skipped", "ungraded": "ungraded", "no_confidence": "without a confidence"}
_ENDS = ("", "_low", "_high")


class ByMeasure:
    """`cells` has a row for each model on each set. `ks` are those of Confidence@k."""

    def __init__(self, cells: pd.DataFrame, baseline: str, ks: Sequence[int]) -> None:
        self._cells, self._baseline, self._ks = cells, baseline, ks
        self._models, self._sets = list(cells["name"].unique()), list(cells["set"].unique())

    def averages(self) -> list[dict[str, Any]]:
        """A row for each model and measure."""
        keys = (*_AVERAGED, *OTHER_PICKS, *(f"confidence_at_{k}" for k in self._ks))
        columns = [name + end for name in ("average", "difference") for end in _ENDS]
        rows = []
        for key in filter(self._averaged, keys):
            both = np.hstack([self._estimates(key, each)[:, -1] for each in ("", "_difference")])
            rows += [
                {"model": model, "measure": key, "sets": ",".join(self._averaged(key))}
                | dict(zip(columns, values, strict=True))
                for model, values in zip(self._models, both.tolist(), strict=True)
            ]
        return sorted(rows, key=lambda row: self._models.index(row["model"]))

    def tables(self, about_sets: str = "") -> dict[str, Table]:
        """`about_sets` says how the sets were asked, where accuracy could be misread without it."""
        notes = _NOTES | {"accuracy": about_sets}
        notes |= {f"confidence_at_{k}": _PICKS_NOTE.format(k=k) for k in self._ks}
        headings = _HEADINGS | {f"confidence_at_{k}": f"Confidence@{k}" for k in self._ks}
        return {
            heading: self._table(key, notes.get(key, ""))
            for key, heading in (headings | OTHER_PICKS).items()
            if self._averaged(key)
        } | {"Questions": self._counts()}

    def note(self) -> str:
        notes = ["Ranges are 95% intervals."] if "accuracy_low" in self._cells else []
        if len(self._models) > 1:
            notes.append("Differences are paired, on the questions that both models answered.")
        return " ".join(notes)

    def drawings(self) -> dict[str, Drawing]:
        panels, found = {}, {}
        for key in filter(self._averaged, ("ece", "accuracy", "brier")):
            points = [
                overlays.Point(model, name, *estimate)
                for model, row in zip(self._models, self._estimates(key), strict=True)
                for name, estimate in zip(self._sets, row, strict=False)
                if not np.isnan(estimate[0])
            ]
            panels[_HEADINGS[key]] = overlays.Panel(points)
        if panels:
            draw = functools.partial(overlays.against, panels, "", self._models)
            found["sets"] = Drawing("Figures", "Each model on each set", draw)
        binned = self._cells.dropna(subset="reliability").groupby("set", sort=False)
        if lines := {
            name: each.set_index("name")["reliability"].to_dict() for name, each in binned
        }:
            draw = functools.partial(overlays.reliability, lines, labels=self._models)
            found["reliability"] = Drawing("Figures", "Reliability", draw, overlays.DOTS)
        return found

    def _pivot(self, column: str) -> pd.DataFrame:
        """Models by sets. A column that no cell has is all NaN."""
        cells = self._cells.reindex(columns=["name", "set", column])
        return cells.pivot(index="name", columns="set", values=column).loc[self._models, self._sets]

    def _averaged(self, key: str) -> list[str]:
        """The sets on which any model has the measure."""
        return list(self._pivot(key).dropna(axis="columns", how="all"))

    def _estimates(self, key: str, suffix: str = "") -> Float[np.ndarray, "models sets+1 3"]:
        """Each value and its ends. The last set is the average, in which each set counts once."""
        found = np.stack([self._pivot(key + suffix + end).to_numpy(float) for end in _ENDS], -1)
        averaged = found[:, np.isin(self._sets, self._averaged(key))]
        average = [
            [own[:, 0].mean(), *joint_interval(own[:, 0], own[:, 1:], biased=key == "ece")]
            for own in averaged
        ]
        return np.concatenate([found, np.array(average)[:, None]], axis=1)

    def _table(self, key: str, note: str) -> Table:
        groups = [self._lines(key, self._models)]
        if key == "ece":
            groups.append(
                self._lines("ece_noise_floor", [f"Noise floor, {m}" for m in self._models])
            )
        groups.append(guesses := self._guesses(key))
        gains = self._lines(key, [f"{m} − {self._baseline}" for m in self._models], "_difference")
        is_paired = self._pivot(f"{key}_difference").notna().any(axis="columns")
        groups.append([line for line, paired in zip(gains, is_paired, strict=True) if paired])

        count = len(self._averaged(key))
        header = ["Model", *map(self._heading, self._sets)]
        header.append(Cell("Average", f"{count} set{'s' if count > 1 else ''}"))
        notes = [note, EVEN_NOTE if guesses and key == "accuracy" else "", *self._caveats(key)]
        return Table.of_groups(header, groups, 1, notes)

    def _heading(self, name: str) -> str | Cell:
        if not (counts := sorted({*self._pivot("n")[name].dropna()})):
            return name
        return Cell(
            name, f"n = {counts[0]:,.0f}" + (f" to {counts[-1]:,.0f}" if counts[1:] else "")
        )

    def _lines(self, key: str, labels: Sequence[str], suffix: str = "") -> list[list[str | Cell]]:
        def cell(estimate: np.ndarray, status: str) -> str | Cell:
            if np.isnan(estimate[0]):
                return status if status == "failed" else ABSENT
            value, *ends = (number(x, signed=bool(suffix)) for x in estimate if not np.isnan(x))
            return Cell(value, " to ".join(ends))

        each = zip(labels, self._estimates(key, suffix), self._pivot("status").values, strict=True)
        return [[label, *map(cell, row, [*statuses, ""])] for label, row, statuses in each]

    def _guesses(self, key: str) -> list[list[str | Cell]]:
        """On the questions of the first model that has the set. ECE's would be 0 throughout."""
        values = self._pivot(f"even_{key}").bfill().iloc[0]
        if key == "ece" or values.isna().all():
            return []
        average = values[self._averaged(key)].mean(skipna=False)
        return [[EVEN, *(ABSENT if np.isnan(x) else number(x) for x in [*values, average])]]

    def _caveats(self, key: str) -> Iterator[str]:
        averaged = self._averaged(key)
        if left_out := [name for name in self._sets if name not in averaged]:
            yield f"The average leaves out {', '.join(left_out)}, where no model has this figure."
        gaps = self._pivot(key)[averaged].isna().any(axis="columns")
        if lacking := ", ".join(gaps.index[gaps]):
            yield f"A model that lacks one of the averaged sets gets no average: {lacking}."
        for name, most in self._pivot("skipped").max().items():
            if most > 0:
                yield f"Up to {most:,.0f} question(s) of {name} were skipped as too long."

    def _counts(self) -> Table:
        def cell(row: Mapping[str, Any]) -> str | Cell:
            if row["status"] == "failed":
                return "failed"
            counts = [f"{row[key]:,.0f} {words}" for key, words in _COUNTED.items() if row.get(key)]
            for fault in filter(row.get, ("unread", "cut")):
                counts.append(f"{row[fault]:,.0f} of {row['replies']:,.0f} replies {fault}")
            return Cell(f"{row['n']:,.0f}", ", ".join(counts), row.get("predictions", ""))

        lines = [
            [model, *(cell(row.dropna()) for _, row in own.iterrows())]
            for model, own in self._cells.groupby("name", sort=False)
        ]
        return Table(["Model", *self._sets], lines, 1, _COUNTS_NOTE)


def joint_interval(
    values: Float[np.ndarray, " n"], ends: Float[np.ndarray, "n 2"], biased: bool
) -> list[float]:
    """Of the mean of independent estimates: their distances to each end add as squares.

    A mean is less lopsided than its parts, so a short side is first brought towards the long one.
    A bias does not average out as noise does, so a biased figure gets the mean of the ends.
    """
    lows, highs = np.transpose(ends)
    if biased:
        return [float(lows.mean()), float(highs.mean())]
    sides, count = np.array([values - lows, highs - values]), len(values)
    evened = (sides + (count - 1) * sides.mean(axis=0)) / count
    below, above = np.linalg.norm(np.maximum(sides, evened), axis=1) / count
    mean = np.mean(values)
    return np.clip([mean - below, mean + above], lows.min(), highs.max()).tolist()
