"""A cell's figures from its predictions, and each model's averages over the sets."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from catto_jax.experiments.table.settings import TableSettings
from catto_jax.metrics.small_samples import mean_interval
from catto_jax.predictions.arrays import Predictions, match
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports import expected
from catto_jax.reports.evaluate import Evaluation, evaluate
from catto_jax.reports.model_table import OTHER_PICKS, Result, Row
from catto_jax.reports.summary import Summary

_AVERAGED = ("accuracy", "mean_confidence", "ece", "ece_noise_floor", "brier", "top_brier", "nll")


def measure(path: Path, first: Path | None, options: TableSettings) -> Result:
    """`first` holds the first model's predictions for the same set, if this is another model."""
    rows = read_predictions(str(path), "")
    picks = expected.confidence_at(rows, options.ks)
    found = _evaluate(path, None, options)
    return Result(
        _with_other_picks(_with_means(found, picks, 0, options)),
        _difference(rows, first, options) if first else {},
        expected.even_guessing(rows, options.ks),
        found.reliability or {},
        f"{path.parent.name}/{path.name}",
    )


def with_averages(results: Mapping[str, Mapping[str, Result]], ks: Sequence[int]) -> list[Row]:
    """A measure's average is over the sets on which any model has it, for those that have all."""
    keys = (*_AVERAGED, *OTHER_PICKS, *(f"confidence_at_{k}" for k in ks))
    names, rows = next(iter(results.values())), []
    sets = {
        key: [n for n in names if any(r[n].figures.get(key) is not None for r in results.values())]
        for key in keys
    }
    for model, cells in results.items():
        average = Result(
            _average({name: cell.figures for name, cell in cells.items()}, sets),
            _average({name: cell.difference for name, cell in cells.items()}, sets),
        )
        rows.append(Row(model, cells, average, sets))
    return rows


def _evaluate(path: Path, compare_to: Path | None, options: TableSettings) -> Evaluation:
    bins, resamples, seed = options.bins, options.resamples, options.seed
    return evaluate(path, compare_to=compare_to, bins=bins, resamples=resamples, seed=seed)


def _with_other_picks(summary: Summary) -> Summary:
    """Where answers were sampled, `evaluate` nests the accuracy of other ways to pick one."""
    accuracy, ends = summary.get("accuracy_of", {}), summary.get("accuracy_of_intervals", {})
    keys = {way: key for way in accuracy if (key := f"accuracy_of_{way}") in OTHER_PICKS}
    intervals = {key: ends[way] for way, key in keys.items() if summary["intervals"]}
    flat = {key: accuracy[way] for way, key in keys.items()}
    return summary | flat | {"intervals": summary["intervals"] | intervals}


def _difference(rows: Predictions, first: Path, options: TableSettings) -> Summary:
    """On the questions that both models answered."""
    theirs = read_predictions(str(first), "")
    if not set(rows.ids) & set(theirs.ids):
        return {}
    found = _evaluate(Path(rows.source), first, options)
    own, others = (expected.confidence_at(each, options.ks) for each in match(rows, theirs))
    gains = {key: own[key] - others[key] for key in own if key in others}
    return _with_means(found["difference"] | {"n": found["n"]}, gains, -1, options)


def _with_means(
    summary: Summary, by_row: Mapping[str, np.ndarray], least: float, options: TableSettings
) -> Summary:
    """Also the mean of each of those, whose values lie from `least` to 1."""
    intervals = dict(summary.get("intervals", {}))
    for key, values in by_row.items() if options.resamples else ():
        intervals[key] = mean_interval(values, (least, 1))
    means = {key: float(values.mean()) for key, values in by_row.items()}
    return summary | means | {"intervals": intervals}


def _average(by_set: Mapping[str, Summary], sets: Mapping[str, Sequence[str]]) -> Summary:
    """Each set counts once, whatever its size."""
    average: Summary = {"intervals": {}}
    for key, names in sets.items():
        values: list[Any] = [by_set[name].get(key) for name in names]
        ends = [by_set[name].get("intervals", {}).get(key) for name in names]
        if values and None not in values:
            average[key] = statistics.fmean(values)
        if key in average and None not in ends:
            average["intervals"][key] = _joint_interval(values, ends, biased=key == "ece")
    return average


def _joint_interval(values: list[Any], ends: list[Any], biased: bool) -> list[float]:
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
    mean = statistics.fmean(values)
    return np.clip([mean - below, mean + above], lows.min(), highs.max()).tolist()
