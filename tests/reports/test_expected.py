import itertools
import math

import numpy as np
import pytest

from catto_jax.data.readers.storage import as_source
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports import measures


def read(rows):
    return read_predictions(as_source(rows, "rows"), "")


def test_even_guessing_over_unequal_numbers_of_options():
    rows = read([{"logits": [9, 0], "label": 0}, {"logits": [0, 1, 2, 3], "label": 3}])
    # Right with 1/2 and 1/4. Brier: 2 (1/2)² = 1/2, and (3/4)² + 3 (1/4)² = 3/4.
    assert measures.even_guessing(rows, [4]) == pytest.approx(
        {"accuracy": 3 / 8, "mean_confidence": 3 / 8, "ece": 0, "brier": 5 / 8}
        | {"nll": math.log(8) / 2, "confidence_at_4": 3 / 8}
    )
    assert measures.even_guessing(read([{"confidence": 0.5, "correct": True}]), [4]) == {}


def test_confidence_at_k_of_options():
    rows = read([{"probs": [0.75, 0.25], "label": 0}, {"probs": [0.5, 0.3, 0.2], "label": 1}])
    found = measures.confidence_at(rows, [1, 2])
    assert found["confidence_at_1"] == pytest.approx([0.75, 0.3])
    # Not the other option twice; and never the first, but not the last twice.
    assert found["confidence_at_2"] == pytest.approx([1 - 0.25**2, 0.5**2 - 0.2**2])


def test_confidence_at_k_of_samples_is_the_mean_over_all_subsets():
    draw, lines = np.random.RandomState(0), [{"confidence": None, "skipped": "too long"}]
    for _ in range(20):
        answers, sure = draw.choice(["a", "b", None], 5), draw.choice([0.2, 0.5, 0.9], 5)
        samples = [
            {"answer": a, "confidence": c, "correct": a == "a"}
            for a, c in zip(answers, sure, strict=True)
        ]
        lines.append({"confidence": 0.5, "correct": True, "samples": samples})

    def pick(samples):
        return max(samples, key=lambda s: -1 if s["answer"] is None else s["confidence"])["correct"]

    found = measures.confidence_at(read(lines), [1, 3, 5, 6])
    assert [*found] == [f"confidence_at_{k}" for k in (1, 3, 5)]
    for k in (1, 3, 5):
        subsets = (itertools.combinations(line["samples"], k) for line in lines[1:])
        wanted = [np.mean([*map(pick, each)]) for each in subsets]
        assert found[f"confidence_at_{k}"] == pytest.approx(wanted)
