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
