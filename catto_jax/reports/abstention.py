"""The abstention threshold of `evaluate`, on the rows for which its guarantee holds."""

import jax

from catto_jax import metrics
from catto_jax.predictions.arrays import NO_LABEL, Predictions, Seen
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.reports.summary import NO_LABELS, Summary, with_undefined
from catto_jax.runtime.doubles import in_double_precision

_ALL_SEEN = (
    "the calibrator was fitted on these rows, so no guarantee would hold. Choose the threshold on "
    "other rows"
)
_MAY_BE_SEEN = (
    "the calibrator may have been fitted on some of these rows: it does not record its rows, or "
    "they have no ids and their confidences repeat. Fit and apply it again, on rows with ids"
)

_threshold = jax.jit(metrics.abstention_threshold)


@in_double_precision()
def with_abstention(
    summary: Summary, predictions: Predictions, settings: EvaluateSettings
) -> Summary:
    """A row with no confidence is never answered, so it lowers the coverage."""
    if not (target := settings.target_accuracy):
        return summary
    if not len(rows := predictions.take(predictions.labels != NO_LABEL)):
        return with_undefined(summary, {"abstention": NO_LABELS})
    labelled = len(rows)
    if not len(rows := rows.take(rows.seen != Seen.YES)):
        return with_undefined(summary, {"abstention": _ALL_SEEN})
    confidence, correct, *_ = rows.outcomes(settings.positive_class)
    confidence[~rows.has_confidence] = 0
    found = _threshold(
        confidence=confidence, correct=correct, accuracy=target, failure_rate=settings.failure_rate
    )
    if not found.coverage:
        which = "these rows"
        if len(rows) < labelled:
            which = f"the {len(rows):,} row(s) that the calibrator was not fitted on"
        reason = f"{which} cannot show an accuracy of {target:g} above any threshold"
        return with_undefined(summary, {"abstention": reason})
    rule: Summary = {name: float(value) for name, value in found._asdict().items()}
    rule |= {"n": len(rows), "target_accuracy": target}
    if len(rows) < labelled:
        rule["fitted_rows_left_out"] = labelled - len(rows)
    if (rows.seen == Seen.UNKNOWN).any():
        return summary | {"abstention": rule | {"no_guarantee": _MAY_BE_SEEN}}
    return summary | {"abstention": rule | {"failure_rate": settings.failure_rate}}
