"""`decide`: predictions to the decisions of least expected loss."""

import logging
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from catto_jax import decisions
from catto_jax.data.readers.costs import read_costs
from catto_jax.methods.task_calibration.beliefs import LEAST_BELIEF, of_predictions, with_task_error
from catto_jax.methods.task_calibration.settings import DecideSettings
from catto_jax.metrics.small_samples import mean_interval
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.predictions.lines import prediction_lines
from catto_jax.predictions.reading import read_predictions
from catto_jax.predictions.returned import Line, Lines
from catto_jax.reports.summary import Summary, with_undefined
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.tasks.kinds import NAMED_COSTS

_log = logging.getLogger(__name__)


@takes(DecideSettings)
def decide(settings: DecideSettings) -> Lines:
    """For each prediction, the action of least expected loss (minimum Bayes risk).

    `predictions` are what `score` or `generate` returned, other rows of that form, or a file.
    `calibrator` may be what `calibrate` returned, and `task_loss` a matrix with a row for each true
    class and a column for each action.

    Returns:
        A dict for each row, in order, with `decision`, `expected_loss` and the row's other fields.
        With labels, `.summary` has the mean loss and the task calibration error.
    """
    lines = Lines()
    lines.summary = write_decisions(settings, lines)
    return lines


@in_double_precision()
def write_decisions(settings: DecideSettings, kept: list[Line] | None = None) -> Summary:
    """The lines go to any `output` one by one, unless they are also to be `kept`."""
    inputs = settings.predictions, settings.calibrator, settings.task_loss
    output = files.output_file(settings.output, *inputs) if settings.output else None
    fitted = calibrator_files.load(settings.calibrator) if settings.calibrator else None
    scores = fitted.scores if fitted else ()
    given = read_predictions(settings.predictions, settings.columns, scores=scores)
    whole = fitted.calibrated(given, warn_if_fitted_on=True) if fitted else given
    rows = whole.with_confidence()
    abstains = isinstance(settings.task_loss, str) and settings.task_loss.lower() == "abstain"
    beliefs, labels = of_predictions(rows, abstains)
    costs, allowed = _costs(settings, rows, beliefs.shape[1])
    actions = np.asarray(decisions.mbr(beliefs=beliefs, costs=costs, where=allowed))
    risks = np.asarray(decisions.expected_costs(beliefs=beliefs, costs=costs))
    risks = risks[np.arange(len(rows)), actions]

    def lines() -> Iterator[Line]:
        as_lines = fitted.lines if fitted else prediction_lines
        places = np.full(len(given) + len(given.skipped), -1)  # Of each line, among `rows`.
        places[rows.numbers] = np.arange(len(rows))
        for i, line in zip(places, as_lines(whole, given.form, settings.columns), strict=True):
            action, risk = (None, None) if i < 0 else (actions.item(i), risks.item(i))
            yield line | {"decision": action, "expected_loss": risk}

    if kept is not None:
        kept += lines()
    if output:
        files.write_jsonl(output, kept or lines())

    summary: Summary = {"output": output and str(output), "n": len(rows)}
    summary["skipped"] = len(rows.skipped)
    if len(whole) > len(rows):
        summary["no_confidence"] = len(whole) - len(rows)
    summary["expected_loss"] = float(risks.mean())
    if not (known := labels != NO_LABEL).any():
        return summary
    matrix, with_interval = np.asarray(costs), settings.resamples > 0
    losses = matrix[labels[known], actions[known]]
    summary |= {"labelled": len(losses), "loss": float(losses.mean())}
    summary["best_constant_loss"] = float(matrix[labels[known]].mean(axis=0).min())
    if with_interval:
        summary["intervals"] = {"loss": mean_interval(losses, (matrix.min(), matrix.max()))}
    if allowed is not None and not allowed.all():
        return with_undefined(summary, {"tce": "rows differ in their number of classes"})
    logits = jnp.log(jnp.maximum(beliefs[known], LEAST_BELIEF))
    return with_task_error(summary, logits, labels[known], costs, with_interval)


def _costs(
    settings: DecideSettings, rows: Predictions, classes: int
) -> tuple[Float[Array, "classes actions"], Bool[Array, "n actions"] | None]:
    """The matrix; and where the actions are the classes, those that each row has."""
    given = settings.task_loss
    if not isinstance(given, str):
        costs, place = given, "`task_loss`"
    elif given.lower() == "abstain":
        return decisions.abstention_costs(settings.risk), None
    elif named := NAMED_COSTS.get(given.lower()):
        return named(classes), None if rows.form == "confidence" else jnp.asarray(rows.present())
    elif files.local_path(given).is_file():
        costs, place = read_costs(given), given
        _log.info("%s has %d true classes and %d actions.", given, *costs.shape)
    else:
        raise UserError(
            f"`task_loss={given!r}`: name one of {', '.join(NAMED_COSTS)} and abstain, or a file "
            "that holds a cost matrix."
        )
    counts = np.full(len(rows), 2) if rows.form == "confidence" else rows.classes
    rows.refuse(
        counts != len(costs),
        lambda i: (
            f"{counts[i]} classes, but the matrix in {place} has {len(costs)} rows. Give it a row "
            "for each true class, and a column for each action."
        ),
    )
    return jnp.asarray(costs), None
