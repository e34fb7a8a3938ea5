"""Test the devices at hand on random weights, and measure their speed and memory."""

from typing import Any

from catto_jax.options import CheckOptions

OPTIONS = CheckOptions
EXAMPLE = "catto check --mesh=fsdp=-1,tensor=2"


def run(options: CheckOptions) -> dict[str, Any]:
    from catto_jax.cli import cluster
    from catto_jax.experiments.check.run import check

    return cluster.run_together(options, lambda: check(options))
