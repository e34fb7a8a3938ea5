"""The settings of `calibrate` and `apply`."""

from typing import TYPE_CHECKING, Any, Union

from catto_jax.data.settings import Columns, Rows, as_rows, columns_setting
from catto_jax.runtime.settings import (
    Converted,
    PathName,
    Place,
    Settings,
    argument,
    path_or_value,
    setting,
)

if TYPE_CHECKING:
    from catto_jax.predictions.calibrator_files import FittedCalibrator

CalibratorSetting = Converted[
    Union["FittedCalibrator", PathName, None], Union["FittedCalibrator", str]
]

AUTO = "auto"


def _methods() -> tuple[str, ...]:
    """The table imports JAX, which other commands' help does not."""
    from catto_jax.calibrators import METHODS

    return AUTO, *METHODS


class PredictionSettings(Settings):
    predictions: Rows = argument(
        "JSON Lines, CSV, or lm-evaluation-harness's sample logs.", kw_only=False, convert=as_rows
    )
    columns: Columns = columns_setting()


def calibrator_setting() -> Any:
    return setting("", "A file from `catto calibrate`, to apply first.", convert=path_or_value)


def bins_setting() -> Any:
    return setting(10, "The number of confidence bins.", at_least=1, below=1001)


class CalibrateSettings(PredictionSettings):
    output: Place = setting("", "The JSON file to write.", required=True)
    method: str = setting(
        AUTO,
        "auto changes only what the labels show to be wrong. Some others need `reference`.",
        one_of=_methods,
    )
    reference: Rows = setting("", "The base model's predictions for the same ids.", convert=as_rows)
    positive_class: int = setting(
        -1,
        "The class that a map of one probability, such as platt, calibrates; -1 is the top class, "
        "or both of two.",
        at_least=-1,
    )
    bins: int = bins_setting()


class ApplySettings(PredictionSettings):
    calibrator: Place = setting("", "A file from `catto calibrate`.", required=True)
    output: Place = setting("", "The JSON Lines file to write.", required=True)
