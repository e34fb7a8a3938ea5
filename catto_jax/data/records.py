"""The records that every layout of a file is read into."""

import dataclasses
import string
from typing import Any

LETTERS = string.ascii_uppercase

Messages = list[dict[str, Any]]  # Each has a `role` and a `content`.


@dataclasses.dataclass(frozen=True)
class Request:
    """What a user asks: a chat turn if the model has a chat template, and plain text if not."""

    text: str


Prompt = str | Messages | Request  # A plain string is continued as it stands.
Response = str | Messages


@dataclasses.dataclass(frozen=True)
class Pair:
    id: str | int
    where: str = dataclasses.field(repr=False, compare=False)
    prompt: Prompt
    chosen: Response
    rejected: Response
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as `tools`.


@dataclasses.dataclass(frozen=True)
class Question:
    """A multiple-choice question, which is answered with the option's letter."""

    id: str | int
    where: str = dataclasses.field(repr=False, compare=False)
    prompt: Prompt
    options: int
    answer: int | None


def is_blank(response: Response) -> bool:
    if isinstance(response, str):
        return not response.strip()
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in response)
