"""Folders of `dca` that earlier releases began, so that they go on as they would have."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.predictions.returned import Line
from catto_jax.training.folder import FORMER_DEFAULTS, Record
from catto_jax.training.settings import AUTO_WARMUP, TuningSettings


def from_version_1(stage: Mapping[str, Any]) -> dict[str, Any]:
    """That `stages.json` had each name after dashes, and those of hashes within a phrase."""
    named = {re.findall(r"-(\w+)", key)[0]: value for key, value in stage.items()}
    return {"loss": "dpo", "lora_layers": 0} | named  # A stage that lacks those two ran so.


def from_runs(runs: Mapping[str, Record]) -> dict[str, dict[str, Any]]:
    """Release 0.1 kept no `stages.json`. These are the settings that its runs show."""
    stages: dict[str, dict[str, Any]] = {}
    for name, record in runs.items():
        run = record.settings
        shown = run.keywords(TuningSettings) | {"dtype": run.dtype, "loss": name}
        if not stages:  # The first began from the user's model.
            shown |= {"model": record.fingerprints["model"], "format_steps": 0}
        if name == "format":
            shown |= {"format_steps": run.max_steps, "format_learning_rate": run.learning_rate}
        stages[name] = shown
    return stages


def with_former_defaults(
    model: LanguageModel, settings: DcaSettings, runs: Mapping[str, Record]
) -> tuple[LanguageModel, DcaSettings]:
    """Runs once rendered chats in another way, and had a longer warm-up unless one was given."""
    if any(record.verbatim_chats for record in runs.values()):
        model = model.with_encoder(model.verbatim_encoder())
    # The format's run has a warm-up of its own, but another default shows its age.
    is_former = "format" in runs and runs["format"].settings.sft_mean == FORMER_DEFAULTS["sft_mean"]
    if is_former and settings.warmup_steps == AUTO_WARMUP:
        settings = dataclasses.replace(settings, warmup_steps=FORMER_DEFAULTS["warmup_steps"])
    return model, settings


def is_same_but_for_rejected(stored: list[Line], rows: list[Line]) -> bool:
    """Release 0.1 gave the format's rows a rejected response, which its runs hashed."""
    return [{k: v for k, v in row.items() if k != "rejected"} for row in stored] == rows
