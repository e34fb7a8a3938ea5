import numpy as np
import pytest

from catto_jax import calibrators

import simulated


def fitted(method, logits, reference):
    return float(calibrators.fit(method, logits, reference=reference).params["temperature"])


def test_mean_confidence_becomes_the_estimate_that_is_worked_out_by_hand():
    logits = np.log([[0.9, 0.1]] * 4)
    assert fitted("label_free", logits, logits / 4) == pytest.approx(4, rel=1e-4)
    # They agree on 3/4, and neither is surer where they differ. A reference at 0.8 lies 2/3 of the
    # way from the model's 0.9 to that, so 2/3 of its excess is kept. One at 0.99 keeps none.
    for theirs, accuracy in ((0.7, 0.7), (0.8, 0.75 + 0.05 * 2 / 3), (0.99, 0.75)):
        reference = np.log([[theirs, 1 - theirs]] * 3 + [[1 - theirs, theirs]])
        wanted = np.log(9) / np.log(accuracy / (1 - accuracy))
        assert fitted("label_free", logits, reference) == pytest.approx(wanted, rel=1e-3)


def test_the_model_gets_a_lead_over_a_reference_that_guesses_on_some_rows():
    logits, reference, labels = simulated.pair(1.6, 1.6, 0.7)
    reference[::6] = 0.3 * np.random.RandomState(1).normal(size=reference[::6].shape)
    confidence, correct = simulated.top(logits / fitted("label_free", logits, reference), labels)
    assert simulated.top(reference, labels)[0].mean() + 0.01 < confidence.mean() < correct.mean()


def test_an_option_that_no_row_has_changes_nothing():
    both = simulated.pair(1.6, 1.3, 0.3, count=500)[:2]
    wider = (np.pad(x, ((0, 0), (0, 1)), constant_values=-np.inf) for x in both)
    assert fitted("label_free", *wider) == pytest.approx(fitted("label_free", *both), rel=1e-3)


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
