import pytest

from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.settings import TrainSettings

import tiny


@pytest.mark.parametrize(
    ("kind", "warmup", "rates"),
    [
        ("linear", 2, [0, 1 / 2, 1, 2 / 3, 1 / 3]),
        ("cosine", 2, [0, 1 / 2, 1, 3 / 4, 1 / 4]),
        ("constant", 0, [1, 1, 1, 1, 1]),
        ("linear", 10, [0, 0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_the_rate_of_each_update(kind, warmup, rates):
    names = {"model": "m", "train_data": "d", "output_dir": "o"}
    options = TrainSettings(
        **names, learning_rate=1.0, lr_scheduler_type=kind, warmup_steps=warmup, max_steps=5
    )
    assert [schedule_of(options).learning_rate(step) for step in range(1, 6)] == pytest.approx(
        rates
    )


def test_lambda_has_its_own_schedule_and_rcft_starts_the_rate_again():
    how = {"calibration_warmup_steps": 2, "calibration_scheduler_type": "linear"}
    how |= {"learning_rate": 1.0, "warmup_steps": 0, "calibration_rejected_weight": 3}
    schedule = schedule_of(TrainSettings("m", "d", **how, max_steps=6, rcft_steps=2))
    weights = list(map(schedule.weights, range(1, 7)))
    assert [each["calibration_chosen"] for each in weights[:4]] == [0, 0.25, 0.5, 0.25]
    assert weights[2] == {"dpo": 1, "calibration_chosen": 0.5, "calibration_rejected": 1.5}
    assert weights[4:] == [{"sft": 1, "rcft": 1}] * 2
    assert list(map(schedule.learning_rate, range(1, 7))) == [1, 0.75, 0.5, 0.25, 1, 0.5]


def test_the_preference_terms_weight_fades_from_the_first_update():
    how = {"dpo_weight": 2, "dpo_scheduler_type": "linear", "calibration": "none", "sft_weight": 1}
    schedule = schedule_of(TrainSettings("m", "d", **how, max_steps=4))
    wanted = [{"dpo": weight, "sft": 1} for weight in (2, 1.5, 1, 0.5)]
    assert list(map(schedule.weights, range(1, 5))) == wanted


@pytest.mark.parametrize(
    ("steps", "rcft_steps", "warmup"),
    [(1, 0, 0), (9, 0, 0), (30, 0, 3), (60, 20, 2), (9000, 0, 150)],
)
def test_by_default_every_stage_reaches_its_rate_in_a_tenth(steps, rcft_steps, warmup):
    how = {"learning_rate": 1.0, "max_steps": steps, "rcft_steps": rcft_steps}
    rates = list(
        map(schedule_of(TrainSettings("m", "d", **how)).learning_rate, range(1, steps + 1))
    )
    assert rates.index(1.0) == warmup and rates.count(1.0) == 1 + bool(rcft_steps)


def test_a_run_keeps_the_warm_up_that_it_began_with(catto, run_flags):
    del run_flags["warmup_steps"]
    catto("train", **run_flags | {"max_steps": 20})
    catto("train", **run_flags | {"max_steps": 30})
    rates = tiny.logged(run_flags["output_dir"], "learning_rate")
    assert rates == pytest.approx([0, 1.5e-3] + [3e-3] * 28)
    assert "--warmup_steps=2\n" in (run_flags["output_dir"] / "flags.cfg").read_text()
