"""Each model's average over the sets, in which each set counts once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from catto_jax.reports.columns import OTHER_PICKS

_AVERAGED = ("accuracy", "mean_confidence", "ece", "ece_noise_floor", "brier", "top_brier", "nll")
_ENDS = ("", "_low", "_high")


class Averages:
    """`cells` has a row for each model on each set. `ks` are those of Confidence@k.

    Attributes:
        figures: By model, named as a cell's are.
    """

    def __init__(self, cells: pd.DataFrame, ks: Sequence[int]) -> None:
        # Even guessing has an average, whichever model failed on a set.
        guesses = cells.filter(like="even_").groupby(cells["set"]).transform("first")
        self._cells = cells = cells.fillna(guesses)
        keys = (*_AVERAGED, *OTHER_PICKS, *(f"confidence_at_{k}" for k in ks))
        counts = cells.groupby("set", sort=False).count()
        # For each measure, the sets on which any model has it.
        self._sets = {k: list(counts.index[counts[k] > 0]) for k in keys if any(counts.get(k, ()))}
        by_model = {name: self._of_model(own) for name, own in cells.groupby("name", sort=False)}
        self.figures = pd.DataFrame(by_model).T

    def rows(self) -> list[dict[str, Any]]:
        """For each model and measure."""
        return [
            {"model": model, "measure": key, "sets": ",".join(sets)}
            | {f"average{end}": own[key + end] for end in _ENDS}
            | {f"difference{end}": own[f"{key}_difference{end}"] for end in _ENDS}
            for model, own in self.figures.to_dict("index").items()
            for key, sets in self._sets.items()
        ]

    @property
    def measures(self) -> list[str]:
        return list(self._sets)

    def caveats(self, key: str) -> Iterator[str]:
        if absent := [name for name in self._cells["set"].unique() if name not in self._sets[key]]:
            yield f"The average leaves out {', '.join(absent)}, where no model has this figure."
        if lacking := ", ".join(self.figures.index[self.figures[key].isna()]):
            yield f"A model that lacks one of the averaged sets gets no average: {lacking}."
        for name, most in self._cells.groupby("set", sort=False)["skipped"].max().items():
            if most > 0:
                yield f"Up to {most:,.0f} question(s) of {name} were skipped as too long."

    def _of_model(self, cells: pd.DataFrame) -> dict[str, float]:
        figures: dict[str, float] = {}
        for key, sets in self._sets.items():
            for name in (key, f"{key}_difference", f"even_{key}"):
                names = [name + end for end in _ENDS]
                found = cells.set_index("set").reindex(index=sets, columns=names).to_numpy(float)
                ends = joint_interval(found[:, 0], found[:, 1:], biased=key == "ece")
                figures |= zip(names, [found[:, 0].mean(), *ends], strict=True)
        return figures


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
