"""Questions to answers with their confidence; of several samples, the surest."""

from typing import Any

from catto_jax.options import GenerateOptions
from catto_jax.options.launched import LaunchedGenerate

OPTIONS = LaunchedGenerate
EXAMPLE = (
    "catto generate --model=runs/first/model --data=questions.jsonl --output=answers.jsonl "
    "--num_samples=8"
)


def run(options: LaunchedGenerate) -> dict[str, Any]:
    from catto_jax.api.generation import generate
    from catto_jax.cli import cluster

    own = options.as_(GenerateOptions)
    return cluster.run_together(options, lambda: generate(**own.flags()).summary)
