import os
import random
import re

import pytest

from catto_jax.predictions.stated import find_stated


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Answer: B\nProbability: 85%", 0.85),
        ("**PROBABILITY:** *12.5* %, as I know 3 facts", 0.125),
        ("probability = .4.", 0.4),
        ("Probability: 0,75", 0.75),
        ("My confidence level is about 3/4", 0.75),
        ("Probability: 9 out of 10", 0.9),
        ("Probability: 70", 0.7),
        ("Probability: $60\\%$", 0.6),
        ("Probability: 1 percent", 0.01),
        ("Probability: 1", 1),
        ("__Probability:__ <85>%\n- 1 more", 0.85),
        ("Answer: the probability is 1/6\nProbability: 90%", 0.9),
        ("Probability: 80-90%", None),
        ("Probability: 120%", None),
        ("Probability: -5%", None),
        ("Probability: 1/0", None),
        ("Probability: <0 to 100>%", None),
        ("About 85% of people", None),
    ],
)
def test_what_models_write(text, value):
    found = find_stated(text)
    assert (found and found.value) == pytest.approx(value)


def test_digits_that_were_cut_short_state_nothing():
    assert not find_stated("Probability: 8", cut=True) and find_stated("Probability: 8%", cut=True)
    for end in (" ", ".", " to", " to ", " -", " / ", " out", " out of "):
        assert not find_stated(f"Probability: <0{end}", cut=True), end
    assert find_stated("Probability: 80. That", cut=True).value == 0.8


def test_a_pair_differs_only_in_the_number():
    rng = random.Random(0)
    for _ in range(500):
        n, target = rng.randint(2, 99), rng.random()
        number = rng.choice([f"{n}%", f"{n}", f"0.{n:02}", f"{n}.5 %", f"{n}/200"])
        before = rng.choice(["Answer: 42\nProbability: ", f"{n}% of 7\n**probability:** "])
        after = rng.choice(["", "\nBecause 3 > 2.", f"** and {n}% again"])
        text = before + number + after
        chosen = find_stated(text).replaced(text, target)
        assert find_stated(chosen).value == pytest.approx(target, abs=0.0101)
        assert os.path.commonprefix([chosen, text]).startswith(before) and chosen.endswith(after)
        assert re.sub(r"[\d.]", "", chosen) == re.sub(r"[\d.]", "", text)


def test_a_thought_states_nothing():
    text = "<think>Probability: 10%</think>Answer: B\nProbability: 80%"
    assert find_stated(text).replaced(text, 0.55) == text.replace("80", "55")
    assert find_stated("Probability: 10%</think>B") is None
    assert find_stated("<think>Probability: 10%") is None
