import pytest

from catto_jax.options import TrainOptions
from catto_jax.training.schedule import learning_rate, objective_at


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
    options = TrainOptions(
        **names, learning_rate=1.0, lr_scheduler_type=kind, warmup_steps=warmup, max_steps=5
    )
    assert [learning_rate(options, step) for step in range(1, 6)] == pytest.approx(rates)


def test_lambda_has_its_own_schedule_and_rcft_starts_the_rate_again():
    names = {"model": "m", "train_data": "d", "output_dir": "o", "learning_rate": 1.0}
    how = {"calibration_warmup_steps": 2, "calibration_scheduler_type": "linear"}
    options = TrainOptions(
        **names, **how, warmup_steps=0, max_steps=6, rcft_steps=2, calibration_rejected_weight=3
    )
    weights = [objective_at(options, step).weights for step in range(1, 7)]
    assert [each["calibration_chosen"] for each in weights] == [0, 0.25, 0.5, 0.25, 0, 0]
    assert weights[2]["calibration_rejected"] == 1.5
    assert [(w["dpo"], w["sft"], w["rcft"]) for w in weights[3:5]] == [(1, 0, 0), (0, 1, 1)]
    assert [learning_rate(options, step) for step in range(1, 7)] == [1, 0.75, 0.5, 0.25, 1, 0.5]
