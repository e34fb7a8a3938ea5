"""A recipe's stage of training: its pairs go to a file, and that file to the one trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.records import Prompt, Request
from catto_jax.inference.loading import open_model
from catto_jax.options import ModelOptions, TrainOptions
from catto_jax.runtime import files
from catto_jax.training.run import Finished, train


class Lesson(NamedTuple):
    prompt: Prompt
    chosen: str
    rejected: str


def tune(options: ModelOptions, folder: Path, pairs: Sequence[Lesson], **settings: Any) -> Finished:
    """Trains in `folder`, with no calibration term. The pairs are left beside it."""
    chats = bool(open_model(options).encoder.tokenizer.chat_template)
    data = folder.with_name(f"{folder.name}_pairs.jsonl")
    files.write_jsonl(data, (_row(pair, chats) for pair in pairs))
    files_of_stage = {"train_data": str(data), "eval_data": (), "output_dir": str(folder)}
    as_written = {"columns": "", "choices": "", "question_template": "", "reference_model": ""}
    changes = files_of_stage | as_written | {"calibration": "none"} | settings
    return train(options.as_(TrainOptions, **changes))


def _row(pair: Lesson, chats: bool) -> dict[str, Any]:
    prompt, *responses = pair
    if isinstance(prompt, Request) and not chats:
        prompt, responses = prompt.as_text(), [f" {str(text).lstrip()}" for text in responses]
    elif isinstance(prompt, Request):
        prompt = prompt.as_messages()
    return dict(zip(Lesson._fields, (prompt, *responses), strict=True))
