import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import metrics


def test_the_curve_and_its_two_readings_by_hand():
    confidence, correct = jnp.array([0.5, 0.9, 0.6, 0.8, 0.7]), jnp.array([0, 1, 1, 1, 0])
    risk = metrics.risk_coverage(confidence=confidence, correct=correct)
    assert risk.tolist() == pytest.approx([0, 0, 1 / 3, 1 / 4, 2 / 5])
    assert metrics.accuracy_at_coverage(risk, 0.7) == pytest.approx(2 / 3)  # 3 rows, not 4.
    assert jnp.isnan(metrics.accuracy_at_coverage(risk, 0.1))
    assert metrics.coverage_at_accuracy(risk, 0.7) == pytest.approx(0.8)  # Past the dip.
    assert metrics.coverage_at_accuracy(risk, 0.75) == pytest.approx(0.4)  # Strictly above.


def test_ties_give_the_mean_over_their_orders():
    confidence, correct = np.array([0.9, 0.5, 0.5, 0.5, 0.2, 0.2]), np.array([1, 0, 1, 0, 0, 1])
    orders = [list(o) for o in itertools.permutations(range(6))]
    ranked = [correct[o] for o in orders if (np.diff(confidence[o]) <= 0).all()]
    wanted = 1 - np.mean(np.cumsum(ranked, axis=1) / np.arange(1, 7), axis=0)
    risk = metrics.risk_coverage(confidence=confidence, correct=correct)
    np.testing.assert_allclose(risk, wanted, atol=1e-6)


# On a grid of confidences that are all equally likely: each one's chance of being right.
GRID = np.linspace(0.0005, 0.9995, 1000)
POPULATIONS = {
    "overconfident": (GRID, GRID**0.5),
    "just short everywhere": (GRID, np.full(1000, 0.799)),
    "wrong when surest": (GRID, np.where(GRID > 0.9, 0.3, 0.5 + GRID / 2)),
    "ten tied values": (np.ceil(GRID * 10) / 10, 0.55 + 0.4 * GRID),
}


def trials(population, rows, failure_rate):
    """For 1,000 samples: the population's true accuracy above the threshold, and the coverage."""
    confidence, chance = POPULATIONS[population]
    rng = np.random.RandomState(0)
    drawn = rng.randint(1000, size=(1000, rows))

    def threshold(confidence, correct):
        return metrics.abstention_threshold(
            confidence=confidence, correct=correct, accuracy=0.8, failure_rate=failure_rate
        ).threshold

    found = jax.jit(jax.vmap(threshold))(confidence[drawn], rng.rand(1000, rows) < chance[drawn])
    answered = confidence.astype(np.float32) > np.array(found)[:, None]
    counts = answered.sum(axis=1)
    return np.where(counts, answered @ chance / np.maximum(counts, 1), 1), counts / 1000


@pytest.mark.parametrize("failure_rate", [0.05, 0.2])
@pytest.mark.parametrize("population", POPULATIONS)
def test_the_guarantee_holds_over_a_thousand_trials(population, failure_rate):
    accuracy, _ = trials(population, 1000, failure_rate)
    assert np.mean(accuracy < 0.8) <= failure_rate


def test_the_guarantee_is_not_won_by_answering_nothing():
    # The mean of sqrt(c) above t is 0.8 at t = 0.305, so no threshold can keep more than 0.695.
    _, coverage = trials("overconfident", 1000, 0.05)
    assert 0.5 < coverage.mean() < 0.695


def test_a_few_right_answers_show_nothing():
    found = metrics.abstention_threshold(confidence=GRID[-10:], correct=np.ones(10), accuracy=0.8)
    assert (found.threshold, found.coverage) == (1, 0)
