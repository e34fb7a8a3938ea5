"""Pairs to log-probabilities, or questions to predictions."""

from typing import Any

from catto_jax.options import ScoreOptions

OPTIONS = ScoreOptions
EXAMPLE = "catto score --model=runs/first/model --data=questions.jsonl --output=scores.jsonl"


def run(options: ScoreOptions) -> dict[str, Any]:
    from catto_jax.api.scoring import score

    return score(**options.flags()).summary
