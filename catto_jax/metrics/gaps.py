"""What a sample says of the population's gaps: confidence minus accuracy, bin by bin.

Each gap is weighted by its bin's share of the rows, so ECE is the sum of the gaps' sizes. Each
function returns an estimate of the gaps, and the covariance of its error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from catto_jax.metrics.binned import bin_sums

# The prior on accuracy as a function of confidence, as standard deviations: of its level and its
# slope, of slow bends, of what is particular to one bin, and of the effect of the two models'
# disagreement on a row.
_LEVEL, _SLOPE, _BEND, _ROUGHNESS, _DISAGREEMENT = 1.0, 0.5, 0.05, 0.02, 0.1
_BEND_WIDTH = 0.2  # In confidence.
_ROW_VARIANCE = 0.2  # Of one outcome. It sets how far the gaps are smoothed, not their error.
_ROUGHNESS_MARGIN = 3  # On the rough variance that the rows show, since they show it poorly.


class Binned(NamedTuple):
    """One model's rows; or, along a last axis, two models' on the same questions."""

    confidence: Float[Array, "n ..."]
    correct: Float[Array, "n ..."]
    bin: Int[Array, "n ..."]
    stated: Float[Array, "n ..."]  # What ECE takes as confidence: that, or the bin's middle.


def plain_gaps(rows: Binned, bins: int) -> tuple[Float[Array, " bins"], Float[Array, "bins bins"]]:
    """A bin whose few rows happen to agree is taken to be as noisy as a calibrated one."""
    errors, count = rows.stated - rows.correct, len(rows.bin)
    gaps, seen, expected = (
        bin_sums(values, rows.bin, bins) / count
        for values in (errors, errors**2, rows.confidence * (1 - rows.confidence))
    )
    return gaps, (jnp.diag(jnp.maximum(seen, expected)) - jnp.outer(gaps, gaps)) / count


def smoothed_gaps(
    rows: Binned, sample: Binned, bins: int
) -> tuple[Float[Array, " 2*bins"], Float[Array, "2*bins 2*bins"]]:
    """The gaps of two models, one after the other, with the noise that they share kept shared.

    A row just over a bin's edge in one model and just under it in the other moves its outcome's
    noise between bins, and makes twins look unlike. So each model's outcomes are replaced by a
    Bayesian linear fit to one set of features: the row's bin in each model, and the difference of
    its two confidences. Equal outcomes get equal fits. With more rows the prior fades, and the
    estimate becomes the plain one.

    Args:
        rows: All of them, for the estimate.
        sample: Those, or some drawn at random, for the fit and the covariance.
        bins: Of each model.
    """
    count, size = len(rows.bin), len(sample.bin)
    model = jnp.arange(2 * bins) // bins  # Of each gap.
    scale = jnp.sqrt(jnp.mean(_disagreement(rows) ** 2)) + 1e-12
    member = jax.nn.one_hot(sample.bin, bins).reshape(size, 2 * bins)
    features = jnp.column_stack([member, _disagreement(sample) / scale])
    gram, identity = features.T @ features * (count / size), jnp.eye(2 * bins + 1)
    targets, sizes = _targets(sample), jnp.maximum(member.sum(axis=0), 1)

    def fit(prior: Array) -> tuple[Array, Array]:
        """The part of each bin's sum of targets that is smoothed away, and the residuals."""
        inverse = jnp.linalg.inv(gram @ prior + _ROW_VARIANCE * identity)
        weights = prior @ inverse @ (features.T @ targets) * (count / size)
        return _ROW_VARIANCE * inverse[:-1], (targets - features @ weights)[:, model]

    # What a smooth fit leaves in each bin, beyond its noise, says how rough the prior must be.
    prior = _smooth_prior((member * sample.confidence[:, model]).sum(axis=0) / sizes, model)
    left = member * fit(prior)[1]
    excess = ((left.sum(axis=0) ** 2 - (left**2).sum(axis=0)) / sizes).reshape(2, bins).sum(axis=1)
    rough = _ROUGHNESS**2 + _ROUGHNESS_MARGIN * jnp.maximum(excess, 0)[model] / size
    prior += jnp.diag(jnp.append(rough, _DISAGREEMENT**2))
    removed, residuals = fit(prior)

    def per_bin(values: Array) -> Array:
        """A column of values for each model, summed in that model's bins."""
        return jax.vmap(bin_sums, (1, 1, None))(values, rows.bin, bins).ravel()

    def per_feature(values: Array) -> Array:
        both = jnp.column_stack([values, values])
        return jnp.append(per_bin(both), values @ _disagreement(rows) / scale)

    noise = (removed @ jax.vmap(per_feature, 1, 1)(_targets(rows)))[jnp.arange(2 * bins), model]
    gaps = (per_bin(rows.stated - rows.correct) - noise) / count

    # The error has three parts: the rows' own scatter, what smoothing may have hidden, and the
    # scatter that is missing where fewer rows are wrong than the confidences say.
    leverage = member - features @ removed.T
    errors = (sample.stated - sample.correct)[:, model]
    scatter = member * (errors - residuals) + leverage * residuals
    scatter -= scatter.mean(axis=0, keepdims=True)
    hidden = removed @ gram / count
    likeness = _likeness(rows.correct)
    expected = (sample.confidence * (1 - sample.confidence)).mean(axis=0)
    expected = jnp.maximum(expected, likeness * expected[::-1])[model]
    missing = leverage * jnp.sqrt(jnp.maximum(expected - (residuals**2).mean(axis=0), 0))[None]
    unseen = hidden @ prior @ hidden.T + missing.T @ missing / (size * count)
    shared = jnp.where(model[:, None] == model[None], 1, likeness)
    return gaps, scatter.T @ scatter / (max(size - 3, 1) * count) + unseen * shared


def _disagreement(rows: Binned) -> Float[Array, " n"]:
    return rows.confidence[:, 0] - rows.confidence[:, 1]


def _targets(rows: Binned) -> Float[Array, "n 2"]:
    return rows.confidence.mean(axis=1, keepdims=True) - rows.correct


def _smooth_prior(
    places: Float[Array, " gaps"], model: Int[Array, " gaps"]
) -> Float[Array, "gaps+1 gaps+1"]:
    """The covariance of the features' weights. `places` are the bins' mean confidences."""
    bends = jnp.exp(-0.5 * ((places[:, None] - places[None]) / _BEND_WIDTH) ** 2)
    slopes = jnp.outer(places - 0.5, places - 0.5)
    within = _LEVEL**2 + _SLOPE**2 * slopes + _BEND**2 * bends
    return jnp.pad(jnp.where(model[:, None] == model[None], within, 0), (0, 1))


def _likeness(correct: Float[Array, "n 2"]) -> Float[Array, ""]:
    """1 for two models that are right on the same rows, and 0 for independent ones."""
    differing = jnp.mean(correct[:, 0] != correct[:, 1])
    return jnp.maximum(1 - (differing / (correct.var(axis=0).sum() + 1e-12)) ** 2, 0)
