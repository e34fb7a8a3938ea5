"""The warning that a model is at chance on the rows that a method is fitted to."""

import numpy as np
from jaxtyping import Float, Int

from catto_jax.metrics.small_samples import wilson_interval

_HARDLY_EVER = 0.05  # Where answers are written freely, a guess is all but never right.
_SO = "So the result means little. Use a stronger model, or ask in another way."


def of_choices(picks: Int[np.ndarray, " n"], labels: Int[np.ndarray, " n"]) -> list[str]:
    """Chance is what the same picks score on shuffled labels, so a favourite letter is no skill."""
    if not len(labels):
        return []
    classes = max(picks.max(), labels.max()) + 1
    shares = [np.bincount(each, minlength=classes) / len(labels) for each in (picks, labels)]
    return _against(float(np.mean(picks == labels)), len(labels), float(shares[0] @ shares[1]))


def of_answers(
    correct: Float[np.ndarray, " n"], options: Int[np.ndarray, " n"] | None = None
) -> list[str]:
    """Of graded answers. `options` is how many each question lists, or 0 for an open one."""
    if not len(correct):
        return []
    accuracy = float(np.mean(correct))
    if options is not None and options.any():
        chance = np.where(options, 1 / np.maximum(options, 1), 0)
        return _against(accuracy, len(correct), float(chance.mean()))
    if accuracy >= _HARDLY_EVER:
        return []
    return [f"The model is at chance: right on {accuracy:.0%} of {len(correct):,} rows. {_SO}"]


def _against(accuracy: float, count: int, chance: float) -> list[str]:
    if wilson_interval(accuracy, count)[0] > chance:
        return []
    return [
        f"The model may be at chance: it is right on {accuracy:.0%} of {count:,} rows, which is "
        f"not clearly above the {chance:.0%} of guessing. {_SO}"
    ]
