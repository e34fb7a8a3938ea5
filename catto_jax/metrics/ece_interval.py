"""Intervals for ECE, and for the difference of two models' ECEs on the same questions."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from catto_jax.metrics.binned import adaptive_bin_index, bin_centres, bin_index, bin_sums
from catto_jax.metrics.gaps import Binned, plain_gaps, smoothed_gaps

_MOST_ROWS = 10_000  # From which a pair's covariance is measured.
_ENOUGH_ROWS = 1000  # From which smoothing no longer keeps noise out of the larger ECE.
_CLEAR = 2.5  # Standard errors from 0, past which a gap's sign is taken as known.
# The weight of a row of a kind that the sample missed, which moves one ECE or a difference by 1.
_UNSEEN, _UNSEEN_IN_PAIR = 1.0, 1 / 3


def calibration_error_interval(
    key: PRNGKeyArray,
    *,
    confidence: Float[Array, " n"],
    correct: Shaped[Array, " n"],
    baseline: tuple[Float[Array, " n"], Shaped[Array, " n"]] | None = None,
    bins: int = 10,
    adaptive: bool = False,
    midpoints: bool = False,
    resamples: int = 1000,
    level: float = 0.95,
) -> Float[Array, " 2"]:
    """An interval for the ECE of the whole population; or for that less a baseline's.

    ECE adds up the sizes of the bins' gaps, so noise in a gap near 0 can only raise it, and
    percentiles of resampled ECEs lie too high. Here the signed gaps' errors are drawn instead,
    `resamples` times. A difference's interval is widened to hold the sample's own.

    `baseline` is another model's confidence and correctness on the same rows.
    """
    own, tail = _binned(confidence, correct, bins, adaptive, midpoints), (1 - level) / 2
    with jax.default_matmul_precision("highest"):
        if baseline is None:
            return _of_one(key, own, bins, resamples, tail)
        other = _binned(*baseline, bins, adaptive, midpoints)
        return _of_pair(key, own, other, bins, resamples, tail)


# The parts are compiled apart, so that each kind of bin shares the costly ones.
@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _binned(
    confidence: Array, correct: Array, bins: int, adaptive: bool, midpoints: bool
) -> Binned:
    confidence = jnp.asarray(confidence, float)
    index = (adaptive_bin_index if adaptive else bin_index)(confidence, bins)
    stated = bin_centres(bins)[index] if midpoints else confidence
    return Binned(confidence, jnp.asarray(correct, float), index, stated)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _of_one(key: PRNGKeyArray, rows: Binned, bins: int, draws: int, tail: float) -> Array:
    for_errors, for_unseen = jax.random.split(key)
    gaps, covariance = plain_gaps(rows, bins)
    errors = _normal(for_errors, covariance, draws)
    unseen = _unseen_share(for_unseen, _UNSEEN, draws, len(rows.bin))
    along = ((gaps[None] + errors) * jnp.where(gaps < 0, -1, 1)[None]).sum(axis=1)
    low, high = jnp.quantile(
        jnp.stack([unseen - _least_ece(gaps, errors), along + unseen]), 1 - tail, axis=1
    )
    return jnp.clip(jnp.stack([-low, high]), 0, 1)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _of_pair(
    key: PRNGKeyArray, own: Binned, other: Binned, bins: int, draws: int, tail: float
) -> Array:
    for_rows, for_errors, for_unseen = jax.random.split(key, 3)
    rows = sample = jax.tree.map(lambda *both: jnp.column_stack(both), own, other)
    if (count := len(own.bin)) > _MOST_ROWS:
        drawn = jax.random.randint(for_rows, (_MOST_ROWS,), 0, count, jnp.int32)
        sample = jax.tree.map(lambda column: column[drawn], rows)
    gaps, covariance = smoothed_gaps(rows, sample, bins)
    gaps, errors = (
        gaps.reshape(2, bins),
        _normal(for_errors, covariance, draws).reshape(-1, 2, bins),
    )
    # A kind of row may also be missing from the sample alone, and then its scatter is.
    unseen = _unseen_share(for_unseen, _UNSEEN_IN_PAIR, draws, (count * len(sample.bin)) ** 0.5)
    shift = own.confidence - other.confidence
    signs = jnp.sign(bin_sums(shift, own.bin, bins) + bin_sums(shift, other.bin, bins))
    high, low = jax.vmap(_most_excess, in_axes=(0, 0, 0, None, None, None))(
        jnp.stack([gaps, gaps[::-1]]),
        jnp.stack([errors, errors[:, ::-1]]),
        jnp.stack([signs, -signs]),
        unseen,
        tail,
        min(count / _ENOUGH_ROWS, 1),
    )
    ece, theirs = (jnp.abs(plain_gaps(each, bins)[0]).sum() for each in (own, other))
    ends = jnp.stack([jnp.minimum(-low, ece - theirs), jnp.maximum(high, ece - theirs)])
    is_same = jnp.all((shift == 0) & (own.correct == other.correct))
    return jnp.where(is_same, 0, jnp.clip(ends, -1, 1))


def _most_excess(
    gaps: Float[Array, "2 bins"],
    errors: Float[Array, "draws 2 bins"],
    shift_signs: Float[Array, " bins"],
    unseen: Float[Array, " draws"],
    tail: float,
    caution: float,
) -> Float[Array, ""]:
    """The most by which the first model's ECE may exceed the second's.

    Noise raises the second's ECE wherever its gaps are near 0, so the plain difference of drawn
    ECEs lies too low. The least of three bounds is free of that:

    - the first ECE minus the least that the second can be;
    - the first ECE minus the second's gaps along signs that owe nothing to the outcomes: those of
      the shift in confidence between the models;
    - the gaps' differences along the first model's signs, which keeps twins close. Where those
      signs are unclear, the worst are the shift's.

    The plain difference has more power to show that the first ECE is the lower, and on few rows
    smoothing leaves it little of that noise. So there it counts for `1 - caution`.
    """
    own, other = jnp.moveaxis(gaps[None] + errors, 1, 0)
    ece = jnp.abs(own).sum(axis=1)
    drawn = [
        ece - jnp.abs(other).sum(axis=1),
        ece - _least_ece(gaps[1], errors[:, 1]),
        ece + other @ shift_signs,
        (jnp.sign(own) * (own - other)).sum(axis=1),
        (own - other) @ shift_signs,
    ]
    # The first two bounds get a third of the tail each, since any of the three may fail.
    ends = jnp.quantile(jnp.stack(drawn) + unseen[None], 1 - tail / jnp.array([1, 3]), axis=1)
    plain, bound = ends[0, 0], jnp.minimum(ends[1, 1:3].min(), ends[0, 3:].max())
    return jnp.where(plain < 0, plain + caution * (bound - plain), bound)


def _least_ece(
    gaps: Float[Array, " bins"], errors: Float[Array, "draws bins"]
) -> Float[Array, " draws"]:
    """Where a gap's sign is unclear, its whole error is taken to have raised the estimate."""
    clear = jnp.abs(gaps) > _CLEAR * errors.std(axis=0)
    changes = jnp.where(clear[None], jnp.sign(gaps)[None] * errors, -jnp.abs(errors))
    return jnp.abs(gaps).sum() + changes.sum(axis=1)


def _normal(
    key: PRNGKeyArray, covariance: Float[Array, "k k"], draws: int
) -> Float[Array, "draws k"]:
    """By the symmetric root, which a singular covariance has too, and rounding hardly moves."""
    variances, axes = jnp.linalg.eigh(covariance)
    root = (axes * jnp.sqrt(jnp.maximum(variances, 0))[None]) @ axes.T
    return jax.random.normal(key, (draws, len(root))) @ root


def _unseen_share(
    key: PRNGKeyArray, weight: float, draws: int, count: float
) -> Float[Array, " draws"]:
    """A gamma variable over the count: the share that the Bayesian bootstrap gives such a row.

    It is drawn as Wilson and Hilferty's cube of a normal one, which compiles far faster.
    """
    root = 1 - 1 / (9 * weight) + jax.random.normal(key, (draws,)) / (3 * weight**0.5)
    return weight * jnp.maximum(root, 0) ** 3 / count
