"""Compile a run for a TPU slice without one, and see whether it fits."""

from typing import Any

from catto_jax.options import PlanOptions

OPTIONS = PlanOptions
EXAMPLE = "catto plan --model=google/gemma-2-9b-it --topology=v6e-32"


def run(options: PlanOptions) -> dict[str, Any]:
    from catto_jax.training.plan import plan

    return plan(options)
