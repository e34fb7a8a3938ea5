"""In the simulated pairs the model's logits are three times the true ones, so τ should be 3."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from catto_jax import calibrators

import simulated

COUNT = 2000


def fit(logits, reference, labels, known):
    some = np.where(np.isin(np.arange(len(labels)), known), labels, -1)
    params = calibrators.fit("few_labels", logits, labels=some, reference=reference).params
    return [float(params[f"temperature{end}"]) for end in ("_low", "", "_high")]


@pytest.mark.parametrize("reference_skill", [0.8, 1.3, 1.7])
def test_many_labels_find_the_truth_whatever_the_reference(reference_skill):
    logits, reference, labels = simulated.pair(1.3, reference_skill, 0.5, COUNT)
    low, temperature, high = fit(logits, 2.5 * reference, labels, range(COUNT))
    assert temperature == pytest.approx(3, rel=0.1) and low < temperature < high < 1.25 * low


def test_with_30_labels_it_beats_a_temperature_and_its_interval_holds_the_truth():
    logits, reference, labels = simulated.pair(1.3, 1.3, 0.7, COUNT)
    draws = np.arange(300).reshape(10, 30)
    low, ours, high = np.array([fit(logits, reference, labels, known) for known in draws]).T
    plain = [
        calibrators.fit("temperature", logits[known], labels=labels[known]).params["temperature"]
        for known in draws
    ]
    assert np.abs(np.log(ours / 3)).mean() < np.abs(np.log(np.array(plain) / 3)).mean()
    assert ((low < 3) & (high > 3)).sum() >= 9


@pytest.mark.parametrize(
    ("skill", "shared_noise", "factor", "known"),
    [(0.5, 0.5, 1, 30), (2, 0.5, 0.3, 50), (1.3, 0, 4, 400)],
)
def test_the_interval_covers_whatever_the_reference(skill, shared_noise, factor, known):
    """The exact chance over the count of right answers, on which alone the ends depend."""
    logits, reference, _ = simulated.pair(1.3, skill, shared_noise, 400)
    accuracy, answers = simulated.softmax(logits / 3).max(axis=1).mean(), logits.argmax(axis=1)
    chances = binom.pmf(np.arange(known + 1), known, accuracy)
    covered = 0
    for right in np.flatnonzero(chances > 0.004):
        labels = np.where(np.arange(400) < right, answers, np.argsort(logits)[:, -2])
        low, _, high = fit(logits, factor * reference, labels, range(known))
        covered += chances[right] * (low < 3 < high)
    assert covered > 0.92


def test_the_ends_are_clopper_and_pearsons():
    logits, reference, labels = simulated.pair(1.3, 1.3, 0.7, 400)
    low, _, high = fit(logits, reference, labels, range(30))
    right = int(np.sum(logits.argmax(axis=1)[:30] == labels[:30]))
    found = [simulated.softmax(logits / end).max(axis=1).mean() for end in (high, low)]
    assert found == pytest.approx(tuple(binomtest(right, 30).proportion_ci()), abs=1e-4)


def test_an_option_that_no_row_has_changes_nothing():
    logits, reference, labels = simulated.pair(1.3, 1.3, 0.7, COUNT)
    wider = (np.pad(x, ((0, 0), (0, 1)), constant_values=-np.inf) for x in (logits, reference))
    wanted = fit(logits, reference, labels, range(30))
    assert fit(*wider, labels, range(30)) == pytest.approx(wanted, rel=1e-3)
