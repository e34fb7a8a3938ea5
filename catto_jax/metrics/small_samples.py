"""Intervals for proportions, means and AUROC that also hold on small or one-sided samples.

The bootstrap fails there, since it cannot draw a kind of row that the sample lacks. These work on
NumPy arrays, and do not jit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import gammaincinv, ndtri

Ends = list[float]  # The low end and the high.
Bounds = tuple[float, float]  # The least and the most that one row can give.
Column = Float[np.ndarray, " n"]

TAIL = 0.025  # The chance of missing on each side.
_UNSEEN = 2 / 3  # Of a row. So a kind of row is allowed for until 95% of samples would hold one.


def wilson_interval(share: Any, count: Any, tail: float = TAIL) -> tuple[Any, Any]:
    """Of a proportion (Wilson, 1927).

    With one to three rows of a kind, his bound on their share is too high, and the Poisson bound
    takes its place (Brown, Cai and DasGupta, 2001).
    """

    def least(share: Any) -> Any:
        extra, hits = ndtri(tail) ** 2 / count, share * count
        reach = np.sqrt(extra * (share * (1 - share) + extra / 4))
        wilson = (share + extra / 2 - reach) / (1 + extra)
        poisson = gammaincinv(np.maximum(hits, 1e-9), 2 * tail) / count
        return np.where(hits < 3.5, np.minimum(wilson, poisson).clip(0), wilson)

    return least(share), 1 - least(1 - share)


def mean_interval(values: Column, bounds: Bounds, tail: float = TAIL) -> Ends:
    """Of the mean of values that lie within the bounds.

    Each end is that of the Bayesian bootstrap, with part of a row added at that end's bound. It
    is found from the bootstrap's mean, variance and skew, so nothing is drawn. Values that all lie
    on the bounds are a proportion, and get Wilson's interval.
    """
    least, most = bounds
    if np.isin(values, bounds).all():
        shares = wilson_interval(np.mean(values == most), len(values), tail)
        return rounded(least + (most - least) * np.array(shares))
    return rounded([-_most_mean(-values, -least, tail), _most_mean(values, most, tail)])


def auroc_interval(models: Sequence[tuple[Column, Column]]) -> Ends | None:
    """Of one model's AUROC, or of the first's less the second's. Each is (confidence, correct).

    AUROC is to first order a mean of each row's influence on it (DeLong and others, 1988). The
    unseen row is one of the rarer outcome, ranked as well or as badly as can be.
    """
    fewest = min(min(correct.sum(), (1 - correct).sum()) for _, correct in models)
    if not fewest:
        return None
    values, *others = (_auroc_by_row(*each) for each in models)
    values = values - others[0] if others else values
    auroc, least = float(values.mean()), -1.0 if others else 0.0
    weight = len(values) / (fewest + 1)
    low, high = (auroc + weight * (bound - auroc) for bound in (least, 1))
    ends = mean_interval(values, (low, high))
    return rounded(np.clip(ends, least, 1))


def _auroc_by_row(confidence: Column, correct: Column) -> Column:
    """Values whose mean is the AUROC: it, plus each row's influence on it."""
    _, ties = np.unique(confidence, return_inverse=True)
    right, wrong = (np.bincount(ties, each) / each.sum() for each in (correct, 1 - correct))
    wrong_below, right_above = np.cumsum(wrong) - wrong / 2, 1 - np.cumsum(right) + right / 2
    auroc, accuracy = right @ wrong_below, correct.mean()
    of_right, of_wrong = (wrong_below - auroc) / accuracy, (right_above - auroc) / (1 - accuracy)
    return auroc + np.where(correct, of_right[ties], of_wrong[ties])


def _most_mean(values: Column, bound: float, tail: float) -> float:
    total = len(values) + _UNSEEN
    mean = (values.sum() + _UNSEEN * bound) / total
    centred = values - mean
    second = (np.sum(centred * centred) + _UNSEEN * (bound - mean) ** 2) / total
    third = (np.sum(centred * centred * centred) + _UNSEEN * (bound - mean) ** 3) / total
    if (variance := second / (total + 1)) < 1e-30:
        return float(mean)
    skew = 2 * third / ((total + 1) * (total + 2)) / variance**1.5
    # The quantile of a gamma distribution with that skew, by Wilson and Hilferty's cube.
    step = -ndtri(tail) / 6 - skew / 36
    quantile = 2 * step * (3 + 3 * step * skew + (step * skew) ** 2)
    return float(min(mean + quantile * variance**0.5, max(bound, values.max())))


def rounded(ends: Any) -> Ends:
    """So that the order of the rows cannot show in the last digits."""
    return (np.round(ends, 12) + 0).tolist()
