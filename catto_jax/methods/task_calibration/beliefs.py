"""Beliefs over a task's classes: from samples' votes, exact probabilities or a predictions file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import decisions
from catto_jax.calibrators.confidence import as_logits
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.returned import Line
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.tasks.kinds import Votes

LEAST_BELIEF = 1e-12  # A calibrator could not move a belief of 0.


class Beliefs(NamedTuple):
    """A question has one decision or, where its answer is a set, one for each item."""

    ids: Sequence[Any]  # Of the questions.
    probs: Float[np.ndarray, "decisions classes"]
    labels: Int[np.ndarray, " decisions"]
    owners: Int[np.ndarray, " decisions"]  # Each one's question.
    single: dict[str, Float[np.ndarray, " questions"]]  # The loss of one response, by decoding.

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


@in_double_precision()
def from_votes(ids: Sequence[Any], votes: Sequence[Votes]) -> Beliefs:
    counts = np.array([row for each in votes for row in each.counts])
    if not counts.any():
        raise UserError(
            "No sample could be read, so there are no beliefs. Reword the task's prompt, raise "
            "`max_new_tokens`, or use a stronger model."
        )
    return Beliefs(
        ids,
        np.asarray(decisions.beliefs_from_counts(jnp.asarray(counts))),
        np.array([label for each in votes for label in each.labels]),
        np.repeat(np.arange(len(votes)), [len(each.labels) for each in votes]),
        {name: np.array([each.losses[name] for each in votes], float) for name in votes[0].losses},
    )


def from_probabilities(
    ids: Sequence[Any],
    probs: Float[np.ndarray, "n classes"],
    labels: Int[np.ndarray, " n"],
    costs: Float[np.ndarray, "classes classes"],
    *,
    abstains: bool,
) -> Beliefs:
    """A greedy response names the likeliest class, and never abstains."""
    greedy = {"greedy": costs[labels, 1 if abstains else probs.argmax(axis=1)]}
    return Beliefs(ids, np.maximum(probs, LEAST_BELIEF), labels, np.arange(len(labels)), greedy)


def of_predictions(
    rows: Predictions, abstains: bool
) -> tuple[Float[Array, "n classes"], Int[np.ndarray, " n"]]:
    """With the labels. Of a confidence, and to abstain, the classes are wrong and right."""
    if rows.form != "confidence" and not abstains:
        return jax.nn.softmax(rows.values), rows.labels
    confidence, correct, *_ = rows.outcomes()
    labels = np.nan_to_num(correct, nan=NO_LABEL).astype(int)
    return jnp.exp(as_logits(jnp.asarray(confidence))), labels
