"""Train with DPO and a calibration term, or resume such a run."""

from typing import Any

from catto_jax.options import TrainOptions

OPTIONS = TrainOptions
EXAMPLE = "catto train --model=MODEL --train_data=pairs.jsonl --output_dir=runs/first"


def run(options: TrainOptions) -> dict[str, Any]:
    from catto_jax.training.run import train

    return train(options).result()
