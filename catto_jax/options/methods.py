"""The settings of `dca` and `litcab`."""

import dataclasses

from catto_jax.options.answers import AnswerOptions
from catto_jax.options.base import Options, option
from catto_jax.options.inference import new_tokens_option, num_samples_option
from catto_jax.options.inputs import ModelOptions, QuestionOptions
from catto_jax.options.training import TuningOptions
from catto_jax.runtime.errors import UserError

BASELINES = (
    "temperature",
    "platt",
    "p_ik",
    "self_consistency",
    "elicitation",
    "daca",
    "label_smoothing",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(Options):
    train_data: str = option("", "Questions to learn from.", required=True)
    eval_data: str = option("", "Held-out questions.", required=True)
    output_dir: str = option(
        "", "Where each stage's files go. The same command resumes.", required=True
    )
    max_train_rows: int = option(0, "Use so many, drawn from --seed; 0 is all.", at_least=0)
    max_eval_rows: int = option(0, "Likewise, of the held-out questions.", at_least=0)
    max_new_tokens: int = new_tokens_option(24)
    temperature: float = option(1.0, "For the samples to learn from; 0 is greedy.", at_least=0)
    seed: int = option(0, "For the rows, the samples and the training.", at_least=0, below=2**31)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DcaOptions(MethodOptions, TuningOptions, QuestionOptions, ModelOptions):
    num_samples: int = num_samples_option(1)
    over_options: bool = option(False, "Take C_i over the options, not the whole vocabulary.")
    align_to: str = option(
        "internal",
        "The number to learn: C_i, or C_i after Platt scaling on the training answers.",
        one_of=("internal", "calibrated"),
    )
    loss: str = option(
        "dpo",
        "The paper's; or ours, a cross-entropy against numbers near the target.",
        one_of=("dpo", "soft_targets"),
    )
    target_spread: float = option(15.0, "The soft targets' standard deviation, in points.", above=0)
    format_steps: int = option(0, "Updates that first teach the answer's format.", at_least=0)
    format_learning_rate: float = option(1e-4, "The rate of those updates.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_layers()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LitcabOptions(MethodOptions, AnswerOptions, ModelOptions):
    num_samples: int = num_samples_option(4)
    one_line: bool = option(False, "End a response at its first line break.")
    rank: int = option(0, "The layer's rank; 0 is full.", at_least=0)
    tied: bool = option(False, "Learn W as the output matrix times a small one: far fewer weights.")
    greedy_right_only: bool = option(
        False, "Fit the layer only to questions whose greedy answer is right."
    )
    platt: bool = option(False, "Follow the layer with Platt scaling, saved as calibrator.json.")
    loss: str = option(
        "margin",
        "The paper's, on confidences; or its code's, on cross-entropies.",
        one_of=("margin", "cross_entropy"),
    )
    learning_rate: float = option(1e-4, "Adam's rate.", above=0)
    batch_size: int = option(32, "Questions an update.", at_least=1)
    num_train_epochs: int = option(4, "Passes; the best on validation is kept.", at_least=1)
    baselines: tuple[str, ...] = option(("all",), f"all, none, or some of {', '.join(BASELINES)}.")
    reference_model: str = option("", "The base model, for the baseline daca.")
    shot_data: str = option("", "The shots are its first rows. Default: --train_data.")

    def __post_init__(self) -> None:
        if self.shots and not self.shot_data:
            object.__setattr__(self, "shot_data", self.train_data)
        super().__post_init__()

    def wants(self, baseline: str) -> bool:
        names = {name.lower() for name in self.baselines}
        if unknown := names - {"all", "none", *BASELINES}:
            raise UserError(f"--baselines: {min(unknown)!r} is none of {', '.join(BASELINES)}.")
        return bool(names & {"all", baseline})
