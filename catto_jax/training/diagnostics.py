"""An update's figures, and the stop when one of them is not finite."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from catto_jax.runtime.errors import Diverged
from catto_jax.training.objective import Metrics
from catto_jax.training.recipe import Packed, Recipe

Line = dict[str, Any]  # Of the log.


def checked_figures(recipe: Recipe, packed: Packed, metrics: Metrics) -> Line:
    """Raises if the update's loss or gradient was not finite."""
    step = packed.step
    line: Line = {"step": step, "loss": float(metrics["loss"])}
    line |= recipe.with_ties(packed.objective.named(metrics), step - 1)
    line["grad_norm"] = float(metrics["grad_norm"])
    if "loads" in metrics:
        line |= _use_of_experts(np.asarray(metrics["loads"]))
    names = (term.name for term in packed.objective.terms)
    faulty = [name for name in names if not math.isfinite(line[f"{name}_loss"])]
    require_finite(recipe, step, "loss", line["loss"], faulty)
    require_finite(recipe, step, "gradient", line["grad_norm"])
    return line


def _use_of_experts(loads: Float[np.ndarray, "layers experts"]) -> Line:
    """Means over the layers: the busiest expert's tokens over the mean, and the share with none."""
    busiest = loads.max(axis=1) / loads.mean(axis=1)
    return {"experts/busiest": float(busiest.mean()), "experts/idle": float((loads == 0).mean())}


def require_finite(
    recipe: Recipe, step: int, what: str, value: float, terms: Sequence[str] = ()
) -> None:
    """`terms` are those that are known to be the cause."""
    if math.isfinite(value):
        return
    own = [term.name for term in recipe.schedule.own_terms if term.is_used]
    cause = f", in the term {terms[0]!r}" if terms else ""
    message = f"Stopped at update {step}: the {what} became {value}, which is not finite{cause}."
    if recipe.folder:
        message += f" Checkpoints from before it are kept in {recipe.folder.path}, if any were due."
    if suspects := [repr(name) for name in own if name in terms or not terms]:
        message += f" Check what {' and '.join(suspects)} can give on your data."
    where = " in a new `output_dir`" if recipe.folder else ""
    raise Diverged(f"{message} Try a lower `learning_rate`{where}.")
