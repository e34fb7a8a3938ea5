"""Two runs have one key only if they make the same updates."""

import pytest

from catto_jax.training.job import Job
from catto_jax.training.settings import TrainSettings

import tiny

NO_CALIBRATION = {"calibration": "none"}


@pytest.mark.parametrize(
    ("shared", "change", "matters"),
    [
        ({}, {"beta": 0.2}, True),
        ({}, {"seed": 1}, True),
        ({}, {"adam_beta2": 0.9}, True),
        ({}, {"calibration": "expected"}, True),
        ({}, {"calibration_warmup_steps": 2}, True),
        ({}, {"answer_tokens_only": True}, True),
        ({}, {"train_data": tiny.random_pairs(19)}, True),
        ({"lora_rank": 2, "shuffle": False}, {"seed": 1}, True),
        ({"shuffle": False}, {"seed": 1}, False),
        ({}, {"lora_alpha": 4}, False),
        ({}, {"save_steps": 1}, False),
        ({}, {"train_data": tiny.random_pairs(20)}, False),
        (NO_CALIBRATION, {"calibration_weight": 2}, False),
        (NO_CALIBRATION, {"answer_tokens_only": True}, False),
        ({"calibration_weight": 0}, NO_CALIBRATION, False),
    ],
)
def test_what_changes_the_key(run_flags, shared, change, matters):
    first, second = (Job(TrainSettings(**run_flags | shared | own)) for own in ({}, change))
    assert (first.key != second.key) == matters
    assert not run_flags["output_dir"].exists()
