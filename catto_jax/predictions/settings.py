"""The settings of `calibrate` and `apply`."""

from typing import TYPE_CHECKING, Any, Union

from catto_jax.data.settings import Columns, Rows, as_rows, columns_setting
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import (
    Converted,
    Names,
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

AUTO, SCORES = "auto", "logistic"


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


class AbstentionSettings(Settings):
    target_accuracy: float = setting(
        0.0, "Find the abstention threshold that holds this accuracy.", at_least=0, below=1
    )
    failure_rate: float = setting(
        0.05, "The chance that this threshold may fail to hold it.", above=0, below=1
    )


class CalibrateSettings(AbstentionSettings, PredictionSettings):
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
    scores: Names = setting((), "Scores of any range to fit on and combine, by name or by column.")
    coverage: float = setting(
        0.9,
        "With `method='conformal'`, the share of sets that hold the right option.",
        above=0,
        below=1,
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.scores and (self.method not in (AUTO, SCORES) or self.reference):
            raise UserError(f"`scores` are fitted by {SCORES}. Leave out `method` and `reference`.")
        if self.method == SCORES and not self.scores:
            raise UserError(f"`method={SCORES!r}` needs `scores`, such as similarity,sequence.")
        if self.coverage != CalibrateSettings.coverage and self.method != "conformal":
            raise UserError("`coverage` is for `method='conformal'`. Add that, or leave this out.")


class ApplySettings(PredictionSettings):
    calibrator: Place = setting("", "A file from `catto calibrate`.", required=True)
    output: Place = setting("", "The JSON Lines file to write.", required=True)
