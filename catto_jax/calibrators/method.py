"""What a calibration method is: one object that fits, applies and describes itself.

To add one, write a subclass of `Method` and give it a line in `table.METHODS`.
"""

import abc
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from jaxtyping import Array, Float, Int

Logits = Float[Array, "n classes"]  # With `-inf` for a class that a row lacks.
Column = Float[Array, " n"]
Labels = Int[Array, " n"]
Params = dict[str, Array]

MAX_MATRIX_CLASSES = 100  # For a method that has a weight for each pair of classes.


class FitInputs(NamedTuple):
    """The rows of a fit, and the settings of `fit`."""

    values: Logits | Column  # What the method `takes`.
    labels: Labels  # Of a probability, 1 where it came true. -1 where a row has none.
    reference: Logits  # The base model's. Without columns, unless the method needs them.
    bins: int
    penalty: float | None
    coverage: float = 0.9


class Method(abc.ABC):
    """Everything that the rest of the library knows of a method.

    Attributes:
        ranks: Each parameter's number of axes. The last two axes of all have one length.
        takes: What it maps. A confidence reaches a map of logits as two classes, wrong and right.
            Of logits, a map of one probability gets the answer's, or the positive class's.
            A map of scores gets several for each answer, and gives one probability.
        needs_labels: It is fitted to labels: to the labelled rows, unless it also has a reference.
        needs_reference: It is fitted to a base model's logits for the same rows.
        needs_agreement: The two models must pick the same class in some row.
        is_per_class: Its arrays' last axis is the classes, so it serves only that many.
        sees_offset: A number added to all of a row's logits changes the result. Probabilities have
            lost that number, so they cannot stand in for logits.
        is_identity: It leaves predictions exactly as they are.
        keeps_order: Of one confidence or one score, it keeps the order, or at most reverses it.
        makes_sets: Its parameters are those of `conformal.sets`.
        max_classes: The most that `calibrate` fits it to.
        numpy_code: For a model card, the lines that return the calibrated value of one row. They
            read `params`, and `raw` (a probability) or `logits`. They may use `np`, `softmax` and,
            if it is per class, the row's number of classes `n`. Without them it cannot be exported.
    """

    ranks: Mapping[str, int]
    takes: Literal["logits", "log_probs", "probability", "scores"] = "logits"
    needs_labels = True
    needs_reference = False
    needs_agreement = False
    is_per_class = False
    sees_offset = False
    is_identity = False
    keeps_order = False
    makes_sets = False
    max_classes: float = math.inf
    numpy_code: tuple[str, ...] = ()

    @abc.abstractmethod
    def fit(self, rows: FitInputs) -> Params: ...

    @abc.abstractmethod
    def apply(self, values: Array, params: Params) -> Array:
        """A probability or scores to a probability, and all else to log-probabilities. It jits."""

    def in_range(self, params: Params) -> bool:
        """Whether a fit could have given these stored values, which are finite and fit `ranks`."""
        return True

    def warnings(self, params: Params) -> list[str]:
        """What a user should know of this fit."""
        return []
