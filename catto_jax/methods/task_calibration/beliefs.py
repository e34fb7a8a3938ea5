"""Beliefs over a task's classes, and what their miscalibration costs, as a summary shows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import decisions
from catto_jax.calibrators.confidence import as_logits
from catto_jax.calibrators.method import MAX_MATRIX_CLASSES
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.returned import Line
from catto_jax.reports.summary import Summary, with_undefined

LEAST_BELIEF = 1e-12  # A calibrator could not move a belief of 0.
LEAST_ROWS = 25  # For a Dirichlet map to be fitted on folds, with its penalty chosen on folds.


class Beliefs(NamedTuple):
    """A question has one decision or, where its answer is a set, one for each item."""

    ids: Sequence[Any]  # Of the questions.
    probs: Float[np.ndarray, "decisions classes"]
    labels: Int[np.ndarray, " decisions"]
    owners: Int[np.ndarray, " decisions"]  # Each one's question.
    single: dict[str, Float[np.ndarray, " questions"]]  # The loss of one response, by decoding.
    # What a reader should know of where they come from:
    origin: str = ""
    skipped: int = 0
    warnings: list[str] = []
    unread: dict[str, int] = {}  # By decoding, the responses that the task cannot read.
    responses: list[Line] = []

    def lines(self, abstains: bool) -> list[Line]:
        """As predictions. Of a question with several decisions, the ids are `ID/0`, `ID/1`, ..."""
        sizes = np.bincount(self.owners, minlength=len(self.ids)).tolist()
        ids = [
            id_ if size == 1 else f"{id_}/{n}"
            for id_, size in zip(self.ids, sizes, strict=True)
            for n in range(size)
        ]
        return [
            {"id": id_, "confidence": probs[1], "correct": bool(label)}
            if abstains
            else {"id": id_, "probs": probs, "label": label}
            for id_, probs, label in zip(
                ids, self.probs.tolist(), self.labels.tolist(), strict=True
            )
        ]


def of_predictions(
    rows: Predictions, abstains: bool
) -> tuple[Float[Array, "n classes"], Int[np.ndarray, " n"]]:
    """With the labels. Of a confidence, and to abstain, the classes are wrong and right."""
    if rows.form != "confidence" and not abstains:
        return jax.nn.softmax(rows.values), rows.labels
    confidence, correct, *_ = rows.outcomes()
    labels = np.nan_to_num(correct, nan=NO_LABEL).astype(int)
    return jnp.exp(as_logits(jnp.asarray(confidence))), labels


def with_task_error(
    summary: Summary,
    logits: Float[Array, "n classes"],
    labels: Int[np.ndarray, " n"],
    costs: Float[Array, "classes actions"],
    with_interval: bool,
    groups: Int[np.ndarray, " n"] | None = None,
) -> Summary:
    """The summary with TCE and its interval. With `groups`, TCE is a sum over each group."""
    if len(labels) < LEAST_ROWS or logits.shape[1] > MAX_MATRIX_CLASSES:
        reason = f"it needs {LEAST_ROWS} labelled rows, of at most {MAX_MATRIX_CLASSES} classes"
        return with_undefined(summary, {"tce": reason})
    found = decisions.task_calibration_error(
        jax.random.key(0),
        logits=logits,
        labels=jnp.asarray(labels),
        costs=costs,
        groups=None if groups is None else jnp.asarray(groups),
        resamples=int(with_interval),
    )
    scale = 1 if groups is None else len(groups) / (int(groups.max()) + 1)
    summary = summary | {"tce": float(found.estimate) * scale}
    if with_interval:
        ends = (found.interval * scale).tolist()
        summary["intervals"] = summary.get("intervals", {}) | {"tce": ends}
    return summary
