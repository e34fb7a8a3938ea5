"""Make the confidence that a model states match the one that it has (DCA)."""

from typing import Any

from catto_jax.options import DcaOptions

OPTIONS = DcaOptions
EXAMPLE = (
    "catto dca --flagfile=configs/dca_small.cfg --train_data=train.jsonl "
    "--eval_data=held_out.jsonl --output_dir=runs/dca"
)


def run(options: DcaOptions) -> dict[str, Any]:
    from catto_jax.methods.dca.run import dca

    return dca(options)
