"""Long answers to a confidence for each claim."""

from typing import Any

from catto_jax.options import ClaimsOptions

OPTIONS = ClaimsOptions
EXAMPLE = "catto claims --model=runs/first/model --data=biographies.jsonl --output_dir=runs/claims"


def run(options: ClaimsOptions) -> dict[str, Any]:
    from catto_jax.methods.litcab.claims import claims

    return claims(options)
