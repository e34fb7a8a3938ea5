"""Outcomes as the figures that `evaluate` prints and the report shows."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import losses, metrics
from catto_jax.data.predictions import Outcomes

Summary = dict[str, Any]


def summarize(outcomes: Outcomes, bins: int = 10) -> Summary:
    """The metrics of the labelled rows. One that is undefined is None, with its reason."""
    labelled = ~np.isnan(outcomes.correct)
    if not labelled.any():
        names = ("accuracy", "ece", "brier", "top_brier", "nll")
        return {
            "n": len(labelled),
            "mean_confidence": float(outcomes.confidence.mean()),
            **dict.fromkeys(names),
            "undefined": dict.fromkeys(names, "no row has a label"),
        }

    confidence, correct, logp, squares = (column[labelled] for column in outcomes)
    binned = {"confidence": jnp.asarray(confidence), "correct": jnp.asarray(correct)}
    brier = losses.brier_loss(
        target_prob=jnp.asarray(np.exp(logp)), sum_squared_probs=jnp.asarray(squares)
    )
    summary: Summary = {
        "n": len(correct),
        "accuracy": float(correct.mean()),
        "mean_confidence": float(confidence.mean()),
        "ece": _decimal(metrics.expected_calibration_error(**binned, bins=bins)),
        "brier": _decimal(brier.mean()),
        "top_brier": float(np.square(confidence - correct).mean()),
        "nll": float(-logp.mean()),
    }
    undefined = {}
    if np.isnan(logp).any():
        undefined = dict.fromkeys(("brier", "nll"), "it needs the probability of every class")
    elif np.isinf(logp).any():
        undefined = {"nll": "a row gives its label probability 0"}
    if undefined:
        summary |= dict.fromkeys(undefined) | {"undefined": undefined}
    if not labelled.all():
        summary["unlabelled"] = int((~labelled).sum())
    table = metrics.reliability(**binned, bins=bins)
    summary["reliability"] = {name: column.tolist() for name, column in table._asdict().items()}
    return summary


def figures(summary: Summary) -> Summary:
    """A summary without the bins of its diagram."""
    return {name: value for name, value in summary.items() if name != "reliability"}


def _decimal(value: Any) -> float:
    """A float32 with no more digits than it holds."""
    return float(str(np.float32(value)))
