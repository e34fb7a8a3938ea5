"""The sample logs of lm-evaluation-harness (`--log_samples`), for multiple-choice tasks."""

import re
from typing import Any

from catto_jax.data.readers.rows import Row

FIELD = "filtered_resps"  # Only these logs have it.
VALUE_FIELDS = ("resps", FIELD)

_TASK = re.compile(r"samples_([^/\\]+?)_\d{4}-\d\d-\d\dT[^/\\]*$")


def as_prediction(row: Row, source: str) -> Row:
    """The logits are the options' summed log-probabilities, from which the harness gets `acc`.

    The document's own fields and `task` are there for `--by`. In a folder of logs an id is
    `TASK/DOC_ID`, since each task counts from 0.
    """
    logits = [_logit(row, response) for response in row.items(FIELD, row.fields[FIELD])]
    if len(logits) < 2:
        raise _no_choice(row)
    task = match[1] if (match := _TASK.search(row.where)) else ""
    number = row.first("doc_id")
    row_id = number if row.where.startswith(f"{source},") or not task else f"{task}/{number}"
    document = row.fields["doc"] if isinstance(row.first("doc"), dict) else {}
    fields = {name.lower(): value for name, value in document.items() if name != "missing"}
    fields |= {"task": task} | row.fields | {"id": row.fields.get("id", row_id), "logits": logits}
    return Row(row.where, fields | {"label": _label(row, logits)}, {"task": task} | row.raw)


def _logit(row: Row, response: Any) -> float:
    """A response is the log-probability and whether it is the greedy one, both as text."""
    try:
        return float(response[0] if isinstance(response, list) else "")
    except (IndexError, TypeError, ValueError, OverflowError):
        raise _no_choice(row) from None


def _label(row: Row, logits: list[float]) -> int:
    """The target is an index or an option's text. The harness's own `acc` confirms the reading."""
    target, right, top = str(row.first("target")).strip(), row.first("acc"), max(logits)
    arguments = row.first("arguments")
    calls = arguments.values() if isinstance(arguments, dict) else ()
    texts = [str(call.get("arg_1")).strip() for call in calls if isinstance(call, dict)]
    readings = [i for i in range(len(logits)) if str(i) == target]
    readings += [texts.index(target)] if texts.count(target) == 1 else []
    if len(logits) == 2 and right is not None:  # WinoGrande's options differ before the target.
        readings += [0, 1]
    for label in readings:
        if right is None or right == (label == logits.index(top)):
            return label
    raise row.fault(
        f"the target {target[:40]!r} names no option that fits acc={right}. Only tasks with one "
        "right option can be read."
    )


def _no_choice(row: Row) -> Exception:
    return row.fault(
        "this log has no log-probabilities of options. Run a task whose output_type is "
        "multiple_choice."
    )
