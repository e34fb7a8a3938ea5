"""A sweep's settings: the runs that differ only in their seeds, taken together."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from catto_jax.reports.overlays import Bins, Curve, Estimate

Figures = dict[str, Estimate]  # A set's are named `SET/NAME`.


class Setting(NamedTuple):
    flags: dict[str, Any]
    statuses: collections.Counter[str]
    figures: Figures
    start: Figures  # Of the model that the runs began from.
    even: Figures  # Of even guessing.
    reliability: dict[str, Bins]  # By set, with the seeds' rows pooled.
    start_reliability: dict[str, Bins]
    curves: dict[str, Curve]  # By measure: the mean over the seeds.

    def row(self) -> dict[str, Any]:
        counts = {status: self.statuses[status] for status in ("finished", "failed", "pending")}
        figures = {
            name + suffix: value
            for name, both in self.figures.items()
            for suffix, value in zip(("", "_sd"), both, strict=True)
        }
        return self.flags | counts | figures


def over_seeds(flags: dict[str, Any], outcomes: Sequence[Mapping[str, Any]]) -> Setting:
    finished = [each for each in outcomes if each["status"] == "finished"]

    def known(part: str) -> list[Any]:
        return [each["context"][part] for each in finished if each["context"].get(part)]

    return Setting(
        flags,
        collections.Counter(each["status"] for each in outcomes),
        figures=_estimates([each["measures"] for each in finished]),
        start=_estimates(known("start")),
        even=_estimates(known("even")),
        reliability={k: _pooled(v) for k, v in _by_key(known("reliability")).items()},
        start_reliability={k: _pooled(v) for k, v in _by_key(known("start_reliability")).items()},
        curves={k: _mean_curve(v) for k, v in _by_key(known("curves")).items()},
    )


def _by_key(seeds: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The seeds' values, under each key for which all have one."""
    keys = dict.fromkeys(key for each in seeds for key in each)
    values = {key: [each.get(key) for each in seeds] for key in keys}
    return {key: each for key, each in values.items() if None not in each}


def _estimates(seeds: Sequence[Mapping[str, Any]]) -> Figures:
    return {
        name: (statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
        for name, values in _by_key(seeds).items()
    }


def _pooled(seeds: Sequence[Bins]) -> Bins:
    counts = np.array([each["counts"] for each in seeds])
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    means = {k: (shares * [each[k] for each in seeds]).sum(axis=0) for k in seeds[0]}
    return means | {"counts": counts.sum(axis=0)}


def _mean_curve(seeds: Sequence[Curve]) -> Curve:
    """At the first seed's updates."""
    steps = seeds[0]["step"]
    values = [np.interp(steps, each["step"], each["value"]) for each in seeds]
    return {"step": steps, "value": np.mean(values, axis=0)}
