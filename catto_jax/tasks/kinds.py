"""The kinds of task. Each turns a question's responses into votes on one or more decisions."""

import abc
import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from catto_jax import decisions
from catto_jax.grading.statements import stated_span
from catto_jax.grading.words import declines, matches, normalize
from catto_jax.predictions.thoughts import without_thoughts
from catto_jax.tasks.maps import Read, one_of

NAMED_COSTS = {
    "zero_one": decisions.zero_one_costs,
    "l1": decisions.l1_costs,
    "l2": decisions.l2_costs,
}


class Votes(NamedTuple):
    """What one question's responses come to."""

    counts: list[list[int]]  # For each decision, the samples in each class.
    labels: list[int]  # For each decision, the true class.
    losses: dict[str, float]  # Of taking each single response at its word.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    prompt: str  # `{name}` stands for a row's field, and `{choices}` for its lettered options.
    columns: str = ""  # The default of `columns`.
    max_new_tokens: int = 16

    @abc.abstractmethod
    def costs(self) -> Float[np.ndarray, "classes classes"]:
        """A row for each true class, and a column for each decision."""

    @abc.abstractmethod
    def can_read(self, response: str) -> bool: ...

    @abc.abstractmethod
    def vote(
        self, answers: Sequence[str], samples: Sequence[str], single: Mapping[str, str]
    ) -> Votes:
        """Raises `ValueError` for answers that it cannot use. `single` holds responses by name."""

    def unread_charge(self) -> str:
        """In words, what a single response loses if it cannot be read."""
        return "the loss that the task's vote gives it"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(Task):
    """One class for each question. With the loss `l1` or `l2`, classes are a rating's levels."""

    classes: Sequence[str]
    loss: str | Sequence[Sequence[float]] = "zero_one"
    read: Read | None = None  # Default: the one class that the response names.
    label: Read | None = None  # For the row's `answer`. Default: as `read`.
    replies: Sequence[str] = ()  # What the model writes for each class. Default: its name.

    def __post_init__(self) -> None:
        count = len(self.classes)
        if not 2 <= count <= 100 or isinstance(self.classes, str):
            raise ValueError("`classes` must list 2 to 100 names")
        if len(self.replies) not in (0, count):
            raise ValueError(f"`replies` must list {count} texts, one a class")
        if not self.read:
            one_of(self.classes)
        if isinstance(self.loss, str) and self.loss not in NAMED_COSTS:
            raise ValueError(f"`loss` must be {', '.join(NAMED_COSTS)} or a matrix")
        if self.costs().shape != (count, count) or not np.isfinite(self.costs()).all():
            raise ValueError(f"`loss` must hold {count} rows of {count} numbers, one a class")

    def costs(self) -> Float[np.ndarray, "classes classes"]:
        named = isinstance(self.loss, str)
        return np.array(
            NAMED_COSTS[str(self.loss)](len(self.classes)) if named else self.loss, float
        )

    def can_read(self, response: str) -> bool:
        return self._class_of(response) is not None

    def unread_charge(self) -> str:
        return f"the loss of the worst decision on its question, at most {self.costs().max():g}"

    def vote(
        self, answers: Sequence[str], samples: Sequence[str], single: Mapping[str, str]
    ) -> Votes:
        if not answers:
            raise ValueError("its list of answers is empty, and one class must be right")
        if (label := self._class_of(answers[0], self.label)) is None:
            raise ValueError(f"the answer {answers[0][:40]!r} is none of the task's classes")
        counts, costs = collections.Counter(map(self._class_of, samples)), self.costs()[label]
        picks = {name: self._class_of(text) for name, text in single.items()}
        # A response that cannot be read is not guessed at: it costs as much as the worst decision.
        losses = {name: costs.max() if i is None else costs[i] for name, i in picks.items()}
        return Votes([[counts[i] for i in range(len(self.classes))]], [label], losses)

    def _class_of(self, text: str, read: Read | None = None) -> int | None:
        index = (read or self.read or one_of(self.classes))(without_thoughts(text))
        if index is not None and index not in range(len(self.classes)):
            raise ValueError(f"the task maps {text[:40]!r} to {index!r}, which is no class's index")
        return index


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerOrAbstain(Task):
    """Give the samples' commonest answer, or abstain. A sample votes for it by giving it."""

    risk: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.risk < 1:
            raise ValueError("`risk` must be at least 0 and below 1")

    def costs(self) -> Float[np.ndarray, "classes classes"]:
        return np.array(decisions.abstention_costs(self.risk), float)

    def can_read(self, response: str) -> bool:
        return bool(_phrase(response))

    def unread_charge(self) -> str:
        return f"the loss of a wrong answer, {self.costs()[0, 1]:g}"

    def vote(
        self, answers: Sequence[str], samples: Sequence[str], single: Mapping[str, str]
    ) -> Votes:
        given = list(filter(None, map(_phrase, samples)))
        votes = collections.Counter(text for text in given if not declines(text))
        ((candidate, count),) = votes.most_common(1) or [("", 0)]
        costs, losses = self.costs(), {}
        for name, text in single.items():
            right = matches(phrase := _phrase(text), answers, exact=False)
            losses[name] = costs[int(right), int(not declines(phrase))]
        label = int(matches(candidate, answers, exact=False))
        return Votes([[len(given) - count, count]], [label], losses)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sets(Task):
    """Several answers are right. Each item that any response lists is put in the set, or not."""

    max_new_tokens: int = 32

    def costs(self) -> Float[np.ndarray, "classes classes"]:
        return np.array(decisions.zero_one_costs(2), float)

    def can_read(self, response: str) -> bool:
        return bool(_items(response))

    def unread_charge(self) -> str:
        return "the loss of an empty set, 1 for each right item that another response lists"

    def vote(
        self, answers: Sequence[str], samples: Sequence[str], single: Mapping[str, str]
    ) -> Votes:
        lists = list(filter(None, map(_items, samples)))
        picks = {name: _items(text) for name, text in single.items()}
        candidates = sorted(set().union(*lists, *picks.values()))
        right = {item for item in candidates if matches(item, answers, exact=True)}
        listed = [sum(item in items for items in lists) for item in candidates]
        return Votes(
            [[len(lists) - count, count] for count in listed],
            [int(item in right) for item in candidates],
            {name: len(items ^ right) for name, items in picks.items()},
        )


def _phrase(response: str) -> str:
    response = without_thoughts(response)
    return normalize(response[slice(*stated_span(response))].strip().partition("\n")[0])


def _items(response: str) -> set[str]:
    """Between commas or on lines, without numbering and without what leads up to a colon."""
    response = without_thoughts(response)
    body = re.sub(r"(?m)\A.*:\s*$|\A[^\n,]*:|(?:^|\s)\d+[.)](?:\s|$)", "\n", response)
    return set(filter(None, map(normalize, re.split(r"[,;\n]|\band\b", body))))
