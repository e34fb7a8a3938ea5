import numpy as np
import pytest

from catto_jax.predictions import chance


def right(count, of):
    return np.arange(of) < count


def test_a_favourite_letter_is_no_skill():
    labels = np.where(right(70, 100), 0, 1)
    assert "70% of guessing" in chance.of_choices(np.zeros(100, int), labels)[0]
    assert chance.of_choices(labels, labels) == []


# Wilson's interval begins at 0.246 for 33 of 100, and at 0.255 for 34.
@pytest.mark.parametrize(("count", "warns"), [(33, True), (34, False)])
def test_accuracy_must_be_clearly_above_a_guess(count, warns):
    assert bool(chance.of_answers(right(count, 100), np.full(100, 4))) == warns


@pytest.mark.parametrize(("count", "warns"), [(2, True), (10, False)])
def test_free_answers_are_at_chance_when_hardly_any_is_right(count, warns):
    assert bool(chance.of_answers(right(count, 100), np.zeros(100, int))) == warns


def test_rows_without_labels_say_nothing():
    assert chance.of_answers(np.array([])) == chance.of_choices(*np.zeros((2, 0), int)) == []
