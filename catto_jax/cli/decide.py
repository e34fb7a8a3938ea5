"""Beliefs to the decisions of least expected loss (MBR)."""

from typing import Any

from catto_jax.options import DecideOptions

OPTIONS = DecideOptions
EXAMPLE = "catto decide --predictions=beliefs.jsonl --task_loss=l1 --output=decisions.jsonl"


def run(options: DecideOptions) -> dict[str, Any]:
    from catto_jax.methods.task_calibration.decide import decide

    return decide(options)
