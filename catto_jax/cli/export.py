"""A run's checkpoint to a Hugging Face folder."""

from typing import Any

from catto_jax.options import ExportOptions

OPTIONS = ExportOptions
EXAMPLE = "catto export --run_dir=runs/first --output=first-bf16 --export_dtype=bfloat16"


def run(options: ExportOptions) -> dict[str, Any]:
    from catto_jax.training.export import export

    return export(options)
