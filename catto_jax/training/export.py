"""Exporting one of a run's checkpoints."""

from typing import Any

from catto_jax.models import weights
from catto_jax.models.decoder import Model
from catto_jax.models.hub import ModelFiles, open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.options import ExportOptions
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.training.checkpoints import restore_weights, saved_steps
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.job import with_lora


def export(options: ExportOptions) -> dict[str, Any]:
    """Writes a checkpoint as a Hugging Face folder. Only a LoRA run needs its starting model."""
    folder = RunFolder(options.run_dir)
    record, steps = folder.record(), saved_steps(folder.checkpoints)
    if not record or not steps:
        raise UserError(f"{folder.path} has no checkpoint. Give a run's --output_dir as --run_dir.")
    if (step := options.step or steps[-1]) not in steps:
        raise UserError(f"{folder.path} has no checkpoint at step {step}. Choose from {steps}.")
    output = files.new_folder(options.output)

    with files.on_disk(folder.description) as local:
        description = open_files(str(local))
        model = _restore(description, folder, record, step, options.model)
        weights.export(model, description, output, options.export_dtype)
    return {"model": str(output), "step": step, "dtype": options.export_dtype}


def _restore(
    description: ModelFiles, folder: RunFolder, record: Record, step: int, moved: str
) -> Model:
    architecture = description.architecture
    spec = with_lora(ModelSpec(architecture, make_mesh("", architecture)), record.options)
    frozen = {}
    if spec.lora_rank:
        source = open_files(moved or record.options.model)
        if source.fingerprint != record.fingerprints["model"]:
            raise UserError(
                f"{source.name} is not the model that these adapters were trained on. "
                "Name the original with --model."
            )
        frozen = weights.load_weights(source, spec)
    return Model(spec, frozen | restore_weights(folder.checkpoints, step, spec))
