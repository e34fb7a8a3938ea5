import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import metrics

KEY = jax.random.key(0)


@pytest.mark.parametrize("count", [400, 90_000])
def test_the_interval_of_a_mean_is_two_standard_errors_either_way(count):
    rows = jnp.arange(count) % 2
    low, high = metrics.bootstrap_interval(KEY, jnp.mean, rows)
    assert [0.5 - low, high - 0.5] == pytest.approx([1.96 * 0.5 / count**0.5] * 2, rel=0.12)


def test_columns_are_resampled_together():
    a = jax.random.normal(KEY, (100,))
    ends = metrics.bootstrap_interval(KEY, lambda pair: pair[0].mean() - pair[1].mean(), (a + 1, a))
    assert ends.tolist() == pytest.approx([1, 1], abs=1e-5)


def test_the_noise_floor_of_coin_tosses():
    # The mean distance of a share of n tosses from 1/2 is close to sqrt(1 / (2 pi n)).
    floor = metrics.noise_floor(KEY, confidence=jnp.full(400, 0.5))
    assert floor == pytest.approx((2 * np.pi * 400) ** -0.5, rel=0.07)


@pytest.mark.parametrize(("count", "gap"), [(1000, 0), (1000, 0.02), (1000, 0.15), (40_000, 0.002)])
@pytest.mark.slow
def test_eces_interval_holds_the_true_ece_at_its_rate(count, gap):
    def trial(key):
        a, b, c = jax.random.split(key, 3)
        confidence = jax.random.uniform(a, (count,), minval=0.3)
        rows = {"confidence": confidence, "correct": jax.random.bernoulli(b, confidence - gap)}
        interval = functools.partial(metrics.calibration_error_interval, c, **rows, resamples=100)
        return interval(), interval(baseline=(confidence - gap, rows["correct"]))

    # The baseline is calibrated, so the gap is both the true ECE and the true difference.
    for ends in jax.lax.map(trial, jax.random.split(KEY, 100 if count == 1000 else 20)):
        low, high = ends.T
        assert np.mean((low <= gap) & (gap <= high)) >= 0.9
        assert np.mean(high - low) < 4.5 / count**0.5
