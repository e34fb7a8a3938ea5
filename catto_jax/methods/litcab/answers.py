"""Graded answers with their hidden states, to which the layer and the baselines are fitted."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from catto_jax import metrics
from catto_jax.data.records import OpenQuestion
from catto_jax.predictions import origins
from catto_jax.predictions.calibrate import calibrate
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line

MOST_WRONG = 3


class Answer(NamedTuple):
    """The tokens whose probabilities make an answer's confidence."""

    states: Float[np.ndarray, "tokens embed"]
    tokens: Int[np.ndarray, " tokens"]


Group = Sequence[Answer]  # A question's right answer, then up to MOST_WRONG wrong ones.


@dataclasses.dataclass(frozen=True)
class Answered:
    """Questions with their greedy answers, which every method gives a confidence to."""

    questions: list[OpenQuestion]
    lines: list[Line]  # As `generate` writes them.
    answers: list[Answer]
    question_states: Float[np.ndarray, "n embed"]  # Of each prompt's last token.
    # Those whose answer is empty or ungraded, with their lines. Nothing is fitted to them.
    unrated: Sequence[tuple[OpenQuestion, Line]] = ()

    @property
    def every_line(self) -> list[Line]:
        return [*self.lines, *(line for _, line in self.unrated)]

    def with_confidence(self, confidences: Sequence[float] | np.ndarray) -> list[Line]:
        """A line for every question. Those that were not rated, or are NaN, have no confidence."""
        unread = {"confidence": None, "no_confidence": "no confidence could be read"}
        ungraded = {"confidence": None, "no_confidence": "an ungraded answer is not rated"}
        return [ungraded | line | {"confidence": None} for _, line in self.unrated] + [
            line | (unread if np.isnan(value) else {"confidence": float(value)})
            for line, value in zip(self.lines, confidences, strict=True)
        ]

    @property
    def correct(self) -> np.ndarray:
        return np.array([line["correct"] for line in self.lines], int)

    def confidence(self, whole: bool = False) -> Float[np.ndarray, " n"]:
        """The model's own: the geometric mean of an answer's probabilities, or their product."""
        means = np.array([line["confidence"] for line in self.lines])
        return means ** [len(answer.tokens) for answer in self.answers] if whole else means

    def brier(self, confidence: Float[np.ndarray, " n"]) -> float:
        scores = metrics.top_brier_score(
            confidence=jnp.asarray(confidence), correct=jnp.asarray(self.correct)
        )
        return float(scores.mean())


def platt_map(
    *answered: Answered, whole: bool = False, made_by: Sequence[origins.Origin] = ()
) -> FittedCalibrator:
    """Sets the level of the confidences, which LitCab's loss only ranks.

    It is fitted to the model's own: a layer's would flatter its training answers. `made_by` says,
    for each answer, what the map is to be used with.
    """
    columns = {
        "confidence": np.concatenate([each.confidence(whole) for each in answered]),
        "correct": np.concatenate([each.correct for each in answered]),
    }
    return calibrate(columns | ({origins.FIELD: made_by} if made_by else {}), method="platt")


def mapped(
    platt: FittedCalibrator | None, confidence: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    if not platt:
        return confidence
    return np.array([line["confidence"] for line in platt.apply({"confidence": confidence})])
