"""Whether a call may go on with the stages that a folder holds, as `stages.json` shows.

`train` refuses a run that differs too. But it would do so only after the long sampling, it could
not name a setting of the sampling, and it does not see the spread of soft targets.
"""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.data.records import OpenQuestion
from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.stages import REMEDY, pairs_file, train_stage
from catto_jax.predictions.returned import Line
from catto_jax.runtime import files
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.runtime.settings import declared
from catto_jax.training.folder import FORMER_DEFAULTS, Record, RunFolder
from catto_jax.training.run import Run
from catto_jax.training.settings import AUTO_WARMUP, TuningSettings

ByStage = dict[str, dict[str, Any]]  # Each setting's value, or the hash of what it names.

_FILE, _VERSION = "stages.json", 2
_STAGES = ("format", "dpo", "soft_targets")  # The aligning's has the name of its loss.
_HASHED = {
    "model": "the model's weights (`model`)",
    "tokenizer": "the tokenizer or its chat template (`tokenizer`)",
    "train_data": "the training questions (`train_data`, less those of `eval_data`, as worded)",
}
# These decide no training, or only through the questions. `train` compares the warm-up and length.
_FREE = ("eval_data", "output_dir", "max_eval_rows", "warmup_steps")
_AFTER_FORMAT = (
    *("beta", "learning_rate", "align_to", "over_options"),
    *("num_samples", "temperature", "max_new_tokens", "loss", "target_spread"),
)


def resume(
    folder: Path, model: LanguageModel, questions: Sequence[OpenQuestion], settings: DcaSettings
) -> tuple[LanguageModel, DcaSettings]:
    """Refuses, before anything is written, what would change a stage that has begun.

    The model and the settings come back with the folder's values for those left open.
    """
    runs, noted = _runs(folder), _noted(folder)
    if runs and "soft_targets" not in _planned(folder):
        settings = settings.in_a_folder_of_dpo()
    if runs and model.settings.dtype == "auto":
        model = model.with_settings(dtype=next(iter(runs.values())).settings.dtype)
    if any(record.verbatim_chats for record in runs.values()):
        model = model.with_encoder(model.verbatim_encoder())
    # Runs once had a longer warm-up. The format's has its own, but another default shows its age.
    is_old = [*runs] == ["format"] and runs["format"].settings.sft_mean == FORMER_DEFAULTS[
        "sft_mean"
    ]
    if is_old and settings.warmup_steps == AUTO_WARMUP:
        settings = dataclasses.replace(settings, warmup_steps=FORMER_DEFAULTS["warmup_steps"])

    values = _deciding(model, questions, settings)
    of_format = {name: value for name, value in values.items() if name not in _AFTER_FORMAT}
    for stage, begun in (_shown_by(runs) | noted).items():
        _refuse_changes(folder, begun, of_format if stage == "format" else values)
    wanted = ({"format": of_format} if settings.format_steps else {}) | {settings.loss: values}
    if to_begin := {stage: each for stage, each in wanted.items() if stage not in runs}:
        files.write_json(folder / _FILE, {"format_version": _VERSION, "stages": noted | to_begin})
    return model, settings


def train_as_begun(
    model: LanguageModel, rows: list[Line], folder: Path | None, stage: str, **keywords: Any
) -> Run:
    """Another release may read the same answers otherwise, so a stage keeps its rows."""
    if folder and (run := _runs(folder).get(stage)):
        stored = _stored_rows(folder, stage)
        keeps_rows = stage in _noted(folder) and stage != "soft_targets"  # Targets go with rows.
        # Release 0.1 gave the format's rows a rejected response, which its runs hashed.
        without_rejected = [{k: v for k, v in row.items() if k != "rejected"} for row in stored]
        if stored and (keeps_rows or without_rejected == rows):
            rows = stored
        if stage == "format":  # SFT does not read beta, so that may change.
            keywords["beta"] = run.settings.beta
    return train_stage(model, rows, folder, stage, **keywords)


def _deciding(
    model: LanguageModel, questions: Sequence[OpenQuestion], settings: DcaSettings
) -> dict[str, Any]:
    """What decides the training."""
    fixed = [name for name, each in declared(DcaSettings).items() if not each.rules.may_change]
    values = {name: getattr(settings, name) for name in fixed if name not in _FREE}
    values |= {"model": model.fingerprint, "tokenizer": model.encoder.fingerprint}
    values |= {"train_data": files.digest(questions), "dtype": model.spec.dtype}
    if not settings.format_steps:
        del values["format_learning_rate"]
    del values["target_spread" if settings.loss == "dpo" else "beta"]
    return values


def _refuse_changes(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """A changed setting is named rather than a hash, which may only follow from it."""
    if changed := [name for name in old if name in new and old[name] != new[name]]:
        plain = [f"`{n}` was {old[n]!r} and is now {new[n]!r}" for n in changed if n not in _HASHED]
        raise Changed(folder, plain or map(_HASHED.__getitem__, changed), REMEDY)


def _runs(folder: Path) -> dict[str, Record]:
    """Of the stages that have made an update, in order."""
    return {name: run for name in _STAGES if (run := RunFolder(str(folder / name)).record())}


def _noted(folder: Path) -> ByStage:
    """What the file says of those."""
    runs = _runs(folder)
    return {name: values for name, values in _planned(folder).items() if name in runs}


def _planned(folder: Path) -> ByStage:
    if not (folder / _FILE).exists():
        return {}
    stored = files.read_json(folder / _FILE)
    if stored["format_version"] > _VERSION:
        raise UserError(f"{folder} was written by a newer catto_jax. Upgrade to open it.")
    read = _from_version_1 if stored["format_version"] == 1 else dict
    return {name: read(values) for name, values in stored["stages"].items()}


def _from_version_1(stage: Mapping[str, Any]) -> dict[str, Any]:
    """It had each name after dashes, and those of hashes within a phrase."""
    named = {re.findall(r"-(\w+)", key)[0]: value for key, value in stage.items()}
    return {"loss": "dpo", "lora_layers": 0} | named  # A stage that lacks those two ran so.


def _shown_by(runs: Mapping[str, Record]) -> ByStage:
    """Release 0.1 kept no `stages.json`. These are the settings that its runs show."""
    stages: ByStage = {}
    for name, record in runs.items():
        run = record.settings
        shown = run.keywords(TuningSettings) | {"dtype": run.dtype, "loss": name}
        if not stages:  # The first began from the user's model.
            shown |= {"model": record.fingerprints["model"], "format_steps": 0}
        if name == "format":
            shown |= {"format_steps": run.max_steps, "format_learning_rate": run.learning_rate}
        stages[name] = shown
    return stages


def _stored_rows(folder: Path, stage: str) -> list[Line]:
    """Empty if their file is gone or damaged."""
    try:
        return list(map(json.loads, files.read_text(pairs_file(folder, stage)).splitlines()))
    except (ValueError, FileNotFoundError):
        return []
