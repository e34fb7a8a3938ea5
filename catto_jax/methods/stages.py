"""A method's stages of training: each is a run in a folder of its own, and resumes by itself."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Prompt, Request
from catto_jax.inference.loading import LanguageModel
from catto_jax.runtime import files
from catto_jax.runtime.errors import Changed
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import Run, run_training
from catto_jax.training.settings import TrainSettings
from catto_jax.training.stages import Stage

REMEDY = "repeat the command that began it, with its original files"
SFT_ALONE = {"dpo_weight": 0.0, "sft_weight": 1.0}

_FILE = "stages.json"


class TextPair(NamedTuple):
    prompt: Prompt
    chosen: str
    rejected: str | None = None


def begun_stages(folder: Path) -> dict[str, dict[str, Any]]:
    """For each stage that has made an update, the settings that it was begun with."""
    stored = files.read_json(folder / _FILE)["stages"] if (folder / _FILE).exists() else {}
    return {name: each for name, each in stored.items() if RunFolder(str(folder / name)).record()}


def check_stages(
    folder: Path, begun: Mapping[str, Mapping[str, Any]], stages: Mapping[str, Mapping[str, Any]]
) -> None:
    """Refuses, before anything is written, settings that would change a stage that has begun.

    A setting is a flag, as `--NAME`, or the hash of something that flags name.
    """
    for stage, old in begun.items():
        new = stages[stage]
        changed = [name for name in old if name in new and old[name] != new[name]]
        flags = [
            f"`{n[2:]}` was {old[n]!r} and is now {new[n]!r}" for n in changed if n[:2] == "--"
        ]
        if changed:
            raise Changed(folder, flags or changed, REMEDY)


def train_stage(
    model: LanguageModel,
    pairs: Sequence[TextPair],
    folder: Path,
    stage: str,
    settings: Mapping[str, Any],
    own: Sequence[Stage] = (),
    /,
    **keywords: Any,
) -> Run:
    """Trains in `folder / stage`, with no calibration term. The pairs are left beside it.

    `settings` are those that `check_stages` will compare, and `keywords` are `train`'s. The run's
    last updates are those of the method's `own` stages of terms.
    """
    place, path = folder / stage, folder / f"{stage}_pairs.jsonl"
    rows = [_row(pair, chats=model.encoder.takes_chats) for pair in pairs]

    def write_inputs() -> None:
        files.write_jsonl(path, rows)
        stages = begun_stages(folder) | {stage: settings}
        files.write_json(folder / _FILE, {"format_version": 1, "stages": stages})

    if RunFolder(str(place)).record():
        is_checked = bool(begun_stages(folder).get(stage)) and not own
        rows = _as_begun(rows, path, is_checked)
    else:
        write_inputs()
    try:
        data = InMemory(str(path.absolute()), rows)
        named = {"model": model, "train_data": data, "output_dir": place, "stages": own}
        run = run_training(TrainSettings.of(named | {"calibration": "none"} | keywords))
    except Changed as error:
        raise Changed(folder, error.differences, REMEDY) from None
    if stage not in begun_stages(folder):
        write_inputs()
    return run


def _row(pair: TextPair, chats: bool) -> dict[str, Any]:
    prompt = pair.prompt
    responses = {name: text for name, text in pair._asdict().items() if name != "prompt"}
    responses = {name: text for name, text in responses.items() if text is not None}
    if isinstance(prompt, Request) and not chats:
        return {"prompt": prompt.as_text()} | {k: f" {v.lstrip()}" for k, v in responses.items()}
    return {"prompt": prompt.as_messages() if isinstance(prompt, Request) else prompt} | responses


def _as_begun(rows: list[dict[str, Any]], path: Path, is_checked: bool) -> list[dict[str, Any]]:
    """The stored rows, if the stage's settings are checked: another release may grade otherwise.

    Release 0.1 kept no settings, and gave SFT's rows a rejected response, which its runs hashed.
    """
    try:
        stored = [json.loads(line) for line in files.read_text(path).splitlines()]
    except (ValueError, FileNotFoundError):
        return rows
    without = [{k: v for k, v in row.items() if k != "rejected"} for row in stored]
    return stored if is_checked or without == rows else rows
