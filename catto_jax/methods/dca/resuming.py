"""Whether a call may go on with the stages that a folder holds, as `stages.json` shows.

`train` refuses a run that differs too. But it would do so only after the long sampling, it could
not name a setting of the sampling, and it does not see the spread of soft targets.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.records import OpenQuestion
from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.dca import earlier
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.stages import REMEDY, TextPair, pairs_file, train_stage
from catto_jax.predictions.returned import Line
from catto_jax.runtime import files
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.runtime.settings import declared
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.run import Run
from catto_jax.training.settings import AUTO_WARMUP

ByStage = dict[str, dict[str, Any]]  # Each setting's value, or the hash of what it names.

_FILE, _VERSION = "stages.json", 2
_LOSSES = ("dpo", "soft_targets")  # Each is the name of its stage, which follows "format".
_HASHED = {
    "model": "the model's weights (`model`)",
    "tokenizer": "the tokenizer or its chat template (`tokenizer`)",
    "train_data": "the training questions (`train_data`, less those of `eval_data`, as worded)",
}
# These decide no training, or only through the questions.
_FREE = ("eval_data", "output_dir", "max_eval_rows")
_AFTER_FORMAT = (
    *("beta", "learning_rate", "warmup_steps", "align_to", "over_options"),
    *("num_samples", "temperature", "max_new_tokens", "loss", "target_spread"),
)


class Stages(NamedTuple):
    """Trains a stage, and notes what it was begun with."""

    folder: Path | None
    deciding: ByStage

    def train(
        self, name: str, model: LanguageModel, pairs: Sequence[TextPair], **keywords: Any
    ) -> Run:
        """`keywords` are `train`'s."""
        rows, folder = [pair.row(model) for pair in pairs], self.folder
        if folder and (run := _runs(folder).get(name)):
            # Another release may read the same answers otherwise, so the stage keeps its rows.
            # But soft targets must be those of the rows.
            stored = _stored_rows(folder, name)
            keeps_rows = name in _noted(folder) and name != "soft_targets"
            if stored and (keeps_rows or earlier.is_same_but_for_rejected(stored, rows)):
                rows = stored
            if name == "format":  # SFT does not read beta, so that may change.
                keywords["beta"] = run.settings.beta
        elif folder:
            stages = _noted(folder) | {name: self.deciding[name]}
            files.write_json(folder / _FILE, {"format_version": _VERSION, "stages": stages})
        return train_stage(model, rows, folder, name, **keywords)


def resume(
    folder: Path | None,
    model: LanguageModel,
    questions: Sequence[OpenQuestion],
    settings: DcaSettings,
) -> tuple[Stages, LanguageModel, DcaSettings]:
    """Refuses, before anything is written, what would change a stage that has begun.

    The model and the settings come back with the folder's values for those left open.
    """
    if not folder:
        return Stages(None, {}), model, settings
    runs = _runs(folder)
    begun = earlier.from_runs(runs) | _noted(folder)
    for name, values in begun.items():
        if model.settings.dtype == "auto":
            model = model.with_settings(dtype=values["dtype"])
        if name in _LOSSES and settings.warmup_steps == AUTO_WARMUP:
            settings = dataclasses.replace(settings, warmup_steps=values["warmup_steps"])
    model, settings = earlier.with_former_defaults(model, settings, runs)
    deciding = _deciding(model, questions, settings)
    for name, values in begun.items():
        _refuse_changes(folder, values, deciding[name])
    return Stages(folder, deciding), model, settings


def _deciding(
    model: LanguageModel, questions: Sequence[OpenQuestion], settings: DcaSettings
) -> ByStage:
    """What decides each stage's training. `train` itself compares its length."""
    fixed = [name for name, each in declared(DcaSettings).items() if not each.rules.may_change]
    values = {name: getattr(settings, name) for name in fixed if name not in _FREE}
    values |= {"model": model.fingerprint, "tokenizer": model.encoder.fingerprint}
    values |= {"train_data": files.digest(questions), "dtype": model.spec.dtype}
    if not settings.format_steps:
        del values["format_learning_rate"]
    del values["target_spread" if settings.loss == "dpo" else "beta"]
    of_format = {name: value for name, value in values.items() if name not in _AFTER_FORMAT}
    return {"format": of_format} | dict.fromkeys(_LOSSES, values)


def _refuse_changes(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """A changed setting is named rather than a hash, which may only follow from it."""
    if changed := [name for name in old if name in new and old[name] != new[name]]:
        plain = [f"`{n}` was {old[n]!r} and is now {new[n]!r}" for n in changed if n not in _HASHED]
        raise Changed(folder, plain or map(_HASHED.__getitem__, changed), REMEDY)


def _runs(folder: Path) -> dict[str, Record]:
    """Of the stages that have made an update, in order."""
    found = {name: RunFolder(str(folder / name)).record() for name in ("format", *_LOSSES)}
    return {name: record for name, record in found.items() if record}


def _noted(folder: Path) -> ByStage:
    """What the file says of those."""
    if not (folder / _FILE).exists():
        return {}
    stored, runs = files.read_json(folder / _FILE), _runs(folder)
    if stored["format_version"] > _VERSION:
        raise UserError(f"{folder} was written by a newer catto_jax. Upgrade to open it.")
    read = earlier.from_version_1 if stored["format_version"] == 1 else dict
    return {name: read(values) for name, values in stored["stages"].items() if name in runs}


def _stored_rows(folder: Path, stage: str) -> list[Line]:
    """Empty if their file is gone or damaged."""
    try:
        return list(map(json.loads, files.read_text(pairs_file(folder, stage)).splitlines()))
    except (ValueError, FileNotFoundError):
        return []
