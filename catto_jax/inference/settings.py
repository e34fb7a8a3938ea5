"""The settings of `load`, `score` and `generate`."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Union

from catto_jax.data.readers.storage import Data, Source
from catto_jax.data.ready_made import with_ready_made_settings
from catto_jax.data.settings import DataSettings, Rows, ShotSettings, as_rows
from catto_jax.grading.settings import AnswerSettings
from catto_jax.predictions.settings import CalibratorSetting
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import (
    Converted,
    Names,
    PathName,
    Place,
    Settings,
    argument,
    declared,
    of_type,
    path_or_value,
    setting,
    split_list,
)

if TYPE_CHECKING:
    from catto_jax.confidence import Estimator
    from catto_jax.inference.language_model import LanguageModel
    from catto_jax.models.litcab import FittedLayer

AnyEstimator = Union["Estimator", PathName]
AnyModel = Union["LanguageModel", PathName]
ModelSetting = Converted[AnyModel | None, Union["LanguageModel", str]]


def as_model(given: Any, name: str) -> "LanguageModel | str":
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    from catto_jax.inference.language_model import (
        LanguageModel,  # It imports JAX, which help does not.
    )

    if not isinstance(given, LanguageModel):
        raise BadKeyword(
            f"`{name}` is {type(given).__name__} {given!r:.60}. Give a Hub name, a folder, what "
            "catto.load returned, or a run's .model."
        )
    return given


def export_dtype_setting() -> Any:
    return setting(
        "float32",
        "The type of the exported weights. bfloat16 rounds most of a short run away.",
        one_of=("float32", "bfloat16", "float16"),
        may_change=True,
    )


class SavingSettings(Settings):
    export_dtype: str = export_dtype_setting()


class DeviceSettings(Settings):
    dtype: str = setting(
        "auto",
        "The type of matrix products. auto is bfloat16 where the device has it.",
        one_of=("auto", "bfloat16", "float32"),
    )
    mesh: str = setting(
        "",
        "Sizes of data, fsdp, expert and tensor, as 'fsdp=4,tensor=2'; -1 takes the rest. "
        "Default: fsdp, and expert if the model has experts.",
        may_change=True,
    )
    attention: str = setting(
        "auto",
        "The kernel. In bfloat16, auto is splash on a TPU and fused on a GPU.",
        one_of=("auto", "blocked", "splash", "fused"),
        may_change=True,
    )


class ModelSettings(DeviceSettings):
    # A resumed run compares the weights and the tokens, not the names.
    model: ModelSetting = argument(
        "A Hub name (NAME or NAME@REVISION) or a folder in Hugging Face format.",
        kw_only=False,
        convert=as_model,
        may_change=True,
    )
    tokenizer: Place = setting(
        "", "Where the tokenizer and chat template come from, if not the model.", may_change=True
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """A loaded model takes each of these that is given, even at its default."""
        own = super().of(keywords)
        if isinstance(own.model, str):
            return own
        given = (name for name in declared(ModelSettings) if keywords.get(name) is not None)
        changes = {name: getattr(own, name) for name in given if name != "model"}
        return dataclasses.replace(own, model=own.model.with_settings(**changes))


class HostedSettings(Settings):
    base_url: str = setting(
        "", "An OpenAI-compatible endpoint that serves `model`. The key is $OPENAI_API_KEY."
    )
    concurrency: int = setting(8, "Requests in flight at once.", at_least=1, below=513)
    max_retries: int = setting(6, "Further tries of a request that fails.", at_least=0, below=101)
    timeout: float = setting(120.0, "Seconds to wait for a reply.", above=0, below=86400)


class GradingSettings(AnswerSettings):
    judge_model: ModelSetting = setting(
        "", "With `grade='judge'`, a Hub name, a folder or a hosted model.", convert=as_model
    )
    judge_base_url: str = setting("", "The endpoint that serves it. Default: `base_url`, if any.")
    judge_temperature: float = setting(0.0, "Reasoning models accept only 1.", at_least=0)

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.grade == "judge" and not self.judge_model:
            raise UserError("`grade='judge'` needs a model. Name it with `judge_model`.")
        if self.grade != "judge" and (self.judge_model or self.judge_base_url):
            raise UserError("`judge_model` and `judge_base_url` are for `grade='judge'`. Add that.")
        if re.search(r"//[^/]*@|\?", self.judge_base_url):
            raise UserError(
                "`judge_base_url` is saved with the results, so it may hold no password and no "
                "query. Put the key in OPENAI_API_KEY."
            )


class LayerSettings(Settings):
    litcab: Converted[Union["FittedLayer", PathName, None], Union["FittedLayer", str]] = setting(
        "", "A layer from `catto litcab`, which changes the probabilities.", convert=path_or_value
    )


class AdjustedSettings(LayerSettings, HostedSettings):
    calibrator: CalibratorSetting = setting(
        "", "A file from `catto calibrate`, to apply to the output.", convert=path_or_value
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        return super().of(with_ready_made_settings(cls, keywords))

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.litcab and self.base_url:
            raise UserError("`litcab` needs the model's hidden states, which no endpoint gives.")


class ScoreSettings(AdjustedSettings, ShotSettings, DataSettings, ModelSettings):
    data: Rows = argument(
        "Pairs or questions: a file, a folder or a Hub data set.", kw_only=False, convert=as_rows
    )
    output: Place = setting("", "The JSON Lines file to write.", required=True)
    max_length: int = setting(
        0, "The most tokens in a prompt with one response; 0 is the model's context.", at_least=0
    )
    length_norm: str = setting(
        "none",
        "What an option's log-probability is divided by, with `answer_by='text'`.",
        one_of=("none", "tokens", "characters"),
    )
    keep: Names = setting((), "Fields to copy to the output, for `evaluate` to group by.")
    cape: bool = setting(False, "Average over every rotation of the options' order.")
    top_logprobs: int = setting(20, "Tokens that an endpoint is asked to list.", at_least=1)
    cache_states: bool = setting(False, "Share the lower layers' output with runs, in `cache_dir`.")
    cache_dir: Place = setting("", "With `cache_states`, the folder that those runs were given.")
    lora_layers: int = setting(
        0, "With `cache_states`, the last layers, which those runs adapt.", at_least=0
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.cache_states == bool(self.cache_dir) == bool(self.lora_layers):
            raise UserError(
                "`cache_states`, `cache_dir` and `lora_layers` go together: give those of the run."
            )
        if self.cache_states and self.base_url:
            raise UserError("`cache_states` needs hidden states, which no endpoint gives.")


def num_samples_setting(default: int, at_least: int = 1) -> Any:
    return setting(default, "Responses to draw for each question.", at_least=at_least, below=1025)


def new_tokens_setting(default: int, more: str = "") -> Any:
    return setting(default, f"The most tokens in a response.{more}", at_least=min(default, 1))


class DrawSettings(HostedSettings, ModelSettings):
    num_samples: int = num_samples_setting(1)
    max_new_tokens: int = new_tokens_setting(64)
    temperature: float = setting(1.0, "Divides the logits; 0 is greedy.", at_least=0)
    top_k: int = setting(0, "Draw from this many likeliest tokens; 0 is all.", at_least=0)
    top_p: float = setting(1.0, "Draw from the fewest tokens that hold this share.", above=0)
    seed: int = setting(0, "For the samples.", at_least=0, below=2**31)
    one_line: bool = setting(False, "End a response at its first line break.")
    batch_size: int = setting(0, "Prompts at a time; 0 chooses.", at_least=0)

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.top_p > 1:
            raise UserError(f"`top_p={self.top_p}` is not allowed: it is a fraction, at most 1.")


class SamplingSettings(DrawSettings):
    amateur_model: ModelSetting = setting(
        "",
        "Contrastive decoding's weaker model. Default: `model`, shown the last token alone.",
        convert=as_model,
    )


def _as_estimators(given: Any, name: str) -> tuple[Any, ...]:
    each = given if isinstance(given, list | tuple) else [given]
    texts = (os.fspath(x) if isinstance(x, os.PathLike) else x for x in each)
    return tuple(y for x in texts for y in (split_list([x]) if isinstance(x, str) else [x]))


def _as_similarity(given: Any, name: str) -> Any:
    if callable(given):
        return given
    text = of_type(str, given, name)
    return text.lower() if text.lower() in ("words", "judge") else text


class EstimatorSettings(Settings):
    estimator: Converted[AnyEstimator | Sequence[AnyEstimator] | None, tuple[Any, ...]] = setting(
        (),
        "mean_token, sequence, self_consistency, similarity, cocoa, semantic_entropy, "
        "discrete_entropy, p_true, or a Python file that sets ESTIMATORS. Of several, the first "
        "gives the confidence, and each a score.",
        convert=_as_estimators,
    )
    similarity: Converted[PathName | Callable[..., float] | None, Any] = setting(
        "",
        "How answers are compared: words (the default), judge (ask `model`), a model of "
        "entailment or embeddings, or a Python file with similarity(question, answer, other).",
        convert=_as_similarity,
    )
    stop: str = setting("", "A response ends before this text, such as 'Question:'.")

    @property
    def stop_text(self) -> str:
        return self.stop.replace(r"\n", "\n")


def _as_questions(given: Any, name: str) -> Source:
    if isinstance(given, list | tuple):
        given = [{"question": row} if isinstance(row, str) else row for row in given]
    return as_rows(given, name)


class GenerateSettings(EstimatorSettings, AdjustedSettings, SamplingSettings, GradingSettings):
    data: Converted[Data | Sequence[str], Source] = argument(
        "Questions: a file, a folder or a Hub data set.", kw_only=False, convert=_as_questions
    )
    output: Place = setting("", "The JSON Lines file to write.", required=True)
    num_beams: int = setting(1, "Above 1, beam search in place of sampling.", at_least=1, below=65)
    contrastive: bool = setting(False, "Contrastive decoding in place of sampling.")


class EstimateSettings(EstimatorSettings, DrawSettings, GradingSettings):
    data: Rows = argument(
        "Answers, each with its text: a file, a folder or a Hub data set.",
        kw_only=False,
        convert=as_rows,
    )
    model: ModelSetting = setting(
        "",
        "Supplies what the rows lack: samples, log-probabilities or a verdict.",
        convert=as_model,
    )
    output: Place = setting("", "The file to write: JSON Lines, or a .csv.", required=True)
    calibrator: CalibratorSetting = setting(
        "", "A file from `catto calibrate`. It names its own estimator.", convert=path_or_value
    )
    num_samples: int = num_samples_setting(10, at_least=2)

    def check_combinations(self) -> None:
        super().check_combinations()
        if not self.temperature:
            raise UserError("At `temperature=0` all samples would be alike. Leave it out.")
        if self.base_url and not self.model:
            raise UserError("`base_url` needs the name of the model that it serves, as `model`.")
