"""The settings of `score`, `generate`, `compare` and `claims`."""

import dataclasses
from typing import Any

from catto_jax.options.answers import AnswerOptions
from catto_jax.options.base import Options, option
from catto_jax.options.inputs import (
    COLUMNS_HELP,
    DataOptions,
    HostedOptions,
    ModelOptions,
    ShotOptions,
)
from catto_jax.runtime.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOptions(Options):
    litcab: str = option("", "A layer from `catto litcab`, which changes the probabilities.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdjustedOptions(LayerOptions, HostedOptions):
    calibrator: str = option("", "A file from `catto calibrate`, to apply to the output.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.litcab and self.base_url:
            raise UserError("--litcab needs the model's hidden states, which no endpoint gives.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplyOptions(LayerOptions, ModelOptions):
    """How a local model scores replies."""

    max_length: int = option(
        0, "The most tokens in a prompt with one response; 0 is the model's context.", at_least=0
    )
    length_norm: str = option(
        "none",
        "What an option's log-probability is divided by, with --answer_by=text.",
        one_of=("none", "tokens", "characters"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(AdjustedOptions, ShotOptions, DataOptions, ReplyOptions):
    data: str = option("", "Pairs or questions: a file, a folder or a Hub data set.", required=True)
    output: str = option("", "The JSON Lines file to write.", required=True)
    keep: tuple[str, ...] = option((), "Fields to copy to the output, for `evaluate --by`.")
    cape: bool = option(False, "Average over every rotation of the options' order.")
    top_logprobs: int = option(20, "Tokens that an endpoint is asked to list.", at_least=1)
    cache_states: bool = option(False, "Share the lower layers' output with runs, in --cache_dir.")
    cache_dir: str = option("", "With --cache_states, the folder that those runs were given.")
    lora_layers: int = option(
        0, "With --cache_states, the last layers, which those runs adapt.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cache_states == bool(self.cache_dir) == bool(self.lora_layers):
            raise UserError(
                "--cache_states, --cache_dir and --lora_layers go together: give those of the run."
            )
        if self.cache_states and self.base_url:
            raise UserError("--cache_states needs hidden states, which no endpoint gives.")


def num_samples_option(default: int, at_least: int = 1) -> Any:
    return option(default, "Responses to draw for each question.", at_least=at_least, below=1025)


def new_tokens_option(default: int, more: str = "") -> Any:
    return option(default, f"The most tokens in a response.{more}", at_least=min(default, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions(HostedOptions, ModelOptions):
    num_samples: int = num_samples_option(1)
    max_new_tokens: int = new_tokens_option(64)
    temperature: float = option(1.0, "Divides the logits; 0 is greedy.", at_least=0)
    top_k: int = option(0, "Draw from this many likeliest tokens; 0 is all.", at_least=0)
    top_p: float = option(1.0, "Draw from the fewest tokens that hold this share.", above=0)
    seed: int = option(0, "For the samples.", at_least=0, below=2**31)
    one_line: bool = option(False, "End a response at its first line break.")
    batch_size: int = option(0, "Prompts at a time; 0 chooses.", at_least=0)
    amateur_model: str = option(
        "", "Contrastive decoding's weaker model. Default: --model, shown the last token alone."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p > 1:
            raise UserError(f"--top_p={self.top_p} is not allowed: it is a fraction, at most 1.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(AdjustedOptions, SamplingOptions, AnswerOptions):
    data: str = option("", "Questions: a file, a folder or a Hub data set.", required=True)
    output: str = option("", "The JSON Lines file to write.", required=True)
    stop: str = option("", "A response ends before this text, such as 'Question:'.")
    num_beams: int = option(1, "Above 1, beam search in place of sampling.", at_least=1, below=65)
    contrastive: bool = option(False, "Contrastive decoding in place of sampling.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions(SamplingOptions):
    task: str = option("", "A task's name, or a Python file that defines TASK.", required=True)
    model: str = option("", "A Hub name or a folder. Give it and --data, or else --predictions.")
    data: str = option("", "The task's questions, with answers.")
    predictions: str = option("", "Labelled predictions of the task, to take the beliefs from.")
    beliefs: str = option(
        "samples",
        "Count the votes of samples, or take the exact probability of each class's reply.",
        one_of=("samples", "exact"),
    )
    output_dir: str = option("", "Where the samples, the table and the report go.", required=True)
    columns: str = option("", f"{COLUMNS_HELP} Default: the task's.")
    max_rows: int = option(0, "Use so many rows, drawn from --seed; 0 is all.", at_least=0)
    num_samples: int = num_samples_option(16, at_least=2)
    max_new_tokens: int = new_tokens_option(0, " 0 takes the task's.")
    num_beams: int = option(4, "For the baseline of beam search.", at_least=2, below=65)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClaimsOptions(LayerOptions, HostedOptions, ModelOptions):
    data: str = option("", "Long answers, or questions that ask for them.", required=True)
    output_dir: str = option("", "Where the claims and the report go.", required=True)
    columns: str = option("", COLUMNS_HELP)
    max_new_tokens: int = new_tokens_option(200)
    base_url: str = option("", "An OpenAI-compatible endpoint, to extract and judge claims.")
    judge_model: str = option("", "The model that it serves.")
    judge_temperature: float = option(0.0, "Reasoning models accept only 1.", at_least=0)
