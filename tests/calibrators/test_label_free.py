import numpy as np
import pytest

from catto_jax import calibrators

import simulated


def fitted(method, logits, reference):
    return float(calibrators.fit(method, logits, reference=reference).params["temperature"])


def test_mean_confidence_becomes_the_lower_of_the_two_estimates():
    logits = np.log([[0.9, 0.1]] * 4)
    # Odds of 9 become 3 at a temperature of 2, and 9 ** (1/4) at 4.
    surer = np.log([[0.99, 0.01]] * 3 + [[0.01, 0.99]])
    assert fitted("label_free", logits, surer) == pytest.approx(2, rel=1e-4)
    assert fitted("label_free", logits, logits / 4) == pytest.approx(4, rel=1e-4)


@pytest.mark.parametrize("shared_noise", [0.8, 0.99])
@pytest.mark.parametrize("skill", [0.8, 1.3, 2.0])
def test_it_finds_the_true_temperature_for_related_models_of_equal_skill(skill, shared_noise):
    logits, reference, _ = simulated.pair(skill, skill, shared_noise)
    assert fitted("label_free", logits, reference) == pytest.approx(3, rel=0.03)


def test_a_stronger_reference_does_not_lend_its_confidence():
    logits, reference, labels = simulated.pair(1.0, 2.5, 0.3)
    confidence, correct = simulated.top(logits / fitted("label_free", logits, reference), labels)
    assert simulated.top(reference, labels)[0].mean() > correct.mean() + 0.3
    assert confidence.mean() == pytest.approx(correct.mean(), abs=0.03)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ((1.3, 1.3, 0.6), None),
        ((2.0, 0.4, 0.3), "may be guessing"),
        ((1.3, 1.3, 0.999), "adds little"),
        ((1.3, 2.2, 0.6), "stronger model"),
        ((0.8, 3.0, 0.9), "swapped"),
    ],
)
def test_warnings(settings, named):
    found = calibrators.reference_warnings(*simulated.pair(*settings)[:2])
    assert any(named in warning for warning in found) if named else not found
