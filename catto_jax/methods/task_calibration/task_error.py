"""The task calibration error, as a summary shows it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import decisions
from catto_jax.calibrators.method import MAX_MATRIX_CLASSES
from catto_jax.reports.summary import Summary, with_undefined

LEAST_ROWS = 25  # For a Dirichlet map to be fitted on folds, with its penalty chosen on folds.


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
    intervals = {"tce": (found.interval * scale).tolist()} if with_interval else {}
    intervals = summary.get("intervals", {}) | intervals
    return (
        summary
        | {"tce": float(found.estimate) * scale}
        | ({"intervals": intervals} if intervals else {})
    )
