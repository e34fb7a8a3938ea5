"""The settings of `litcab` and `claims`."""

from catto_jax.data.settings import Columns, Rows, as_rows, columns_setting
from catto_jax.inference.settings import (
    GradingSettings,
    HostedSettings,
    LayerSettings,
    ModelSetting,
    ModelSettings,
    as_model,
    new_tokens_setting,
    num_samples_setting,
)
from catto_jax.methods.settings import MethodSettings
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Names, Place, Settings, argument, setting

BASELINES = (
    "temperature",
    "platt",
    "p_ik",
    "self_consistency",
    "elicitation",
    "daca",
    "label_smoothing",
)


class FitSettings(Settings):
    """How the layer is fitted to answers whose hidden states are known."""

    rank: int = setting(32, "The layer's rank; 0 is full.", at_least=0)
    tied: bool = setting(True, "Learn W as the output matrix times a small one: far fewer weights.")
    loss: str = setting(
        "margin",
        "The paper's, on confidences; or its code's, on cross-entropies.",
        one_of=("margin", "cross_entropy"),
    )
    learning_rate: float = setting(3e-4, "Adam's rate.", above=0)
    batch_size: int = setting(32, "Questions an update.", at_least=1)
    num_train_epochs: int = setting(5, "Passes; the best on validation is kept.", at_least=1)


class LitcabSettings(FitSettings, MethodSettings, GradingSettings):
    num_samples: int = num_samples_setting(4)
    one_line: bool = setting(False, "End a response at its first line break.")
    greedy_right_only: bool = setting(
        True, "Fit the layer only to questions whose greedy answer is right."
    )
    platt: bool = setting(True, "Follow the layer with Platt scaling, saved as calibrator.json.")
    baselines: Names = setting(("all",), f"all, none, or some of {', '.join(BASELINES)}.")
    reference_model: ModelSetting = setting(
        "", "The base model, for the baseline daca.", convert=as_model
    )
    shot_data: Rows = setting(
        "", "The shots are its first rows. Default: `train_data`.", convert=as_rows
    )

    def check_combinations(self) -> None:
        if self.shots and not self.shot_data:
            object.__setattr__(self, "shot_data", self.train_data)
        super().check_combinations()
        if unknown := {*map(str.lower, self.baselines)} - {"all", "none", *BASELINES}:
            raise UserError(f"`baselines`: {min(unknown)!r} is none of {', '.join(BASELINES)}.")

    def wants(self, baseline: str) -> bool:
        return not {"all", baseline}.isdisjoint(map(str.lower, self.baselines))


class ClaimsSettings(LayerSettings, HostedSettings, ModelSettings):
    data: Rows = argument(
        "Long answers, or questions that ask for them.", kw_only=False, convert=as_rows
    )
    output_dir: Place = setting("", "Where the claims and the report go.", required=True)
    columns: Columns = columns_setting()
    max_new_tokens: int = new_tokens_setting(200)
    base_url: str = setting("", "An OpenAI-compatible endpoint, to extract and judge claims.")
    judge_model: str = setting("", "The model that it serves.")
    judge_temperature: float = setting(0.0, "Reasoning models accept only 1.", at_least=0)
