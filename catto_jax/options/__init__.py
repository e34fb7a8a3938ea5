"""Settings, as frozen dataclasses. Each field is both a flag and a Python keyword."""

from catto_jax.options.answers import AnswerOptions
from catto_jax.options.base import Options, flag_fields
from catto_jax.options.inference import (
    ClaimsOptions,
    CompareOptions,
    GenerateOptions,
    ReplyOptions,
    SamplingOptions,
    ScoreOptions,
)
from catto_jax.options.inputs import (
    DataOptions,
    HostedOptions,
    ModelOptions,
    QuestionOptions,
)
from catto_jax.options.methods import BASELINES, DcaOptions, LitcabOptions, MethodOptions
from catto_jax.options.predictions import (
    ApplyOptions,
    CalibrateOptions,
    DecideOptions,
    EvaluateOptions,
)
from catto_jax.options.table import TableOptions
from catto_jax.options.training import (
    CheckOptions,
    ClusterOptions,
    ExportOptions,
    PartialTrainOptions,
    PlanOptions,
    QuickstartOptions,
    SweepOptions,
    TrainOptions,
    TuningOptions,
)

__all__ = [
    "BASELINES",
    "AnswerOptions",
    "ApplyOptions",
    "CalibrateOptions",
    "CheckOptions",
    "ClaimsOptions",
    "ClusterOptions",
    "CompareOptions",
    "DataOptions",
    "DcaOptions",
    "DecideOptions",
    "EvaluateOptions",
    "ExportOptions",
    "GenerateOptions",
    "HostedOptions",
    "LitcabOptions",
    "ModelOptions",
    "Options",
    "PartialTrainOptions",
    "PlanOptions",
    "QuestionOptions",
    "QuickstartOptions",
    "MethodOptions",
    "ReplyOptions",
    "SamplingOptions",
    "ScoreOptions",
    "SweepOptions",
    "TableOptions",
    "TrainOptions",
    "TuningOptions",
    "flag_fields",
]
