"""The stages of a method. With a folder each resumes by itself; without, nothing is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Messages, Prompt, Request
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.predict import score
from catto_jax.predictions.returned import Line
from catto_jax.runtime import files
from catto_jax.runtime.errors import Changed
from catto_jax.store import Store, key_of
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import Run, train

REMEDY = "give the settings and the files that it was begun with"
SFT_ALONE: dict[str, Any] = {"dpo_weight": 0.0, "sft_weight": 1.0}


def training_row(model: LanguageModel, prompt: Prompt, **responses: str) -> Line:
    """As `train` takes it, with the `chosen` response and any `rejected` one."""
    if isinstance(prompt, Request) and not model.encoder.takes_chats:
        responses = {name: f" {text.lstrip()}" for name, text in responses.items()}
    return {"prompt": as_sent(prompt, model)} | responses


def as_sent(prompt: Prompt, model: LanguageModel) -> str | Messages:
    """A row's `prompt` that gives that model the same tokens."""
    if not isinstance(prompt, Request):
        return prompt
    return prompt.as_messages() if model.encoder.takes_chats else prompt.as_text()


def train_stage(
    model: LanguageModel, rows: Sequence[Line], folder: Path | None, name: str, **keywords: Any
) -> Run:
    """`train`, with no calibration term, in `folder / name`. The rows are left beside the run."""
    if not folder:
        return train(model, rows, calibration="none", **keywords)
    place, path = (folder / name).absolute(), pairs_file(folder, name).absolute()
    if not RunFolder(str(place)).record():
        files.write_jsonl(path, rows)
    named = InMemory(str(path), rows)  # So the run's flag file repeats it.
    try:
        return train(model, named, output_dir=place, calibration="none", **keywords)
    except Changed as error:
        raise Changed(folder, error.differences, REMEDY) from None


def pairs_file(folder: Path, stage: str) -> Path:
    return folder / f"{stage}_pairs.jsonl"


def score_stage(model: LanguageModel, rows: InMemory, store: Store) -> list[Line]:
    """`score` of each option's own text, computed once."""
    if not store.folder:
        return score(model, rows, answer_by="text")
    key = key_of("score", model, rows.rows)
    output = store.folder / f"{key}.jsonl"  # With an output, a call that was stopped resumes.
    lines = store.cached(key, lambda: score(model, rows, output=output, answer_by="text"))
    files.remove(output)
    return lines
