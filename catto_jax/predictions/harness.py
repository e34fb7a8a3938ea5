"""The sample logs of lm-evaluation-harness (`--log_samples`), for multiple-choice tasks."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from catto_jax.data.readers.cells import from_cell, plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.splits import HARNESS_LOG

FIELD = "filtered_resps"  # Only these logs have it.
VALUE_FIELDS = ("resps", FIELD)


class Log:
    """One source's lines as predictions. `rows` reads it again, if one line is ambiguous."""

    def __init__(self, source: str, rows: Callable[[], Iterable[Row]]) -> None:
        self._source, self._rows = source, rows

    def as_prediction(self, row: Row) -> Row:
        """The logits are the options' summed log-probabilities, from which the harness gets `acc`.

        The document's own fields and `task` are there for `by`. In a folder of logs an id is
        `TASK/DOC_ID`, since each task counts from 0.
        """
        logits, task, number = _logits(row), _task(row), row.first("doc_id")
        number = int(number) if isinstance(number, float) and number.is_integer() else number
        in_folder = task and not row.where.startswith(f"{self._source},")
        row_id = row.fields.get("id", f"{task}/{number}" if in_folder else number)
        document = row.fields["doc"] if isinstance(row.first("doc"), dict) else {}
        fields = {name.lower(): value for name, value in document.items() if name != "missing"}
        fields |= {"task": task} | row.fields | {"id": row_id, "logits": logits}
        return Row(
            row.where, fields | {"label": self._label(row, logits)}, {"task": task} | row.raw
        )

    def _label(self, row: Row, logits: list[float]) -> int:
        readings = _readings(row, logits)
        if len(set(readings.values())) > 1 and _task(row) in self._tasks_with_text_targets:
            return readings["text"]
        if readings:
            return next(iter(readings.values()))
        right = _accuracy(row)
        if len(logits) == 2 and right in (0, 1):  # WinoGrande's options differ before the target.
            top = logits.index(max(logits))
            return top if right else 1 - top
        raise row.fault(
            f"the target {_target(row)[:40]!r} names no option that fits acc={right}. Only tasks "
            "with one right option can be read."
        )

    @functools.cached_property
    def _tasks_with_text_targets(self) -> set[str]:
        rows = (row for row in self._rows() if FIELD in row.fields)
        return {_task(row) for row in rows if _readings(row, _logits(row)).keys() == {"text"}}


def _task(row: Row) -> str:
    logs = list(HARNESS_LOG.finditer(row.where))
    return logs[-1]["task"] if logs else ""


def _requests(row: Row) -> list[tuple[str, str]]:
    """Each one's context and continuation. Older logs list them, and newer ones name them."""
    arguments = row.first("arguments")
    calls = arguments.values() if isinstance(arguments, dict) else arguments
    pairs = (
        (call.get("arg_0"), call.get("arg_1")) if isinstance(call, dict) else call
        for call in (calls if isinstance(arguments, dict | list) else ())
    )
    return [
        (str(pair[0]), str(pair[1]).strip())
        for pair in pairs
        if isinstance(pair, list | tuple) and len(pair) > 1
    ]


def _logits(row: Row) -> list[float]:
    """For mutual information the harness asks for each option again, with no context."""
    logits = [_logit(row, response) for response in row.items(FIELD, row.fields[FIELD])]
    half, requests = len(logits) // 2, _requests(row)
    has_context, texts = [bool(context) for context, _ in requests], [text for _, text in requests]
    asked_twice = half > 1 and has_context == [True] * half + [False] * half
    if "acc_mutual_info" in row.fields and len(logits) == 2 * half:
        asked_twice |= texts[:half] == texts[half:]
    if len(logits := logits[:half] if asked_twice else logits) < 2:
        raise _no_choice(row)
    return logits


def _logit(row: Row, response: Any) -> float:
    """A response is the log-probability and whether it is the greedy one, both as text."""
    try:
        return float(response[0] if isinstance(response, list) else "")
    except (IndexError, TypeError, ValueError, OverflowError):
        raise _no_choice(row) from None


def _accuracy(row: Row) -> Any:
    """1 or 0, however it is written; any other value as it is."""
    given = row.first("acc")
    return {"0": 0.0, "1": 1.0}.get(plain_label(given), given)


def _target(row: Row) -> str:
    given = row.first("target")
    listed = from_cell(given)
    if not isinstance(listed, list) or any(text == given for _, text in _requests(row)):
        return str(given).strip()
    if len(listed) != 1:
        raise row.fault(f"{len(listed)} targets. Only tasks with one right option can be read.")
    return str(listed[0]).strip()


def _readings(row: Row, logits: list[float]) -> dict[str, int]:
    """The target as an index and as an option's text, where the harness's own `acc` allows it."""
    target, right, top = _target(row), _accuracy(row), logits.index(max(logits))
    found = {}
    if (number := target.removesuffix(".0")) in map(str, range(len(logits))):
        found["index"] = int(number)
    texts = [text for _, text in _requests(row)[: len(logits)]]
    if texts.count(target) == 1:
        found["text"] = texts.index(target)
    return {way: i for way, i in found.items() if right is None or right == (i == top)}


def _no_choice(row: Row) -> Exception:
    return row.fault(
        "this log has no log-probabilities of options. Run a task whose output_type is "
        "multiple_choice."
    )
