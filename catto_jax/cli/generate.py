"""Questions to answers with their confidence; of several samples, the surest."""

from typing import Any

from catto_jax.options import GenerateOptions

OPTIONS = GenerateOptions
EXAMPLE = (
    "catto generate --model=runs/first/model --data=questions.jsonl --output=answers.jsonl "
    "--num_samples=8"
)


def run(options: GenerateOptions) -> dict[str, Any]:
    from catto_jax.api.generation import generate

    return generate(**options.flags()).summary
