"""On one task: task-calibrated MBR beside the other ways to decide."""

from typing import Any

from catto_jax.options import CompareOptions

OPTIONS = CompareOptions
EXAMPLE = (
    "catto compare --model=HuggingFaceTB/SmolLM2-360M-Instruct --task=sst5 --data=sst_dev.txt "
    "--output_dir=runs/sst5"
)


def run(options: CompareOptions) -> dict[str, Any]:
    from catto_jax.methods.task_calibration.compare import compare

    return compare(options)
