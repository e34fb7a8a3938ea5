"""Exporting one of a run's checkpoints: whole or as an adapter, with or in its calibrator."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from catto_jax.calibrators.scaling import Temperature
from catto_jax.models import adapters, identity, portable, temperature, weights
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.hub import NOTE_FILE, ModelFiles, open_files
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.predictions import calibrator_files, origins
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.training import card
from catto_jax.training.checkpoints import restore_weights, saved_steps
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.probe import stored_probe, temperature_of
from catto_jax.training.recipe import with_lora
from catto_jax.training.settings import ExportSettings

_log = logging.getLogger(__name__)


def export(settings: ExportSettings) -> dict[str, Any]:
    """Writes a checkpoint as a Hugging Face folder. Only a LoRA run needs its starting model."""
    folder = RunFolder(settings.run_dir)
    record, steps = folder.record(), saved_steps(folder.checkpoints)
    if not record or not steps:
        raise UserError(f"{folder.path} has no checkpoint. Give a run's `output_dir` as `run_dir`.")
    if (step := settings.step or steps[-1]) not in steps:
        raise UserError(f"{folder.path} has no checkpoint at step {step}. Choose from {steps}.")
    if settings.adapter and not record.settings.lora_rank:
        raise UserError(
            f"{folder.path} trained all weights, so it has no adapter. Leave out `adapter`, or "
            "train with `lora_rank`."
        )
    output = files.new_folder(settings.output)
    fitted = calibrator_files.load(settings.calibrator) if settings.calibrator else None
    folded = _temperature_to_fold(fitted) if fitted and settings.fold else 1.0
    if fitted and not settings.fold:
        card.check_can_ship(fitted)
    own = _own_temperature(folder, record, step)

    with tempfile.TemporaryDirectory() as scratch:
        beside = Path(scratch, "description")  # All that goes beside the weights.
        files.copy(folder.description, beside)
        description = open_files(str(beside))
        architecture = description.architecture
        if settings.fold:
            temperature.check_can_fold(architecture, str(record.settings.model), "fold")
        spec = with_lora(ModelSpec(architecture, make_mesh("", architecture)), record.settings)
        trained = restore_weights(folder.checkpoints, step, spec)
        known_as = _identity(folder, record, step, trained)
        if fitted:
            origin = fitted.asked | {"model": identity.with_temperature(known_as, own)}
            fitted.check_model(f"step {step} of {folder.path}", origin)
        start = _starting_model(record, settings.model) if spec.lora_rank else None
        base = adapters.Base.of(start) if start and settings.adapter else None
        if fitted and not settings.fold:
            _add_calibrator(fitted, description, base, record, settings)
        dtype, whole = settings.export_dtype, own * folded
        if fitted and dtype != "float32":
            _log.warning(
                "Rounding to %s moves the probabilities. Unless the calibrator was fitted on an "
                "export of that type, check it on this one.",
                dtype,
            )
        if start and base:
            norm = _folded_norm(start, spec, whole) if whole != 1 else None
            adapters.export(trained, spec, base, beside, output, dtype, norm)
        else:
            model = Model(spec, (weights.load_weights(start, spec) if start else {}) | trained)
            weights.export(model, description, output, dtype, known_as, whole)
    result = {"model": str(output), "step": step, "dtype": settings.export_dtype}
    if base:
        result["base_model"] = base.name
    if fitted:
        result["calibrator"] = fitted.method
    if fitted and not settings.fold:
        result["card"] = str(output / "README.md")
    return result | ({"temperature": whole} if whole != 1 else {})


def _own_temperature(folder: RunFolder, record: Record, step: int) -> float:
    """That of `match_confidence`, which belongs to the last step alone."""
    if not record.settings.match_confidence:
        return 1.0
    if step == record.settings.max_steps and (probe := stored_probe(folder, record.settings)):
        return temperature_of(probe)
    _log.warning("Step %d has no temperature: `match_confidence` fits one when a run ends.", step)
    return 1.0


def _temperature_to_fold(fitted: calibrator_files.FittedCalibrator) -> float:
    """Refuses a calibrator that would not give, on each token, what it gives on predictions."""
    kind, asked = fitted.calibrator.kind, fitted.asked
    if kind.is_identity:
        return 1.0
    reasons = {
        f"its method, {fitted.method}, is not a temperature": not isinstance(kind, Temperature),
        "it was fitted on whole answers' confidences": fitted.fitted_on.get("form") == "confidence",
        "it was fitted on sums over the options' tokens": asked.get("answer_by") == "text",
        "it was fitted on means over the options' orders": asked.get("cape"),
        "it was fitted on a LitCab layer's predictions": asked.get("litcab"),
    }
    for reason in filter(reasons.get, reasons):
        raise UserError(
            f"{fitted.name} cannot be folded into the weights: {reason}. Fit "
            "`method='temperature'` on what `score` gives for letters, or leave out `fold`."
        )
    return float(fitted.calibrator.params["temperature"])


def _folded_norm(start: ModelFiles, spec: ModelSpec, value: float) -> Array:
    stored = weights.check_weights(start, spec)[temperature.NORM][()].read((slice(None),))
    return temperature.folded_norm(spec.architecture, jnp.asarray(stored), value)


def _identity(folder: RunFolder, record: Record, step: int, trained: Weights) -> str:
    """The first release left no note in a run's model/, so predictions know it by its files."""
    is_exported = record.settings.save_model and step == record.settings.max_steps
    if is_exported and folder.report.exists() and not files.is_remote(folder.path):
        is_unnoted = folder.model.exists() and not (folder.model / NOTE_FILE).exists()
        if is_unnoted:
            return open_files(str(folder.model)).fingerprint
    return identity.of_weights(trained)


def _starting_model(record: Record, moved: str) -> ModelFiles:
    source = open_files(moved or str(record.settings.model))
    if source.fingerprint != record.fingerprints["model"]:
        raise UserError(
            f"{source.name} is not the model that these adapters were trained on. "
            "Name the original with `model`."
        )
    return source


def _add_calibrator(
    fitted: calibrator_files.FittedCalibrator,
    description: ModelFiles,
    base: adapters.Base | None,
    record: Record,
    settings: ExportSettings,
) -> None:
    """One that does not say how its questions were asked is taken to share the run's way."""
    asked = fitted.asked
    if not fitted.fitted_on.get("models"):
        asked = origins.asked_by(record.settings)
        _log.warning("The model card asks questions as the run did. Check its prompt.")
    folder = description.folder
    encoder = portable.saved_encoder(folder)
    ends = portable.end_tokens(description, encoder)
    text = card.render(fitted, asked, encoder.tokenizer, ends, base)
    files.write_text(folder / "README.md", text)
    files.write_json(folder / "calibrator.json", files.read_json(files.local_path(fitted.name)))
