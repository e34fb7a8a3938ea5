"""A calibrator and predictions to calibrated predictions."""

from typing import Any

from catto_jax.options import ApplyOptions

OPTIONS = ApplyOptions
EXAMPLE = "catto apply --calibrator=daca.json --predictions=new.jsonl --output=calibrated.jsonl"


def run(options: ApplyOptions) -> dict[str, Any]:
    from catto_jax.predictions.apply import apply

    return apply(options)
