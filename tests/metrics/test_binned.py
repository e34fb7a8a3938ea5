import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import metrics


def ece(confidence, correct):
    return metrics.expected_calibration_error(
        confidence=jnp.array(confidence), correct=jnp.array(correct)
    )


def test_full_confidence_shares_the_last_bin():
    assert ece([0.95, 1.0], [1, 0]) == pytest.approx(0.475)


def test_bins_are_weighted_by_their_counts():
    # Three rows with a gap of 0.85 - 2/3, and one with a gap of 0.75.
    assert ece([0.85, 0.85, 0.85, 0.25], [1, 1, 0, 1]) == pytest.approx((0.55 + 0.75) / 4)


@pytest.mark.parametrize("tenths", [np.arange(11) / 10, np.arange(11) * 0.1])
def test_a_confidence_on_an_edge_goes_to_the_lower_bin(tenths):
    table = metrics.reliability(confidence=tenths, correct=np.ones(11))
    assert table.counts.tolist() == [2] + [1] * 9


def test_ece_jits_and_vmaps():
    both = jax.jit(jax.vmap(ece))(jnp.array([[0.95, 1.0], [0.5, 0.5]]), jnp.array([[1, 0], [1, 0]]))
    assert both.tolist() == pytest.approx([0.475, 0])


def test_midpoints_stand_for_a_bins_confidence():
    rows = {"confidence": jnp.array([0.91, 0.99, 0.21]), "correct": jnp.array([1, 0, 0])}
    assert metrics.expected_calibration_error(**rows, midpoints=True) == pytest.approx(
        (2 * 0.45 + 0.25) / 3
    )


def test_equal_confidences_share_an_adaptive_bin_in_any_order():
    confidence, correct = np.array([0.6] * 4 + [0.9] * 2), np.array([1, 1, 0, 0, 1, 1])
    for seed in range(5):
        order = np.random.RandomState(seed).permutation(6)
        found = metrics.adaptive_calibration_error(
            confidence=confidence[order], correct=correct[order], bins=3
        )
        assert found == pytest.approx((4 * 0.1 + 2 * 0.1) / 6)


def test_a_class_that_a_row_lacks_does_not_count():
    probs = jnp.array([[0.75, 0.25, 0], [0.15, 0.35, 0.5]])
    found = metrics.classwise_calibration_error(
        probs=probs, labels=jnp.array([0, 2]), where=probs > 0
    )
    assert found == pytest.approx((0.25 + 0.25 + 0.15 + 0.35 + 0.5) / 5)


def test_float32_sums_of_many_rows_do_not_drift():
    assert ece(np.full(10**6, 0.93), np.ones(10**6)) == pytest.approx(0.07, abs=1e-5)
