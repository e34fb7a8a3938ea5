"""From beliefs over latent classes to decisions, and what miscalibration costs them."""

from catto_jax.decisions.risk import (
    abstention_costs,
    behavioural_alignment_score,
    beliefs_from_counts,
    expected_costs,
    l1_costs,
    l2_costs,
    mbr,
    most_confident_of,
    zero_one_costs,
)
from catto_jax.decisions.task_error import TaskError, excess_cost, task_calibration_error

__all__ = [
    "TaskError",
    "abstention_costs",
    "behavioural_alignment_score",
    "beliefs_from_counts",
    "excess_cost",
    "expected_costs",
    "l1_costs",
    "l2_costs",
    "mbr",
    "most_confident_of",
    "task_calibration_error",
    "zero_one_costs",
]
