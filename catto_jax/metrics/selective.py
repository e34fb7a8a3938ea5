"""How well confidence ranks right answers above wrong ones, and when to abstain.

Where confidences are equal, a result is the mean over all orders of those rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

_CANDIDATES = 40  # Thresholds tried, at equal steps of coverage.


class Abstention(NamedTuple):
    """Answer where confidence is strictly above `threshold`. The shares are the sample's."""

    threshold: Float[Array, ""]
    coverage: Float[Array, ""]
    accuracy: Float[Array, ""]


class _Ranking(NamedTuple):
    """The rows from the most confident down. Rows `start` to `end - 1` tie with each row."""

    confidence: Float[Array, " n"]
    right: Float[Array, " n+1"]  # How many of the first k rows are right, from k = 0.
    start: Int[Array, " n"]
    end: Int[Array, " n"]


def auroc(*, confidence: Float[Array, " n"], correct: Shaped[Array, " n"]) -> Float[Array, ""]:
    """The chance that a right answer is more confident than a wrong one. NaN unless both occur."""
    _, right, start, end = _rank(confidence, correct)
    wrong = 1 - jnp.diff(right)
    return jnp.sum(wrong * (right[start] + right[end]) / 2) / (wrong.sum() * right[-1])


def risk_coverage(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"]
) -> Float[Array, " n"]:
    """The error rate of the k most confident rows, for k from 1 to n. Its mean is the AURC."""
    _, right, start, end = _rank(confidence, correct)
    count = jnp.arange(1, len(start) + 1)
    among_ties = (count - start) * (right[end] - right[start]) / (end - start)
    return 1 - (right[start] + among_ties) / count


def prediction_rejection_ratio(
    *, confidence: Float[Array, " n"], correct: Shaped[Array, " n"], most_rejected: float = 0.5
) -> Float[Array, ""]:
    """What rejecting the least confident rows gains in accuracy, over what an oracle's would.

    Accuracy is averaged as up to that share is rejected. A random order gives 0, and the best 1.
    NaN unless both outcomes occur.
    """
    right = jnp.asarray(correct, float)
    own, best = (risk_coverage(confidence=each, correct=correct) for each in (confidence, right))
    fewest = len(right) - int(most_rejected * len(right))
    return jnp.sum(own[-1] - own[fewest:]) / jnp.sum(best[-1] - best[fewest:])


def accuracy_at_coverage(risk: Float[Array, " n"], coverage: float) -> Float[Array, ""]:
    """acc@q, from `risk_coverage`: accuracy on the `floor(q n)` most confident, NaN on none."""
    count = math.floor(coverage * len(risk) + 1e-9)  # 0.29 * 100 is just under 29.
    return 1 - risk[count - 1] if count else jnp.asarray(jnp.nan)


def coverage_at_accuracy(risk: Float[Array, " n"], accuracy: float) -> Float[Array, ""]:
    """cov@p, from `risk_coverage`: the largest share whose accuracy is strictly above `p`."""
    above = 1 - risk > accuracy + 4 * jnp.finfo(risk.dtype).eps
    return jnp.where(above, jnp.arange(1, len(risk) + 1), 0).max() / len(risk)


def abstention_threshold(
    *,
    confidence: Float[Array, " n"],
    correct: Shaped[Array, " n"],
    accuracy: float,
    failure_rate: float = 0.05,
) -> Abstention:
    """The lowest threshold above which accuracy is shown to be at least `accuracy`.

    If the rows are independent draws, then in all but a share `failure_rate` of such samples the
    accuracy above the threshold holds for their whole population. Where no threshold can be shown,
    it is 1 and nothing is answered.

    Each candidate is the confidence at a fixed rank, so the rows strictly above it are themselves
    independent draws from above it. An exact binomial test applies, and the candidates share the
    failure rate equally.
    """
    ranked, right, start, _ = _rank(confidence, correct)
    ranks = np.unique(np.arange(1, _CANDIDATES) * len(ranked) // _CANDIDATES)
    thresholds = jnp.append(ranked[ranks], 0)
    counts = jnp.append(start[ranks], jnp.count_nonzero(ranked))
    hits = right[counts]
    # The chance of at least this many hits, were the accuracy only just the wanted one.
    chance = jax.scipy.special.betainc(jnp.maximum(hits, 1), counts - hits + 1, accuracy)
    shown = (hits > 0) & (chance <= failure_rate / len(thresholds))
    count = jnp.where(shown, counts, 0).max()
    return Abstention(
        jnp.where(shown, thresholds, 1).min(), count / len(ranked), right[count] / count
    )


def _rank(confidence: Array, correct: Array) -> _Ranking:
    negated, hits = jax.lax.sort(
        (-jnp.asarray(confidence, float), jnp.asarray(correct, int)), num_keys=1, is_stable=False
    )
    rank = jnp.arange(len(hits))
    first = jnp.diff(negated, prepend=-jnp.inf) > 0
    return _Ranking(
        confidence=-negated,
        right=jnp.cumulative_sum(hits, include_initial=True).astype(negated.dtype),
        start=jax.lax.cummax(jnp.where(first, rank, 0)),
        end=jax.lax.cummin(jnp.where(jnp.roll(first, -1), rank + 1, len(hits)), reverse=True),
    )
