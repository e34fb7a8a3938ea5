"""The settings of `evaluate`, `calibrate`, `apply` and `decide`."""

import dataclasses
import re
from typing import Any

from catto_jax.options.base import Options, option
from catto_jax.options.inputs import COLUMNS_HELP
from catto_jax.runtime.errors import UserError

_LABELLED = ("temperature", "platt", "histogram", "isotonic", "vector", "matrix", "dirichlet")


_UNLABELLED = ("kl", "kl_vector", "kl_matrix", "daca", "daca_vector", "daca_matrix", "label_free")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionOptions(Options):
    predictions: str = option(
        "", "JSON Lines, CSV, or lm-evaluation-harness's sample logs.", required=True
    )
    columns: str = option("", COLUMNS_HELP)


def _bins() -> Any:
    return option(10, "The number of confidence bins.", at_least=1, below=1001)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(PredictionOptions):
    calibrator: str = option("", "A file from `catto calibrate`, to apply first.")
    compare_to: str = option("", "Other predictions for the same ids, for a paired comparison.")
    by: str = option("", "A field to break the figures down by.")
    positive_class: int = option(
        -1, "Judge this class's probability; -1 judges the top class's.", at_least=-1
    )
    bins: int = _bins()
    bin_midpoints: bool = option(False, "Take a bin's middle as its confidence in ECE, as LitCab.")
    acc_at: tuple[str, ...] = option(("50",), "Coverages for acc@q, in percent.")
    cov_at: tuple[str, ...] = option(("90",), "Accuracies for cov@p, in percent.")
    target_accuracy: float = option(
        0.0, "Find the abstention threshold that holds this accuracy.", at_least=0, below=1
    )
    failure_rate: float = option(
        0.05, "The chance that this threshold may fail to hold it.", above=0, below=1
    )
    resamples: int = option(
        1000, "Draws for ECE's 95% intervals; 0 gives no intervals.", at_least=0, below=100_001
    )
    seed: int = option(0, "For ECE's intervals and the noise floor.", at_least=0, below=2**31)
    report: str = option("", "An HTML page to write.")
    figures: str = option("", "A folder for the report's figures, as PDF and PNG.")

    def percentages(self, name: str) -> list[float]:
        texts = [text.rstrip("% ") for text in getattr(self, name)]
        for text in texts:
            if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) or not 1 <= float(text) <= 100:
                raise UserError(f"--{name}={text} is not allowed: give percentages from 1 to 100.")
        return list(map(float, texts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateOptions(PredictionOptions):
    output: str = option("", "The JSON file to write.", required=True)
    method: str = option(
        "auto",
        "auto changes only what the labels show to be wrong. kl to few_labels use --reference.",
        one_of=("auto", *_LABELLED, "decision", *_UNLABELLED, "few_labels", "none"),
    )
    reference: str = option("", "The base model's predictions for the same ids.")
    positive_class: int = option(
        -1,
        "The class whose probability platt, isotonic and histogram map; -1 is the top class, or "
        "both of two.",
        at_least=-1,
    )
    bins: int = _bins()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ApplyOptions(PredictionOptions):
    calibrator: str = option("", "A file from `catto calibrate`.", required=True)
    output: str = option("", "The JSON Lines file to write.", required=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecideOptions(PredictionOptions):
    output: str = option("", "The JSON Lines file to write.", required=True)
    calibrator: str = option("", "A file from `catto calibrate`, to apply first.")
    task_loss: str = option(
        "zero_one",
        "zero_one, l1, l2, abstain, or a JSON or CSV file of costs: a row for each true class.",
    )
    risk: float = option(
        0.5, "For abstain: the confidence above which answering pays.", at_least=0, below=1
    )
    resamples: int = option(
        200, "0 leaves out the 95% intervals; others give the same.", at_least=0, below=100_001
    )
