"""Pairs to log-probabilities, or questions to predictions."""

from typing import Any

from catto_jax.options import ScoreOptions
from catto_jax.options.launched import LaunchedScore

OPTIONS = LaunchedScore
EXAMPLE = "catto score --model=runs/first/model --data=questions.jsonl --output=scores.jsonl"


def run(options: LaunchedScore) -> dict[str, Any]:
    from catto_jax.api.scoring import score
    from catto_jax.cli import cluster

    own = options.as_(ScoreOptions)
    return cluster.run_together(options, lambda: score(**own.flags()).summary)
