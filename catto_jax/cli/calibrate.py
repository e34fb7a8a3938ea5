"""Fit a calibrator, to labels or to a base model's predictions."""

from typing import Any

from catto_jax.options import CalibrateOptions

OPTIONS = CalibrateOptions
EXAMPLE = (
    "catto calibrate --method=daca --predictions=instruct.jsonl --reference=base.jsonl "
    "--output=daca.json"
)


def run(options: CalibrateOptions) -> dict[str, Any]:
    from catto_jax.api.calibration import calibrate

    return calibrate(**options.flags()).summary
