import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax import calibrators, decisions

import simulated

BELIEFS = np.random.RandomState(0).dirichlet(np.full(6, 0.5), 500)


def test_the_named_losses_give_the_mode_the_median_and_the_class_nearest_the_mean():
    def picks(costs):
        return jax.jit(decisions.mbr)(beliefs=BELIEFS, costs=costs(6)).tolist()

    assert picks(decisions.zero_one_costs) == BELIEFS.argmax(axis=1).tolist()
    assert picks(decisions.l1_costs) == (BELIEFS.cumsum(axis=1) >= 0.5).argmax(axis=1).tolist()
    assert picks(decisions.l2_costs) == np.round(BELIEFS @ np.arange(6)).tolist()


@pytest.mark.parametrize("actions", [3, 9])
def test_any_costs_give_what_brute_force_gives(actions):
    costs = np.random.RandomState(actions).randn(6, actions)
    wanted = [
        min(range(actions), key=lambda a: sum(p * costs[c, a] for c, p in enumerate(belief)))
        for belief in BELIEFS
    ]
    assert decisions.mbr(beliefs=BELIEFS, costs=costs).tolist() == wanted


def test_a_tie_goes_to_the_first_action_however_it_rounds():
    beliefs = jnp.array([[1, 2, 2, 0, 4, 1], [3, 0, 1, 1, 2, 3], [0, 1, 4, 1, 1, 3]]) / 10
    assert decisions.mbr(beliefs=beliefs, costs=decisions.l1_costs(6)).tolist() == [2, 3, 2]


def test_bas_is_the_gain_of_abstaining_well_averaged_over_every_risk():
    gains = np.zeros(2)
    for risk in (np.arange(200) + 0.5) / 200:
        costs = decisions.abstention_costs(risk)
        gains -= (
            np.asarray(costs)[:, decisions.mbr(beliefs=jnp.array([0.3, 0.7]), costs=costs)] / 200
        )
    found = decisions.behavioural_alignment_score(confidence=0.7, correct=jnp.array([0, 1]))
    assert found.tolist() == pytest.approx([0.7 + math.log(0.3), 0.7], abs=1e-6)
    assert found.tolist() == pytest.approx(gains, abs=1e-4)


def distorted(count, seed):
    """Beliefs, the true distributions that they stand for, and labels drawn from those."""
    rng = np.random.RandomState(seed)
    true = rng.randn(count, 4) * 1.2
    labels = (true + rng.gumbel(size=true.shape)).argmax(axis=1)
    return 1.5 * true + [2.5, 0, -1, 0.5], true, labels


@pytest.mark.parametrize("costs", [decisions.zero_one_costs, decisions.l1_costs])
@pytest.mark.slow
def test_tce_is_near_the_truth_and_near_zero_for_calibrated_beliefs(costs):
    beliefs, true, _ = distorted(400_000, 1)
    risks = simulated.softmax(true) @ np.asarray(costs(4))
    acted = (simulated.softmax(beliefs) @ np.asarray(costs(4))).argmin(axis=1)
    truth = np.mean(risks[np.arange(len(risks)), acted] - risks.min(axis=1))

    beliefs, true, labels = distorted(10_000, 2)
    found, none = (
        decisions.task_calibration_error(
            jax.random.key(0), logits=jnp.asarray(each), labels=labels, costs=costs(4), resamples=n
        )
        for each, n in ((beliefs, 60), (true, 0))
    )
    assert found.estimate == pytest.approx(truth, rel=0.1)
    assert 0.7 * truth < found.interval[0] < truth < found.interval[1] < 1.3 * truth
    assert none.estimate < 0.002 < truth / 20


def test_decision_calibration_makes_the_expected_loss_of_a_decision_true():
    (logits, _, labels), (new, _, new_labels) = distorted(5000, 0), distorted(5000, 1)
    stored = calibrators.to_dict(calibrators.fit("decision", logits, labels=labels))
    costs = np.asarray(decisions.l1_costs(4))

    def optimism(beliefs):
        risks = np.asarray(beliefs) @ costs
        return costs[new_labels, risks.argmin(axis=1)].mean() - risks.min(axis=1).mean()

    assert optimism(simulated.softmax(new)) > 0.4
    assert abs(optimism(jnp.exp(calibrators.apply(calibrators.from_dict(stored), new)))) < 0.05


def test_the_most_confident_of_k_draws_against_every_sequence_of_draws():
    probs, wanted = np.array([0.2, 0.5, 0.0, 0.2, 0.1]), np.zeros(5)
    for draws in itertools.product(range(5), repeat=3):
        wanted[max(sorted(draws), key=probs.__getitem__)] += probs[list(draws)].prod()
    np.testing.assert_allclose(decisions.most_confident_of(jnp.array(probs), 3), wanted, atol=1e-6)
