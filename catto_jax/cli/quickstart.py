"""Compare DPO, CATTO and the recommended recipe on a small generated task."""

from typing import Any

from catto_jax.options import QuickstartOptions

OPTIONS = QuickstartOptions
EXAMPLE = "catto quickstart --output_dir=runs/quickstart"


def run(options: QuickstartOptions) -> dict[str, Any]:
    from catto_jax.experiments.quickstart import quickstart

    return quickstart(options)
