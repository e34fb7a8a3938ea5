"""What to expect of a guess, and of keeping the surest of k answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from catto_jax import decisions
from catto_jax.predictions.arrays import Predictions
from catto_jax.runtime.doubles import in_double_precision

EVEN = "Even guessing"
EVEN_NOTE = "Even guessing gives every option the same probability; its figures are expectations."

_most_confident_of = jax.jit(decisions.most_confident_of, static_argnums=1)


def even_guessing(predictions: Predictions, ks: Iterable[int]) -> dict[str, float]:
    """The figures of a model that draws an option at random, and says so. None without options."""
    if predictions.form == "confidence":
        return {}
    chance = float(np.mean(1 / predictions.classes))
    figures = {"accuracy": chance, "mean_confidence": chance, "ece": 0.0, "brier": 1 - chance}
    figures["nll"] = float(np.log(predictions.classes).mean())
    return figures | {f"confidence_at_{k}": chance for k in ks}


@in_double_precision()
def confidence_at(
    predictions: Predictions, ks: Iterable[int]
) -> dict[str, Float[np.ndarray, " n"]]:
    """As `confidence_at_K`, each row's chance that the surest of K sampled answers is right.

    With options it is exact. For generated answers it is the mean over every K of the row's
    samples, so it is given only where they are several, at least K, and all graded.
    """
    if predictions.form != "confidence":
        probs, right = np.exp(predictions.log_probs()), predictions.labels
        picks = {k: np.asarray(_most_confident_of(probs, k)) for k in ks}
        return {f"confidence_at_{k}": p[np.arange(len(right)), right] for k, p in picks.items()}
    lines = [row.raw for row in predictions.rows()]
    samples = [lines[number].get("samples", ()) for number in predictions.numbers]
    if any(sample.get("correct") is None for each in samples for sample in each):
        return {}
    return {
        f"confidence_at_{k}": np.array([_chance_of_right_pick(each, k) for each in samples])
        for k in ks
        if k <= min(map(len, samples))
    }


def _chance_of_right_pick(samples: Sequence[Mapping[str, Any]], k: int) -> float:
    """A sample is picked when it is drawn with k - 1 of those that rank below it."""
    ranked = sorted(
        samples, key=lambda s: (s["answer"] is not None, s["confidence"] or 0), reverse=True
    )
    places = enumerate(ranked, 1)
    wins = sum(math.comb(len(ranked) - place, k - 1) for place, each in places if each["correct"])
    return wins / math.comb(len(ranked), k)
