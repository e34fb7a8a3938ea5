"""Models by evaluation sets, in one table with intervals and an average."""

from typing import Any

from catto_jax.options import TableOptions
from catto_jax.options.launched import LaunchedTable

OPTIONS = LaunchedTable
EXAMPLE = (
    "catto table --models='dpo=runs/dpo,catto=runs/catto' --eval_data=science.jsonl,law.jsonl "
    "--output_dir=tables/main"
)


def run(options: LaunchedTable) -> dict[str, Any]:
    from catto_jax.cli import cluster
    from catto_jax.experiments.table.cells import table

    own = options.as_(TableOptions)
    return cluster.run_together(options, lambda: table(own))
