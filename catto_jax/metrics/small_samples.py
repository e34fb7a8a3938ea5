"""95% intervals where resampling fails: it cannot draw a kind of row that the sample lacks.

These work on NumPy arrays, and do not jit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

Ends = list[float]  # The low end and the high.
Bounds = tuple[float, float]  # The least and the most that a figure can be.

_Z = 1.959963984540054
_FEW = 5  # Rows, below which resampling says too little of their kind.
_ROUNDING = 1e-9


def wilson_interval(share: Any, count: Any) -> tuple[Any, Any]:
    """Of a proportion (Wilson, 1927)."""
    extra = _Z**2 / count
    reach = np.sqrt(extra * (share * (1 - share) + extra / 4))
    return (share + extra / 2 - reach) / (1 + extra), (share + extra / 2 + reach) / (1 + extra)


def unseen_share(count: int) -> float:
    """The largest share of the population that so many rows may well have missed."""
    return float(wilson_interval(0.0, count)[1])


def is_point(ends: Sequence[float]) -> bool:
    return ends[1] - ends[0] < _ROUNDING


def is_nearly_constant(values: Float[np.ndarray, " n"]) -> bool:
    """Whether only a few rows differ from the commonest value."""
    return int(np.sum(np.abs(values - np.median(values)) > _ROUNDING)) < _FEW


def widened(ends: Sequence[float], estimate: float, share: float, bounds: Bounds) -> Ends:
    """Far enough for that share of the population to lie at either bound."""
    low, high = (estimate + share * (bound - estimate) for bound in bounds)
    return [min(ends[0], low), max(ends[1], high)]


def mean_interval(
    resampled: Sequence[float], values: Float[np.ndarray, " n"], bounds: Bounds
) -> Ends:
    """Of the mean of values that lie within the bounds, given its bootstrap interval.

    Values that all lie on the bounds are a proportion, and get Wilson's interval.
    """
    least, most = bounds
    if least == most:
        return [least, most]
    if np.isin(values, bounds).all():
        shares = np.clip(wilson_interval(np.mean(values == most), len(values)), 0, 1)
        return (least + (most - least) * shares).round(12).tolist()
    if is_point(resampled) or is_nearly_constant(values):
        return widened(resampled, float(values.mean()), unseen_share(len(values)), bounds)
    return list(resampled)


def auroc_interval(resampled: Sequence[float], auroc: float, right: int, wrong: int) -> Ends:
    """The bootstrap interval; near 0 or 1, or with few rows, widened to Newcombe's (2006).

    His has the values within z standard errors of the estimate, each by its own standard error.
    """
    inside = resampled[0] > _ROUNDING and resampled[1] < 1 - _ROUNDING
    if inside and not is_point(resampled) and min(right, wrong) >= _FEW:
        return list(resampled)
    from scipy.optimize import brentq  # Slow to import.

    def outside(area: float) -> float:
        others = ((right + wrong) / 2 - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        return (auroc - area) ** 2 - _Z**2 * area * (1 - area) * (1 + others) / (right * wrong)

    middle = min(max(auroc, 1e-12), 1 - 1e-12)
    low, high = (
        brentq(outside, middle, bound) if abs(auroc - bound) > 1e-12 else bound
        for bound in (0.0, 1.0)
    )
    return [float(np.fmin(resampled[0], low)), float(np.fmax(resampled[1], high))]
