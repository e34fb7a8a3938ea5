"""Test the devices at hand on random weights, and measure their speed and memory."""

from typing import Any

from catto_jax.options import CheckOptions

OPTIONS = CheckOptions
EXAMPLE = "catto check --mesh=fsdp=-1,tensor=2"


def run(options: CheckOptions) -> dict[str, Any]:
    from catto_jax.cli import cluster
    from catto_jax.experiments.check.run import check
    from catto_jax.runtime import hosts

    with cluster.joined(options):
        result = check(options)
    return result if hosts.is_leader() else {}
