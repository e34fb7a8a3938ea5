"""What lines of generated answers say beyond one confidence: their samples, and their faults."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from catto_jax.data.readers.cells import parse_cell, plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.predictions.arrays import Predictions

Line = Mapping[str, Any]


def sureness(sample: Line) -> tuple[bool, float]:
    """Confidence@k picks the greatest: one with no answer or no confidence only if it must."""
    confidence = sample["confidence"]
    return sample["answer"] is not None, -1.0 if confidence is None else confidence


def majority(samples: Sequence[Line]) -> Line:
    """The first sample with the commonest answer; of tied answers, the first that was given."""
    votes = collections.Counter(sample["answer"] for sample in samples)
    return max(samples, key=lambda sample: (sample["answer"] is not None, votes[sample["answer"]]))


def accuracy_of_picks(lines: Sequence[Line]) -> dict[str, float]:
    """Of each way to pick an answer. Every way is measured on the lines that are wholly graded."""
    lines = [line for line in lines if "greedy" in line and _is_graded(line)]
    right = [[sample["correct"] for sample in line["samples"]] for line in lines]
    each: dict[str, Any] = {
        "one_sample": [sum(own) / len(own) for own in right],
        "greedy": [line["greedy"]["correct"] for line in lines],
        "majority_vote": [majority(line["samples"])["correct"] for line in lines],
        "confidence_at_k": [line["correct"] for line in lines],
        "best_of_k": list(map(any, right)),
    }
    return {name: float(np.mean(values)) for name, values in each.items() if values}


def generated_lines(predictions: Predictions) -> list[Line]:
    """A line for each prediction; none at all unless every row is as `generate` writes them."""
    if predictions.form != "confidence":
        return []
    wanted, lines = set(predictions.numbers.tolist()), []
    for number, row in enumerate(predictions.rows()):
        if number in wanted:
            if not (line := _generated(row)):
                return []
            lines.append(line)
    return lines


def count_replies(lines: Sequence[Line]) -> dict[str, float]:
    """Over all samples, as `generate` counts them, with their mean length."""
    replies = [each for line in lines for each in line.get("samples", [line])]
    return {
        "replies": len(replies),
        "unread": sum(each["answer"] is None for each in replies),
        "cut": sum(bool(each.get("cut")) for each in replies),
        "mean_words": sum(len(str(x.get("text") or "").split()) for x in replies) / len(replies),
    }


def _generated(row: Row) -> Line | None:
    """A table holds the samples as JSON text, and an empty cell for what is absent."""
    if not {"text", "answer"} <= row.raw.keys():
        return None
    answer, cut = row.raw["answer"], plain_label(row.fields.get("cut")) in ("true", "1")
    line = {"answer": None if answer == "" else answer, "cut": cut, "correct": row.truth("correct")}
    line["text"] = row.raw["text"]
    samples, greedy = (parse_cell(row.fields.get(name)) for name in ("samples", "greedy"))
    if isinstance(samples, list) and samples and all(map(_is_sample, samples)):
        line["samples"] = samples
        replies = [*samples, greedy]
        if _is_sample(greedy) and all(
            x.get("correct") in (0, 1) or x.get("ungraded") for x in replies
        ):
            line["greedy"] = greedy
    return line


def _is_graded(line: Line) -> bool:
    return all(each.get("correct") in (0, 1) for each in (line, line["greedy"], *line["samples"]))


def _is_sample(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("answer", ()), str | None)
