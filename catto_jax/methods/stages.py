"""The stages of a method. With a folder each resumes by itself; without, nothing is written."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Messages, Prompt, Request
from catto_jax.inference.language_model import LanguageModel
from catto_jax.predictions.returned import Line
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import Changed
from catto_jax.store import Store, key_of
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import Run, train

REMEDY = "give the settings and the files that it was begun with"
SFT_ALONE: dict[str, Any] = {"dpo_weight": 0.0, "sft_weight": 1.0}


class TextPair(NamedTuple):
    prompt: Prompt
    chosen: str
    rejected: str | None = None

    def row(self, model: LanguageModel) -> Line:
        """As `train` takes it."""
        given = {"chosen": self.chosen, "rejected": self.rejected}
        responses = {name: text for name, text in given.items() if text is not None}
        if isinstance(self.prompt, Request) and not model.encoder.takes_chats:
            responses = {name: f" {text.lstrip()}" for name, text in responses.items()}
        return {"prompt": as_sent(self.prompt, model)} | responses


def as_sent(prompt: Prompt, model: LanguageModel) -> str | Messages:
    """A row's `prompt` that gives that model the same tokens."""
    if not isinstance(prompt, Request):
        return prompt
    return prompt.as_messages() if model.encoder.takes_chats else prompt.as_text()


def output_folder(output_dir: str, method: str) -> contextlib.AbstractContextManager[Path | None]:
    return folders.claimed(output_dir, method) if output_dir else contextlib.nullcontext()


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


def stored_call(
    store: Store,
    function: Callable[..., list[Line]],
    model: LanguageModel,
    rows: InMemory,
    **keywords: Any,
) -> list[Line]:
    """What `generate` or `score` returns, computed once."""
    if not store.folder:
        return function(model, rows, **keywords)
    key = key_of(function.__name__, model, rows.rows, keywords)
    output = store.folder / f"{key}.jsonl"  # With an output, a call that was stopped resumes.
    lines = store.cached(key, lambda: function(model, rows, output=output, **keywords))
    files.remove(output)
    return lines
