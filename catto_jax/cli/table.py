"""Models by evaluation sets, in one table with intervals and an average."""

from typing import Any

from catto_jax.options import TableOptions

OPTIONS = TableOptions
EXAMPLE = (
    "catto table --models='dpo=runs/dpo,catto=runs/catto' --eval_data=science.jsonl,law.jsonl "
    "--output_dir=tables/main"
)


def run(options: TableOptions) -> dict[str, Any]:
    from catto_jax.experiments.table.cells import table

    return table(options)
