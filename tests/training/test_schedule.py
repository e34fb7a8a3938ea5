import pytest

from catto_jax.options import TrainOptions
from catto_jax.training.schedule import learning_rate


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
