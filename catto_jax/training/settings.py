"""The settings of `train` and `export`."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Union

from catto_jax.data.settings import DataSettings, Rows, as_rows
from catto_jax.inference.set_names import Sets, as_sets
from catto_jax.inference.settings import ModelSetting, ModelSettings, as_model, export_dtype_setting
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import (
    Converted,
    PathName,
    Place,
    Settings,
    argument,
    declared,
    setting,
)

_SCHEDULES = ("linear", "cosine", "constant")

AUTO_WARMUP = -1

Rate = Callable[[int], Any]  # From the number of updates made so far.

if TYPE_CHECKING:
    import optax

    from catto_jax.training.own_terms import OwnTerms
    from catto_jax.training.stages import Stage
    from catto_jax.training.terms import Term


def _as_terms(given: Any, name: str) -> "OwnTerms | str":
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    from catto_jax.training.own_terms import OwnTerms  # It imports JAX, which help does not.

    return given if isinstance(given, OwnTerms) else OwnTerms.checked(given, f"`{name}`")


class UpdateSettings(Settings):
    """How each update is made."""

    # Any Optax transformation, in place of AdamW and its rate. The gradient is clipped first.
    optimizer: "optax.GradientTransformation | None" = None

    beta: float = setting(0.1, "How strongly DPO ties the policy to the reference.", above=0)
    learning_rate: float = setting(5e-7, "The rate at the end of warm-up.", at_least=0)
    warmup_steps: int = setting(
        AUTO_WARMUP,
        "Updates over which the rate rises from 0. -1 is a tenth of the run, and at most 150.",
        at_least=AUTO_WARMUP,
    )
    lr_scheduler_type: str = setting(
        "linear", "How the rate falls after warm-up.", one_of=_SCHEDULES
    )
    weight_decay: float = setting(0.0, "AdamW's decay, on matrices only.", at_least=0)
    adam_beta1: float = setting(0.9, "AdamW's first-moment decay.", at_least=0, below=1)
    adam_beta2: float = setting(0.999, "AdamW's second-moment decay.", at_least=0, below=1)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = setting(
        1.0, "Clip the gradient to this norm; 0 never clips.", at_least=0
    )

    batch_size: int = setting(64, "Pairs an update, over all devices.", at_least=1, below=2**16)
    max_length: int = setting(
        1024, "The most tokens in a prompt with one response.", at_least=2, may_change=True
    )
    seed: int = setting(0, "For the order, wrong options and LoRA.", at_least=0, below=2**31)

    lora_rank: int = setting(
        0, "LoRA's rank on all projections but experts'; 0 trains all weights.", at_least=0
    )
    lora_alpha: float = setting(16.0, "LoRA's change is scaled by alpha / rank.", above=0)
    lora_layers: int = setting(0, "Adapt only the last so many layers; 0 is all.", at_least=0)

    row_length: int = setting(
        0,
        "Token slots on a device in one pass; 0 chooses from the data.",
        at_least=0,
        may_change=True,
    )
    remat: str = setting(
        "auto",
        "Compute layers again in the backward pass. auto does where memory is short.",
        one_of=("auto", "always", "never"),
        may_change=True,
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.lora_layers and not self.lora_rank:
            raise UserError("`lora_layers` says where the adapters go. Also give `lora_rank`.")


class TuningSettings(UpdateSettings):
    """How a model is trained for a whole run, whatever it is trained on."""

    # A resumed run checks these two through the learning rates of the updates that it has made.
    max_steps: int = setting(
        0, "Updates to make; 0 takes them from the epochs.", at_least=0, may_change=True
    )
    num_train_epochs: float = setting(
        1.0, "Passes over the data, if max_steps is 0.", above=0, may_change=True
    )
    shuffle: bool = setting(True, "Draw a new order of the pairs for each epoch.")
    cache_dir: Place = setting(
        "", "Holds what runs can share. Default: OUTPUT_DIR/cache.", may_change=True
    )
    cache_states: bool = setting(
        False, "With `lora_layers`, also cache the frozen layers' output.", may_change=True
    )

    precompute_ref_log_probs: bool = setting(
        False, "Compute all reference values first, then free that model.", may_change=True
    )

    save_steps: int = setting(
        100, "Updates between checkpoints; 0 saves at the end only.", at_least=0, may_change=True
    )
    save_total_limit: int = setting(2, "Checkpoints to keep.", at_least=1, may_change=True)

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.cache_states and not self.lora_layers:
            raise UserError("`cache_states` keeps the output of frozen layers. Give `lora_layers`.")


class ObjectiveSettings(Settings):
    """The terms of the loss, and their weights."""

    loss_type: str = setting(
        "sigmoid",
        "The preference loss, by TRL's name. sigmoid is DPO; simpo needs no reference.",
        one_of=("sigmoid", "ipo", "hinge", "robust", "sigmoid_norm", "apo_zero", "simpo"),
    )
    dpo_weight: float = setting(1.0, "The preference loss's weight.", at_least=0)
    dpo_scheduler_type: str = setting(
        "constant", "How that weight falls to 0 over the run.", one_of=_SCHEDULES
    )
    label_smoothing: float = setting(
        0.0,
        "For robust and simpo: the share of pairs that are the wrong way round.",
        at_least=0,
        below=0.5,
    )
    simpo_gamma: float = setting(0.5, "The margin that simpo asks of the rewards.", at_least=0)
    calibration: str = setting(
        "absolute", "The calibration term.", one_of=("none", "absolute", "expected", "brier", "bce")
    )
    calibration_weight: float = setting(0.5, "The calibration term's weight, λ.", at_least=0)
    calibration_chosen_weight: float = setting(
        1.0, "Multiplies λ on the chosen response.", at_least=0
    )
    calibration_rejected_weight: float = setting(
        1.0, "Multiplies λ on the rejected response.", at_least=0
    )
    calibration_warmup_steps: int = setting(0, "Updates over which λ rises from 0.", at_least=0)
    calibration_scheduler_type: str = setting("constant", "How λ falls after.", one_of=_SCHEDULES)
    margin_scale: float = setting(1.0, "CATTO's z is sigmoid(this × the margin).", above=0)
    stop_surrogate_gradient: bool = setting(False, "Hold z constant in the gradient.")
    answer_tokens_only: bool = setting(
        False, "The other terms skip the start and the end that both responses share."
    )
    sft_weight: float = setting(0.0, "The weight of the chosen tokens' cross-entropy.", at_least=0)
    sft_smoothing: float = setting(0.0, "That term's label smoothing.", at_least=0, below=1)
    sft_mean: str = setting(
        "auto",
        "What that term weighs equally. auto is tokens, or what a resumed run began with.",
        one_of=("auto", "tokens", "responses"),
    )
    kl_weight: float = setting(0.0, "The weight of a KL-like penalty on chosen tokens.", at_least=0)
    exact_kl_weight: float = setting(
        0.0, "The weight of the KL to the reference, over the whole vocabulary.", at_least=0
    )
    held_entropy_weight: float = setting(
        0.0, "The weight of a term that holds entropy at the reference's.", at_least=0
    )
    router_balance_weight: float = setting(
        0.0, "The weight of a term that evens out each sequence's use of the experts.", at_least=0
    )
    # A resumed run compares the terms themselves, not the file's name.
    terms: Converted[
        Union[PathName, Iterable["Term"], "OwnTerms", None], Union["OwnTerms", str]
    ] = setting(
        "",
        "A Python file whose TERMS join the loss. Each has `NAME_weight` and `NAME_SETTING`.",
        convert=_as_terms,
        may_change=True,
    )
    # Those by name, such as {"certainty_weight": 2}. `of` also takes them as keywords of their own.
    term_settings: Mapping[str, float] = dataclasses.field(default_factory=dict)
    reference_model: ModelSetting = setting(
        "", "DPO's reference. Default: the starting model.", convert=as_model, may_change=True
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Beside `terms`, a name that is not ours is a term's. Reading the terms checks that."""
        known = inspect.signature(cls).parameters
        others = {k: v for k, v in keywords.items() if k not in known and keywords.get("terms")}
        if not others:
            return super().of(keywords)
        own = {name: value for name, value in keywords.items() if name not in others}
        return super().of(own | {"term_settings": {**(own.get("term_settings") or {}), **others}})

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | dict(sorted(self.term_settings.items()))

    def check_combinations(self) -> None:
        super().check_combinations()
        if not isinstance(self.term_settings, Mapping):
            raise BadKeyword("`term_settings` is a dict, such as {'certainty_weight': 2}.")
        if self.label_smoothing and self.loss_type not in ("robust", "simpo"):
            raise UserError(
                f"`loss_type={self.loss_type!r}` has no `label_smoothing`, here as in TRL. Use "
                "`loss_type='robust'` or simpo, or `sft_smoothing` for the SFT term."
            )


class _StepSettings(ObjectiveSettings, UpdateSettings, DataSettings, ModelSettings):
    gradient_steps: int = setting(
        200,
        "Updates between measuring each term's gradient; 0 never does.",
        at_least=0,
        may_change=True,
    )
    peak_tflops: float = setting(
        0.0, "A device's peak, for utilisation; 0 looks it up.", at_least=0, may_change=True
    )


def _as_rate(given: Any, name: str) -> float | Rate:
    return given if callable(given) else declared(UpdateSettings)[name].checked(given)


class TrainerSettings(_StepSettings):
    learning_rate: float | Rate = setting(  # type: ignore[assignment]
        declared(UpdateSettings)["learning_rate"].default,
        "A constant, or a function of the number of updates made so far.",
        convert=_as_rate,
    )
    lr_scheduler_type: str = setting("constant", "A Trainer does not know the length of its run.")
    save_total_limit: int = setting(2, "Checkpoints to keep.", at_least=1)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in keywords.items() if value is not None}
        for name in sorted(given.keys() & declared(TrainSettings).keys() - declared(cls).keys()):
            raise BadKeyword(f"`{name}` is for `train`. With a Trainer, your loop decides that.")
        return super().of(given)

    def check_combinations(self) -> None:
        super().check_combinations()
        if callable(self.learning_rate) and (self.optimizer or self.warmup_steps > 0):
            raise BadKeyword(
                "A `learning_rate` schedule goes with no `optimizer` or `warmup_steps`."
            )
        for name in ("lr_scheduler_type", "dpo_scheduler_type", "calibration_scheduler_type"):
            if getattr(self, name) != "constant":
                raise BadKeyword(
                    f"`{name}` needs the length of the run, which a Trainer does not know. Give "
                    "`learning_rate`, or the weight of a term of your own, as a schedule."
                )


class TrainSettings(_StepSettings, TuningSettings):
    train_data: Rows = argument(
        "Pairs or questions: a file, a folder or a Hub data set.",
        kw_only=False,
        convert=as_rows,
        may_change=True,
    )
    eval_data: Sets = setting(
        (),
        "Held-out sets, with commas: 'SOURCE', 'NAME=SOURCE', 'NAME=FILE.cfg' or '@mmlu[:100]'.",
        convert=as_sets,
        may_change=True,
    )
    stages: Sequence["Stage"] = ()  # A method's own, which take the run's last updates.
    rcft_steps: int = setting(0, "The last so many updates are RCFT, a second stage.", at_least=0)
    rcft_weight: float = setting(1.0, "The weight of RCFT's term beside its SFT.", at_least=0)
    rcft_rounds: int = setting(2, "How often RCFT measures its bins.", at_least=1)
    stream: str = setting(
        "auto",
        "Leave the pairs on disk, and tokenise them as they come. auto does from 100,000 rows.",
        one_of=("auto", "always", "never"),
        may_change=True,  # A run that has begun keeps its way.
    )
    held_out_share: float = setting(
        0.0, "The share of `train_data` to evaluate on, and not to train on.", at_least=0, below=1
    )
    output_dir: Place = setting(
        "",
        "The run's folder or gs:// path. The same command resumes it.",
        required=True,
        may_change=True,
    )
    eval_steps: int = setting(
        0, "Updates between evaluations; 0 is before and after only.", at_least=0, may_change=True
    )
    match_confidence: bool = setting(
        False,
        "At the end, soften the model by the temperature that makes it as sure as its reference.",
        may_change=True,
    )
    save_model: bool = setting(True, "Export the model when the run ends.", may_change=True)
    export_dtype: str = export_dtype_setting()

    report_to: str = setting(
        "tensorboard",
        "wandb sends the curves to Weights & Biases too. TensorBoard's are always written.",
        one_of=("tensorboard", "wandb"),
        may_change=True,
    )
    profile_steps: int = setting(
        0, "Trace this many updates into OUTPUT_DIR/profile.", at_least=0, may_change=True
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if not isinstance(self.stages, Sequence):
            raise BadKeyword("`stages` is a list of a method's stages. For a loss, give `terms`.")
        if self.rcft_steps > self.max_steps > 0:
            raise UserError(
                f"`rcft_steps={self.rcft_steps}` is more than the run's {self.max_steps} updates. "
                "It counts the last of them: raise `max_steps`."
            )


class ExportSettings(Settings):
    run_dir: Place = setting("", "The folder of a run, finished or not.", required=True)
    output: Place = setting("", "A new folder for the model.", required=True)
    step: int = setting(0, "The checkpoint's step; 0 takes the latest.", at_least=0)
    model: Place = setting("", "For a LoRA run: where its starting model is, if it has moved.")
    adapter: bool = setting(False, "Write a LoRA run's adapter alone, as a folder for PEFT.")
    calibrator: Place = setting(
        "", "A file from `catto calibrate`, to ship with a model card that shows its use."
    )
    fold: bool = setting(False, "Put the calibrator, a temperature, into the weights instead.")
    export_dtype: str = export_dtype_setting()

    def check_combinations(self) -> None:
        if self.fold and not self.calibrator:
            raise UserError("`fold` puts a calibrator into the weights. Name it with `calibrator`.")
