"""A few of the simulations of benchmarks/intervals.py, with few trials."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

from catto_jax import metrics
from catto_jax.experiments.table.averages import joint_interval
from catto_jax.metrics import small_samples

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("intervals")


def population(simulation, name):
    return simulation.POPULATIONS[name](np.random.default_rng(1))


@pytest.mark.parametrize(
    "name",
    ["sure, with rare large losses", "other answers, few wrong", "a tenth of the rows differ"],
)
def test_every_interval_covers_on_fifty_rows(simulation, name):
    errors = simulation.evaluate_errors(population(simulation, name), rows=50, trials=100)
    shares = {figure: simulation.coverage(each) for figure, each in errors.items()}
    assert len(shares) == 24
    # Of 100 trials at 95%, fewer than 89 cover once in 230 times.
    assert {figure: share for figure, share in shares.items() if share < 0.89} == {}


@pytest.mark.parametrize(
    "name", ["calibrated, noise of 0.02 on the logits", "overconfident, temperature 1.05"]
)
def test_near_twins_have_a_narrow_interval_for_their_difference_in_ece(simulation, name):
    errors = simulation.evaluate_errors(population(simulation, name), rows=400, trials=20)
    assert simulation.width(errors["ece, difference"]) < 0.03
    assert simulation.coverage(errors["ece, difference"]) >= 0.9


def test_a_difference_in_ece_is_found_on_150_rows(simulation):
    assert simulation.power(population(simulation, "ECE 0.23 and 0.10"), 150, trials=30) >= 0.8


@pytest.mark.slow
def test_noise_in_calibrated_bins_is_not_taken_for_a_difference(simulation):
    pair = population(simulation, "one bad bin, shared answers")
    errors = simulation.evaluate_errors(pair, rows=2000, trials=60)
    assert simulation.coverage(errors["ece, difference"]) >= 0.9


@pytest.mark.slow
def test_tces_interval_covers_on_fifty_rows(simulation):
    assert simulation.coverage(simulation.tce_errors("biased", rows=50, trials=30)) >= 0.85


def test_in_float32_many_rows_give_the_plain_difference():
    random = np.random.default_rng(0)
    chance = random.uniform(0.3, 0.7, 200_000)
    correct = random.random(len(chance)) < chance
    ends = metrics.calibration_error_interval(
        jax.random.key(0),
        confidence=chance + 0.25,
        correct=correct,
        baseline=(chance + 0.1, correct),
    )
    # Both are overconfident in every bin, so the outcomes cancel.
    assert ends.tolist() == pytest.approx([0.15, 0.15], abs=1e-3)


def test_a_tables_average_of_high_accuracies_is_covered():
    hits = np.random.default_rng(0).binomial(400, 0.99, (2000, 5)) / 400
    ends = np.stack(small_samples.wilson_interval(hits, 400), axis=-1)
    low, high = np.transpose([joint_interval(a, b, False) for a, b in zip(hits, ends, strict=True)])
    assert np.mean((low <= 0.99) & (high >= 0.99)) >= 0.95
