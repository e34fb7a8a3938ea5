"""Train a grid of runs, and compare them in tables and a report."""

from typing import Any

from catto_jax.cli import process
from catto_jax.options import SweepOptions

OPTIONS = SweepOptions
EXAMPLE = (
    "catto sweep --model=MODEL --train_data=train.jsonl --eval_data=validation.jsonl "
    "--grid='calibration_weight=0,0.5;seed=0,1' --output_dir=runs/weights"
)


def run(options: SweepOptions) -> dict[str, Any]:
    from catto_jax.cli import cluster
    from catto_jax.experiments.sweep.runs import sweep

    process.return_compiler_memory()
    return cluster.run_together(options, lambda: sweep(options))
