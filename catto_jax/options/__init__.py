"""Each command's settings, as frozen dataclasses. Every field is a flag."""

from catto_jax.options.base import Options
from catto_jax.options.inference import (
    ClaimsOptions,
    CompareOptions,
    GenerateOptions,
    ReplyOptions,
    SamplingOptions,
    ScoreOptions,
)
from catto_jax.options.inputs import (
    AnswerOptions,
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
from catto_jax.options.training import (
    ClusterOptions,
    ExportOptions,
    PlanOptions,
    QuickstartOptions,
    SweepOptions,
    TrainOptions,
)

__all__ = [
    "BASELINES",
    "AnswerOptions",
    "ApplyOptions",
    "CalibrateOptions",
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
    "PlanOptions",
    "QuestionOptions",
    "QuickstartOptions",
    "MethodOptions",
    "ReplyOptions",
    "SamplingOptions",
    "ScoreOptions",
    "SweepOptions",
    "TrainOptions",
]
