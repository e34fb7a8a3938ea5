"""The settings of `evaluate`."""

import re

from catto_jax.data.settings import Rows, as_rows
from catto_jax.predictions.settings import (
    AbstentionSettings,
    CalibratorSetting,
    PredictionSettings,
    bins_setting,
    calibrator_setting,
)
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Names, Place, setting


class EvaluateSettings(AbstentionSettings, PredictionSettings):
    calibrator: CalibratorSetting = calibrator_setting()
    compare_to: Rows = setting(
        "", "Other predictions for the same ids, for a paired comparison.", convert=as_rows
    )
    by: str = setting("", "A field to break the figures down by.")
    positive_class: int = setting(
        -1, "Judge this class's probability; -1 judges the top class's.", at_least=-1
    )
    bins: int = bins_setting()
    bin_midpoints: bool = setting(False, "Take a bin's middle as its confidence in ECE, as LitCab.")
    acc_at: Names = setting(("50",), "Coverages for acc@q, in percent.")
    cov_at: Names = setting(("90",), "Accuracies for cov@p, in percent.")
    resamples: int = setting(
        1000, "Draws for ECE's 95% intervals; 0 gives no intervals.", at_least=0, below=100_001
    )
    seed: int = setting(0, "For ECE's intervals and the noise floor.", at_least=0, below=2**31)
    report: Place = setting("", "An HTML page to write.")
    figures: Place = setting("", "A folder for the report's figures, as PDF and PNG.")

    def check_combinations(self) -> None:
        super().check_combinations()
        for name in ("acc_at", "cov_at"):
            self.percentages(name)

    def percentages(self, name: str) -> list[float]:
        texts = [text.rstrip("% ") for text in getattr(self, name)]
        for text in texts:
            if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) or not 1 <= float(text) <= 100:
                raise UserError(f"`{name}={text}` is not allowed: give percentages from 1 to 100.")
        return list(map(float, texts))
