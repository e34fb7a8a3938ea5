"""The settings of `compare` and `decide`."""

import contextlib
import os
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import ArrayLike

from catto_jax.data.settings import Columns, Rows, as_rows, columns_setting
from catto_jax.inference.settings import (
    ModelSetting,
    SamplingSettings,
    as_model,
    new_tokens_setting,
    num_samples_setting,
)
from catto_jax.predictions.settings import CalibratorSetting, PredictionSettings, calibrator_setting
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import Converted, PathName, Place, argument, path_or_value, setting

if TYPE_CHECKING:
    from catto_jax.tasks import Task


class CompareSettings(SamplingSettings):
    task: Converted[Union["Task", PathName], Union["Task", str]] = argument(
        "A task's name, or a Python file that defines TASK.", kw_only=True, convert=path_or_value
    )
    model: ModelSetting = argument(
        "A Hub name or a folder. Give it and `data`, or else `predictions`.",
        kw_only=False,
        default="",
        convert=as_model,
    )
    data: Rows = argument(
        "The task's questions, with answers.", kw_only=False, default="", convert=as_rows
    )
    predictions: Rows = setting(
        "", "Labelled predictions of the task, to take the beliefs from.", convert=as_rows
    )
    beliefs: str = setting(
        "samples",
        "Count the votes of samples, or take the exact probability of each class's reply.",
        one_of=("samples", "exact"),
    )
    output_dir: Place = setting(
        "", "Where the samples, the table and the report go.", required=True
    )
    columns: Columns = columns_setting(" Default: the task's.")
    max_rows: int = setting(0, "Use so many rows, drawn from `seed`; 0 is all.", at_least=0)
    num_samples: int = num_samples_setting(16, at_least=2)
    max_new_tokens: int = new_tokens_setting(0, " 0 takes the task's.")
    num_beams: int = setting(4, "For the baseline of beam search.", at_least=2, below=65)

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.predictions and (self.model or self.data):
            raise UserError("`predictions` takes the place of `model` and `data`. Give one kind.")
        for name in ("model", "data"):
            if not (self.predictions or getattr(self, name)):
                raise UserError(f"`{name}` is required, unless `predictions` gives the beliefs.")
        if not (self.predictions or self.beliefs == "exact" or self.temperature):
            raise UserError("Beliefs come from samples, so `temperature` must be above 0.")


def _as_loss(given: Any, name: str) -> str | np.ndarray:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    with contextlib.suppress(TypeError, ValueError):
        costs = np.array(given, float)
        if costs.ndim == 2 and min(costs.shape) >= 2 and np.isfinite(costs).all():
            return costs
    raise BadKeyword(
        f"`{name}` is no cost matrix. Give a row of finite numbers for each true class, with one "
        "for each action, as in [[0, 1], [5, 0]]."
    )


class DecideSettings(PredictionSettings):
    output: Place = setting("", "The JSON Lines file to write.", required=True)
    calibrator: CalibratorSetting = calibrator_setting()
    task_loss: Converted[PathName | ArrayLike | None, str | np.ndarray] = setting(
        "zero_one",
        "zero_one, l1, l2, abstain, or a JSON or CSV file of costs: a row for each true class.",
        convert=_as_loss,
    )
    risk: float = setting(
        0.5, "For abstain: the confidence above which answering pays.", at_least=0, below=1
    )
    resamples: int = setting(
        200, "0 leaves out the 95% intervals; others give the same.", at_least=0, below=100_001
    )
