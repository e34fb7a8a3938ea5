"""The task calibration error, as a summary shows it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import decisions
from catto_jax.api.calibration import MAX_MATRIX_CLASSES
from catto_jax.metrics import small_samples
from catto_jax.reports.summary import Summary, with_undefined

LEAST_ROWS = 25  # For a Dirichlet map to be fitted on folds, with its penalty chosen on folds.


def with_task_error(
    summary: Summary,
    logits: Float[Array, "n classes"],
    labels: Int[np.ndarray, " n"],
    costs: Float[Array, "classes actions"],
    resamples: int,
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
        resamples=resamples,
    )
    scale = 1 if groups is None else len(groups) / (int(groups.max()) + 1)
    ends = found.interval.tolist()
    if resamples and small_samples.is_point(ends):  # No resample's map changes a decision.
        share = small_samples.unseen_share(round(len(labels) / scale))
        ends = small_samples.widened(ends, float(found.estimate), share, (0, float(np.ptp(costs))))
    intervals = {"tce": [end * scale for end in ends]} if resamples else {}
    intervals = summary.get("intervals", {}) | intervals
    return (
        summary
        | {"tce": float(found.estimate) * scale}
        | ({"intervals": intervals} if intervals else {})
    )
