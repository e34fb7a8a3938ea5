"""Compile a run for TPUs or GPUs without any, and see whether it fits."""

from typing import Any

from catto_jax.options import PlanOptions

OPTIONS = PlanOptions
EXAMPLE = "catto plan --model=google/gemma-2-9b-it --topology=v6e-32"


def run(options: PlanOptions) -> dict[str, Any]:
    from catto_jax.experiments.plan.run import plan

    return plan(options)
