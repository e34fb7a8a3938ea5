"""The records that every layout of a file is read into."""

import dataclasses
import itertools
import math
import re
import statistics
import string
from collections.abc import Sequence
from typing import Any

LETTERS = string.ascii_uppercase
NO_SCORE = -1e9  # The logit of an option that cannot be chosen. JSON has no infinity.
TOOL_ROLES = ("tool", "function", "ipython")  # Of a turn that holds a tool's result.

# A template may have text before the first.
_LISTED_OPTION = re.compile(r"(?:^[A-Z]|\bA)\. (.*)", re.MULTILINE)

Messages = list[dict[str, Any]]  # Each has a `role` and a `content`.


@dataclasses.dataclass(frozen=True)
class Request:
    """What a user asks: a chat turn if the model has a chat template, and plain text if not."""

    text: str
    shots: tuple[tuple[str, str], ...] = ()  # Earlier requests, each with its right reply.

    def as_messages(self) -> Messages:
        texts = [*itertools.chain(*self.shots), self.text]
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": next(roles), "content": text} for text in texts]

    def as_text(self, cue: str = "\nAnswer:") -> str:
        worked = "".join(f"{asked}{cue} {reply}\n\n" for asked, reply in self.shots)
        return f"{worked}{self.text}{cue}"


Prompt = str | Messages | Request  # A plain string is continued as it stands.
Response = str | Messages
Numbers = tuple[tuple[str, float], ...]  # The numeric fields that a run's terms read, by name.


@dataclasses.dataclass(frozen=True)
class Pair:
    id: str | int
    where: str = dataclasses.field(repr=False, compare=False)
    prompt: Prompt
    chosen: Response
    rejected: Response | None  # None in data for supervised fine-tuning.
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as `tools`.
    tied: bool = dataclasses.field(default=False, repr=False)  # Its label prefers neither.
    numbers: Numbers = dataclasses.field(default=(), repr=False)

    @property
    def responses(self) -> tuple[Response, ...]:
        return (self.chosen,) if self.rejected is None else (self.chosen, self.rejected)


@dataclasses.dataclass(frozen=True)
class Question:
    """A question with a fixed set of replies: letters, the options' texts, or No and Yes."""

    id: str | int
    where: str = dataclasses.field(repr=False, compare=False)
    prompt: Prompt
    replies: tuple[str, ...]
    answer: int | None
    rotated: tuple[Prompt, ...] = ()  # For CAPE: the list begins at option 1, at option 2, ...
    numbers: Numbers = dataclasses.field(default=(), repr=False)

    @property
    def right_reply(self) -> str | None:
        return None if self.answer is None else self.replies[self.answer]

    def prediction(self, logits: list[float] | None) -> dict[str, Any]:
        """A line of a predictions file."""
        label = {} if self.answer is None else {"label": self.answer}
        return {"id": self.id, "logits": logits, **label}

    def without_empty(self, logits: Sequence[float]) -> list[float]:
        """The replies' scores, with none for an empty one. Being the shortest, it would win."""
        scores = zip(logits, self.replies, strict=True)
        return [logit if reply else NO_SCORE for logit, reply in scores]


@dataclasses.dataclass(frozen=True)
class OpenQuestion:
    """A question that the model answers in its own words."""

    id: str | int
    where: str = dataclasses.field(repr=False, compare=False)
    prompt: Prompt
    answers: tuple[str, ...] = ()  # Any of these is right. With options, the right one's letter.
    options: tuple[str, ...] = ()
    bare: Prompt = dataclasses.field(default="", repr=False)  # The prompt before any shots.
    shot_reply: str = dataclasses.field(default="", repr=False)  # Such as a worked solution.
    unanswerable: bool = dataclasses.field(default=False, repr=False)  # It lists no right answer.

    @property
    def text(self) -> str:
        """What is asked, without any shots."""
        return _text_of(self.bare or self.prompt)

    @property
    def is_labelled(self) -> bool:
        return bool(self.answers) or self.unanswerable

    @property
    def right_reply(self) -> str | None:
        if self.unanswerable:
            return self.shot_reply or "Unanswerable"
        return self.shot_reply or (self.answers[0] if self.answers else None)


@dataclasses.dataclass(frozen=True)
class Sample:
    """One response. Its tokens do not include the one that ended it, unless there is no other."""

    text: str
    logps: list[float]
    ends: list[int]  # How much of the text is written after each token.
    cut: bool = False  # By the limit on new tokens.
    tokens: Sequence[int] = ()  # An endpoint gives none.

    def spelling(self, start: int = 0, end: int | None = None) -> slice:
        """The tokens that spell part of the text; all of them, if that part is empty."""
        end = len(self.text) if end is None else end
        # A character of several bytes may take several tokens, of which the later add no text.
        spans = enumerate(itertools.pairwise([0, *self.ends]))
        found = [i for i, (a, b) in spans if b > start and min(a, b - 1) < end]
        return slice(found[0], found[-1] + 1) if found else slice(None)

    def before(self, stop: str) -> "Sample":
        """As if it had ended where that text first comes."""
        if not stop or (end := self.text.find(stop)) < 0:
            return self
        count = self.spelling(0, end).stop if end else 1
        ends = [min(each, end) for each in self.ends[:count]]
        return Sample(self.text[:end], self.logps[:count], ends, False, self.tokens[:count])

    def confidence(self, tokens: slice = slice(None)) -> float:
        """The geometric mean of those tokens' probabilities."""
        return math.exp(statistics.fmean(self.logps[tokens]))


@dataclasses.dataclass(frozen=True)
class Scored:
    """A model's log-probability of each of a question's replies, or why there are none."""

    logits: list[float] | None = None
    missing: tuple[int, ...] = ()  # The replies whose value is only an upper bound.
    skipped: str = ""


def as_messages(text: Prompt, role: str) -> Messages:
    """A plain string becomes one turn of that role."""
    if isinstance(text, Request):
        return text.as_messages()
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_blank(response: Response) -> bool:
    """Whether the model says nothing in it."""
    if isinstance(response, str):
        return not response.strip()
    replies = (turn for turn in response if turn["role"] not in ("system", "user", *TOOL_ROLES))
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in replies)


def prompt_identity(record: Pair | Question | OpenQuestion) -> str:
    """Equal for rows that ask the same, in whatever order they list their options."""
    if isinstance(record, Pair):
        prompt = record.prompt.text if isinstance(record.prompt, Request) else record.prompt
        return repr(prompt or record.responses)
    options = record.replies if isinstance(record, Question) else record.options
    return repr((stem_and_options(record.prompt), sorted(options)))


def stem_and_options(prompt: Prompt) -> tuple[list[str], list[str]]:
    """Its other lines and its lettered options, each sorted, whatever their case and spacing."""
    text = _text_of(prompt)
    parts = _LISTED_OPTION.sub("", text).splitlines(), _LISTED_OPTION.findall(text)
    stem, options = (sorted(" ".join(x.casefold().split()) for x in part) for part in parts)
    return list(filter(None, stem)), options


def _text_of(prompt: Prompt) -> str:
    if isinstance(prompt, list):
        return "\n".join(turn["content"] for turn in prompt)
    return prompt.text if isinstance(prompt, Request) else prompt
