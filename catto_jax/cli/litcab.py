"""Calibrate free-text answers with one layer on a frozen model (LitCab)."""

from typing import Any

from catto_jax.options import LitcabOptions

OPTIONS = LitcabOptions
EXAMPLE = (
    "catto litcab --flagfile=configs/litcab_small.cfg --train_data=train.jsonl "
    "--eval_data=held_out.jsonl --output_dir=runs/litcab"
)


def run(options: LitcabOptions) -> dict[str, Any]:
    from catto_jax.methods.litcab.run import litcab

    return litcab(options)
