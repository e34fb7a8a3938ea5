"""Any model's predictions as arrays, and what the metrics need of them."""

import dataclasses
import enum
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from catto_jax.data.readers.rows import Row
from catto_jax.runtime.errors import UserError

NO_LABEL = -1

# Confidences that are equal but for rounding must tie, or their order would depend on the form.
_DECIMALS = 12


class Seen(enum.IntEnum):
    """Whether the calibrator of a row was fitted on that row. Of several, the highest holds."""

    NO = 0
    UNKNOWN = 1
    YES = 2


class Outcomes(NamedTuple):
    """One entry for each prediction; NaN where the prediction does not say."""

    confidence: Float[np.ndarray, " n"]
    correct: Float[np.ndarray, " n"]
    target_logp: Float[np.ndarray, " n"]
    sum_squared_probs: Float[np.ndarray, " n"]

    def take(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The rows of one file that hold a prediction."""

    source: str
    form: str  # "logits", "probs" or "confidence".
    # Logits or log-probabilities, with `-inf` past a row's classes; or confidence.
    values: Float[np.ndarray, "n classes"] | Float[np.ndarray, " n"]
    classes: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, " n"]  # With confidences, 1 for right and 0 for wrong.
    ids: np.ndarray  # Of strings, or of None.
    groups: np.ndarray  # Of strings: the field that the caller asked for.
    bounded: Bool[np.ndarray, " n"]  # An option's value is only an upper bound.
    has_confidence: Bool[np.ndarray, " n"]  # A row without one counts in accuracy alone.
    ungraded: Bool[np.ndarray, " n"]  # It has no label because the grader gave no verdict.
    seen: Int[np.ndarray, " n"]  # A `Seen`; NO for a row that is not calibrated.
    numbers: Int[np.ndarray, " n"]  # Each one's place among `rows()`.
    rows: Callable[[], Iterator[Row]]  # Reads the source again, so that rows need not be held.
    skipped: tuple[str | None, ...]  # The ids of the rows that were never scored.
    origins: Mapping[str, Any]  # The rows' `models`, and how they were `asked`, if they say.
    scores: Float[np.ndarray, "n scores"]  # Of any range. NaN in a row that has no confidence.
    score_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def row(self, index: int) -> Row:
        return next(itertools.islice(self.rows(), int(self.numbers[index]), None))

    def refuse(self, faulty: Bool[np.ndarray, " n"], message: Callable[[int], str]) -> None:
        """Raises for the first of the faulty rows, if there is one."""
        if count := np.count_nonzero(faulty):
            first = int(faulty.argmax())
            more = f" ({count - 1:,} more row(s) are like it.)" if count > 1 else ""
            raise self.row(first).fault(message(first) + more)

    def check_class(self, positive_class: int) -> None:
        if self.form == "confidence" or self.classes.min() <= positive_class:
            raise UserError(
                f"`positive_class={positive_class}`: not every row of {self.source} has that "
                "class. Count classes from 0."
            )

    def take(self, rows: np.ndarray) -> "Predictions":
        columns = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return dataclasses.replace(self, **columns)

    def with_confidence(self) -> "Predictions":
        """The rows that a calibration figure, a fit or a decision can use: at least one."""
        if not self.has_confidence.any():
            raise UserError(
                f"{self.source}: no row has a confidence. Its replies are empty, or their "
                "'no_confidence' fields say why."
            )
        return self.take(self.has_confidence)

    def present(self) -> Bool[np.ndarray, "n classes"]:
        return np.arange(self.values.shape[1])[None] < self.classes[:, None]

    def log_probs(self) -> Float[np.ndarray, "n classes"]:
        """Probabilities stay as the file gives them, though rounding may have moved their sum."""
        return log_softmax(self.values) if self.form == "logits" else self.values

    def outcomes(self, positive_class: int = NO_LABEL) -> Outcomes:
        if self.form != "confidence":
            found = outcomes_of(self.log_probs(), self.labels, positive_class)
        else:
            unknown = np.full(len(self), np.nan)
            correct = np.where(self.labels == NO_LABEL, np.nan, self.labels)
            found = Outcomes(self.values.round(_DECIMALS), correct, unknown, unknown)
        return found._replace(confidence=np.where(self.has_confidence, found.confidence, np.nan))

    def fingerprint(self) -> str:
        """Changes with any value, but not with the order of the rows."""
        tops = np.sort(self.values.reshape(len(self), -1).max(axis=1))
        return hashlib.sha256(tops.astype("<f4").tobytes()).hexdigest()[:32]


def log_softmax(logits: Float[np.ndarray, "n classes"]) -> Float[np.ndarray, "n classes"]:
    with np.errstate(over="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def padded(
    flat: Sequence[float] | np.ndarray, lengths: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n classes"]:
    """Rows of unequal lengths, laid end to end, as one array with `-inf` after each."""
    present = np.arange(lengths.max())[None] < lengths[:, None]
    table = np.full(present.shape, -np.inf)
    table[present] = flat
    return table


def outcomes_of(
    log_probs: Float[np.ndarray, "n classes"],
    labels: Int[np.ndarray, " n"],
    positive_class: int = NO_LABEL,
) -> Outcomes:
    """The answer is `positive_class`, or else the top class; of tied classes, the first."""
    rows, probs, known = np.arange(len(labels)), np.exp(log_probs), labels != NO_LABEL
    answers = log_probs.argmax(axis=1) if positive_class == NO_LABEL else positive_class
    return Outcomes(
        probs[rows, answers].round(_DECIMALS),
        np.where(known, labels == answers, np.nan),
        np.where(known, log_probs[rows, labels], np.nan),
        np.square(probs).sum(axis=1),
    )


def outcomes_of_options(logits: Sequence[Sequence[float]], labels: Sequence[int]) -> Outcomes:
    table = padded(np.concatenate(logits), np.array(list(map(len, logits))))
    return outcomes_of(log_softmax(table), np.array(labels))


def outcomes_of_answers(lines: Sequence[Mapping[str, Any]]) -> Outcomes:
    """A `confidence` that is null, and a `correct` that is absent, become NaN."""
    confidence = np.array([line["confidence"] for line in lines], float)
    correct = np.array([line.get("correct") for line in lines], float)
    unknown = np.full(len(lines), np.nan)
    return Outcomes(confidence.round(_DECIMALS), correct, unknown, unknown)


def match(first: Predictions, second: Predictions) -> tuple[Predictions, Predictions]:
    """The rows of both, paired by id, in the order of the first. Skipped ids leave both."""
    for each in (first, second):
        each.refuse(
            np.equal(each.ids, None),  # type: ignore[call-overload]
            lambda _: (
                "no 'id', by which two files are matched. Add one, or name the fields that "
                "tell rows apart, as in `columns='id=subject+row'`."
            ),
        )
    for each, other in ((first, second), (second, first)):
        known = {*other.ids, *other.skipped}
        each.refuse(
            np.array([id_ not in known for id_ in each.ids]),
            lambda i, each=each, other=other: (  # type: ignore[misc]
                f"the id {each.ids[i][:80]!r} is not in {other.source}. Give both files the same "
                "questions."
            ),
        )
    place = {id_: i for i, id_ in enumerate(second.ids)}
    partners = np.array([place.get(id_, -1) for id_ in first.ids])
    if not (paired := partners >= 0).any():
        raise UserError(f"No id was scored in both {first.source} and {second.source}.")
    first = dataclasses.replace(first.take(paired), skipped=(*first.skipped, *first.ids[~paired]))
    second = second.take(partners[paired])

    if "confidence" not in (first.form, second.form):
        both = (first.labels != NO_LABEL) & (second.labels != NO_LABEL)
        second.refuse(
            (first.classes != second.classes) | both & (first.labels != second.labels),
            lambda i: (
                f"its label or its number of options is not that of the same id in "
                f"{first.row(i).where}. Score both models on one file of questions."
            ),
        )
    return first, second
