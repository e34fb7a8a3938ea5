"""A predictions file to decisions."""

import logging
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax import decisions
from catto_jax.data.readers.costs import read_costs
from catto_jax.data.readers.rows import parse_columns
from catto_jax.methods.task_calibration.beliefs import LEAST_BELIEF, of_predictions
from catto_jax.methods.task_calibration.settings import DecideSettings
from catto_jax.methods.task_calibration.task_error import with_task_error
from catto_jax.metrics.small_samples import mean_interval
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.lines import prediction_lines
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.summary import Summary, with_undefined
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.tasks.kinds import NAMED_COSTS

_log = logging.getLogger(__name__)


@in_double_precision()
def decide(options: DecideSettings) -> Summary:
    """Writes one line for each input row, in input order, with the row's other fields."""
    output = files.output_file(options.output, options.predictions, options.calibrator)
    stored = options.calibrator and calibrator_files.load(options.calibrator)
    given = read_predictions(options.predictions, options.columns)
    whole = stored.calibrated(given, warn_if_fitted_on=True) if stored else given
    rows = whole.with_confidence()
    abstains = options.task_loss.lower() == "abstain"
    beliefs, labels = of_predictions(rows, abstains)
    costs, allowed = _costs(options, rows, beliefs.shape[1])
    actions = np.asarray(decisions.mbr(beliefs=beliefs, costs=costs, where=allowed))
    risks = np.asarray(decisions.expected_costs(beliefs=beliefs, costs=costs))
    risks = risks[np.arange(len(rows)), actions]

    def lines() -> Iterator[dict[str, Any]]:
        chosen = zip(actions.tolist(), risks.tolist(), strict=True)
        found = dict(zip(rows.numbers.tolist(), chosen, strict=True))
        plain = prediction_lines(whole, given.form, parse_columns(options.columns))
        for i, line in enumerate(
            stored.lines(whole, given.form, options.columns) if stored else plain
        ):
            action, risk = found.get(i, (None, None))
            yield line | {"decision": action, "expected_loss": risk}

    files.write_jsonl(output, lines())
    result = {"output": str(output), "n": len(rows), "skipped": len(rows.skipped)}
    if len(whole) > len(rows):
        result["no_confidence"] = len(whole) - len(rows)
    result["expected_loss"] = float(risks.mean())
    if not (known := labels != NO_LABEL).any():
        return result
    losses = np.asarray(costs)[labels[known], actions[known]]
    result |= {"labelled": int(known.sum()), "loss": float(losses.mean())}
    result["best_constant_loss"] = float(np.asarray(costs)[labels[known]].mean(axis=0).min())
    if options.resamples:
        bounds = float(costs.min()), float(costs.max())
        result["intervals"] = {"loss": mean_interval(losses, bounds)}
    if allowed is not None and not allowed.all():
        return with_undefined(result, {"tce": "rows differ in their number of classes"})
    logits = jnp.log(jnp.maximum(beliefs[known], LEAST_BELIEF))
    return with_task_error(result, logits, labels[known], costs, options.resamples > 0)


def _costs(
    options: DecideSettings, rows: Predictions, classes: int
) -> tuple[Float[Array, "classes actions"], Any]:
    """The matrix; and where the actions are the classes, those that each row has."""
    name = options.task_loss.lower()
    if name == "abstain":
        return decisions.abstention_costs(options.risk), None
    if name in NAMED_COSTS:
        return NAMED_COSTS[name](classes), None if rows.form == "confidence" else rows.present()
    if not files.local_path(options.task_loss).is_file():
        raise UserError(
            f"`task_loss={options.task_loss!r}`: name one of {', '.join(NAMED_COSTS)} and abstain, "
            "or a file that holds a cost matrix."
        )
    costs = read_costs(options.task_loss)
    _log.info("%s has %d true classes and %d actions.", options.task_loss, *costs.shape)
    counts = np.full(len(rows), 2) if rows.form == "confidence" else rows.classes
    rows.refuse(
        counts != len(costs),
        lambda i: (
            f"{counts[i]} classes, but the matrix in {options.task_loss} has {len(costs)} rows. "
            "Give it a row for each true class, and a column for each action."
        ),
    )
    return jnp.asarray(costs), None
