"""The abstention threshold of `catto evaluate`, on the rows for which its guarantee holds."""

import jax

from catto_jax import metrics
from catto_jax.options import EvaluateOptions
from catto_jax.predictions.arrays import NO_LABEL, Predictions
from catto_jax.reports.summary import NO_LABELS, Summary, with_undefined
from catto_jax.runtime.doubles import in_double_precision

_threshold = jax.jit(metrics.abstention_threshold)


@in_double_precision()
def with_abstention(
    summary: Summary, predictions: Predictions, options: EvaluateOptions
) -> Summary:
    """A row with no confidence is never answered, so it lowers the coverage."""
    if not (target := options.target_accuracy):
        return summary
    if not len(rows := predictions.take(predictions.labels != NO_LABEL)):
        return with_undefined(summary, {"abstention": NO_LABELS})
    confidence, correct, *_ = rows.outcomes(options.positive_class)
    confidence[~rows.has_confidence] = 0
    found = _threshold(
        confidence=confidence, correct=correct, accuracy=target, failure_rate=options.failure_rate
    )
    if not found.coverage:
        reason = f"these rows cannot show an accuracy of {target:g} above any threshold"
        return with_undefined(summary, {"abstention": reason})
    rule = {name: float(value) for name, value in found._asdict().items()}
    rule |= {"target_accuracy": target, "failure_rate": options.failure_rate}
    return summary | {"abstention": rule}
