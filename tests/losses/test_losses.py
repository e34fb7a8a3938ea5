import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import losses


def dpo(chosen, rejected=0.0, ref_chosen=0.0, ref_rejected=0.0, beta=1.0):
    return losses.dpo_loss(
        chosen=chosen,
        rejected=rejected,
        ref_chosen=ref_chosen,
        ref_rejected=ref_rejected,
        beta=beta,
    )


def test_dpo_applies_beta_once():
    # The ratios are 0.8 / 0.1 and 0.1 / 0.2, so the margin is log 16. A quarter of it is log 2,
    # and sigmoid(log 2) = 2/3.
    loss = dpo(*jnp.log(jnp.array([0.8, 0.1, 0.1, 0.2])), beta=0.25)
    assert loss == pytest.approx(math.log(3 / 2))


def test_dpo_stays_finite_at_huge_margins():
    values, slopes = jax.vmap(jax.value_and_grad(dpo))(jnp.array([-1e4, 1e4]))
    assert (values.tolist(), slopes.tolist()) == ([1e4, 0], [-1, 0])


def test_dpo_holds_the_reference_fixed():
    slopes = jax.grad(dpo, argnums=(0, 1, 2, 3))(0.0, 0.0, 0.0, 0.0)
    assert list(map(float, slopes)) == [-0.5, 0.5, 0, 0]


def test_the_surrogate_is_the_sigmoid_of_the_margin():
    z = losses.correctness_surrogate(
        target_prob=jnp.array([1, 0, 0.3]), rival_prob=jnp.array([0, 1, 0.3])
    )
    assert z.tolist() == pytest.approx([math.e / (1 + math.e), 1 / (1 + math.e), 0.5])


def test_the_two_catto_terms():
    given = {"confidence": jnp.array([0.9, 0.2]), "correctness": jnp.array([0.6, 0.6])}
    assert losses.absolute_calibration_loss(**given).tolist() == pytest.approx([0.3, 0.4])
    # 0.6 × 0.1 + 0.4 × 0.9, and 0.6 × 0.8 + 0.4 × 0.2.
    assert losses.expected_calibration_loss(**given).tolist() == pytest.approx([0.42, 0.56])


def test_brier_is_the_squared_distance_to_the_label():
    # (0.5, 0.3, 0.2) with the second class right: 0.25 + 0.49 + 0.04.
    score = losses.brier_loss(target_prob=jnp.array(0.3), sum_squared_probs=jnp.array(0.38))
    assert score == pytest.approx(0.78)


def test_the_pure_rooms_import_little_and_change_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values)\n"
        "import catto_jax.losses, catto_jax.metrics\n"
        "assert dict(jax.config.values) == before\n"
        "assert not {'flax', 'transformers', 'datasets', 'orbax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_kl_alignment_by_hand_with_a_class_that_the_row_lacks():
    logits, reference = jnp.log(jnp.array([[0.25, 0.75, 0], [0.5, 0.5, 0]]))

    def loss(logits, reference):
        return losses.kl_alignment_loss(logits=logits, reference_logits=reference)

    value, (slope, reference_slope) = jax.value_and_grad(loss, (0, 1))(logits + 3, reference)
    assert value == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3), rel=1e-5)
    assert slope.tolist() == pytest.approx([-0.25, 0.25, 0], abs=1e-6)
    assert not reference_slope.any()


def test_rcft_by_hand():
    # p2 = 0.3 and a = 0.5, so tanh(γp) is (3^(2p / 0.15) - 1) / (3^(2p / 0.15) + 1).
    t = np.array([80 / 82, 8 / 10])
    q = np.array([0.5, *(0.5 * (t + 1) / (t.sum() + 2)), 0])
    p, where = jnp.array([0.55, 0.3, 0.15, 0]), jnp.array([True, True, True, False])

    def loss(p, accuracy):
        return losses.rcft_loss(probs=p, bin_accuracy=jnp.array(accuracy), where=where)

    assert loss(p, 0.5) == pytest.approx(np.square(p - q).sum(), rel=1e-4)
    np.testing.assert_allclose(jax.grad(loss)(p, 0.5), 2 * (p - q), atol=1e-6)
    assert loss(p, 1.0) == pytest.approx(0.45**2 + 0.3**2 + 0.15**2)
    assert loss(jnp.array([1.0, 0, 0, 0]), 0.8) == pytest.approx(0.2**2 + 2 * 0.1**2)


def test_terms_stay_finite_where_probabilities_round_away():
    def bce(logps):
        return losses.bce_loss(target_logp=logps[0], rival_logp=logps[1])

    def penalty(logps):
        return losses.kl_penalty(logp=logps[0], ref_logp=logps[1])

    assert bce(jnp.log(jnp.array([0.2, 0.7]))) == pytest.approx(-np.log(0.3), rel=1e-5)
    assert penalty(jnp.log(jnp.array([0.2, 0.4]))) == pytest.approx(1 - np.log(2), rel=1e-5)
    for term in (bce, penalty):
        value, gradient = jax.value_and_grad(term)(jnp.array([-200.0, 0.0]))
        assert np.isfinite(value) and -np.inf < gradient[0] < 0 and np.isfinite(gradient[1])


def test_the_other_preference_losses_by_hand():
    # The ratios to the reference are 3 and 1/3, so with β = 1/2 the scaled margin is ln 3.
    chosen, rejected, ref_chosen, ref_rejected = jnp.log(jnp.array([0.6, 0.1, 0.2, 0.3]))
    policy, ln3 = {"chosen": chosen, "rejected": rejected, "beta": 0.5}, math.log(3)
    pair = policy | {"ref_chosen": ref_chosen, "ref_rejected": ref_rejected}
    assert losses.ipo_loss(**pair) == pytest.approx((2 * ln3 - 1) ** 2)
    assert losses.hinge_loss(**pair) == 0
    assert losses.hinge_loss(**pair | {"beta": 0.25}) == pytest.approx(1 - ln3 / 2)
    assert losses.apo_zero_loss(**pair) == pytest.approx(2 / (1 + math.sqrt(3)))
    wanted = (0.75 * math.log(4 / 3) - 0.25 * math.log(4)) / 0.5
    assert losses.robust_dpo_loss(**pair, label_smoothing=0.25) == pytest.approx(wanted, abs=1e-6)
    # The policy's own ratio is 6; less a margin of ln 2 that is 3 again.
    found = losses.simpo_loss(**policy | {"beta": 1.0}, gamma=math.log(2))
    assert found == pytest.approx(math.log(4 / 3))
