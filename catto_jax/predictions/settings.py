"""The settings of `calibrate` and `apply`."""

from typing import TYPE_CHECKING, Any, Union

from catto_jax.data.settings import Columns, Rows, as_rows, columns_setting
from catto_jax.runtime.settings import Converted, PathName, Place, Settings, argument, setting

if TYPE_CHECKING:
    from catto_jax.predictions.calibrator_files import FittedCalibrator

CalibratorSetting = Converted[
    Union["FittedCalibrator", PathName, None], Union["FittedCalibrator", str]
]

_LABELLED = ("temperature", "platt", "histogram", "isotonic", "vector", "matrix", "dirichlet")


_UNLABELLED = ("kl", "kl_vector", "kl_matrix", "daca", "daca_vector", "daca_matrix", "label_free")


class PredictionSettings(Settings):
    predictions: Rows = argument(
        "JSON Lines, CSV, or lm-evaluation-harness's sample logs.", kw_only=False, convert=as_rows
    )
    columns: Columns = columns_setting()


def bins_setting() -> Any:
    return setting(10, "The number of confidence bins.", at_least=1, below=1001)


class CalibrateSettings(PredictionSettings):
    output: Place = setting("", "The JSON file to write.", required=True)
    method: str = setting(
        "auto",
        "auto changes only what the labels show to be wrong. kl to few_labels use `reference`.",
        one_of=("auto", *_LABELLED, "decision", *_UNLABELLED, "few_labels", "none"),
    )
    reference: Rows = setting("", "The base model's predictions for the same ids.", convert=as_rows)
    positive_class: int = setting(
        -1,
        "The class whose probability platt, isotonic and histogram map; -1 is the top class, or "
        "both of two.",
        at_least=-1,
    )
    bins: int = bins_setting()


class ApplySettings(PredictionSettings):
    calibrator: str = setting("", "A file from `catto calibrate`.", required=True)
    output: Place = setting("", "The JSON Lines file to write.", required=True)
