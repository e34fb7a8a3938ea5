"""The settings of `compare` and `decide`."""

from catto_jax.data.settings import Columns, columns_setting
from catto_jax.inference.settings import (
    ModelSetting,
    SamplingSettings,
    as_model,
    new_tokens_setting,
    num_samples_setting,
)
from catto_jax.predictions.settings import PredictionSettings
from catto_jax.runtime.settings import argument, setting


class CompareSettings(SamplingSettings):
    task: str = setting("", "A task's name, or a Python file that defines TASK.", required=True)
    model: ModelSetting = argument(
        "A Hub name or a folder. Give it and `data`, or else `predictions`.",
        kw_only=False,
        default="",
        convert=as_model,
    )
    data: str = setting("", "The task's questions, with answers.")
    predictions: str = setting("", "Labelled predictions of the task, to take the beliefs from.")
    beliefs: str = setting(
        "samples",
        "Count the votes of samples, or take the exact probability of each class's reply.",
        one_of=("samples", "exact"),
    )
    output_dir: str = setting("", "Where the samples, the table and the report go.", required=True)
    columns: Columns = columns_setting(" Default: the task's.")
    max_rows: int = setting(0, "Use so many rows, drawn from `seed`; 0 is all.", at_least=0)
    num_samples: int = num_samples_setting(16, at_least=2)
    max_new_tokens: int = new_tokens_setting(0, " 0 takes the task's.")
    num_beams: int = setting(4, "For the baseline of beam search.", at_least=2, below=65)


class DecideSettings(PredictionSettings):
    output: str = setting("", "The JSON Lines file to write.", required=True)
    calibrator: str = setting("", "A file from `catto calibrate`, to apply first.")
    task_loss: str = setting(
        "zero_one",
        "zero_one, l1, l2, abstain, or a JSON or CSV file of costs: a row for each true class.",
    )
    risk: float = setting(
        0.5, "For abstain: the confidence above which answering pays.", at_least=0, below=1
    )
    resamples: int = setting(
        200, "0 leaves out the 95% intervals; others give the same.", at_least=0, below=100_001
    )
