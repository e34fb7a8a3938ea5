"""Train with DPO and a calibration term, or resume such a run."""

from typing import Any

from catto_jax.cli import process
from catto_jax.options import TrainOptions

OPTIONS = TrainOptions
EXAMPLE = "catto train --model=MODEL --train_data=pairs.jsonl --output_dir=runs/first"


def run(options: TrainOptions) -> dict[str, Any]:
    from catto_jax.api.training import keywords_of, setup_for
    from catto_jax.cli import cluster
    from catto_jax.training.run import train

    process.return_compiler_memory()
    return cluster.run_together(options, lambda: train(setup_for(**keywords_of(options))).summary)
