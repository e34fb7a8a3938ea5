"""The settings of `train`, `sweep`, `plan`, `export` and `quickstart`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from catto_jax.options.base import Options, option
from catto_jax.options.inputs import DataOptions, DeviceOptions, ModelOptions
from catto_jax.runtime.errors import UserError

_SCHEDULES = ("linear", "cosine", "constant")

AUTO_WARMUP = -1

TermWeights = tuple[tuple[str, float], ...]  # Of the user's own terms, by name.


def term_weights(flags: Mapping[str, float]) -> TermWeights:
    """From the values of flags that are called `NAME_weight`."""
    return tuple(sorted((name.removesuffix("_weight"), value) for name, value in flags.items()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterOptions(Options):
    """These belong to a launch and not to the run, so a run does not save them."""

    detect_cluster: bool = option(
        False, "Let JAX find the other hosts: on TPU VMs, GKE or Slurm.", may_change=True
    )
    coordinator_address: str = option("", "Or else, process 0's HOST:PORT.", may_change=True)
    num_processes: int = option(1, "How many processes run.", at_least=1, may_change=True)
    process_id: int = option(0, "This process's number, from 0.", at_least=0, may_change=True)
    peer_timeout: int = option(
        100, "Seconds of silence after which a process is lost.", at_least=2, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.process_id >= self.num_processes:
            raise UserError("--process_id counts from 0, and must be below --num_processes.")
        if self.num_processes > 1 and not re.fullmatch(r".+:\d{1,5}", self.coordinator_address):
            raise UserError("--num_processes needs --coordinator_address=HOST:PORT, of process 0.")


def _export_dtype() -> Any:
    return option(
        "float32",
        "The type of the exported weights. bfloat16 rounds most of a short run away.",
        one_of=("float32", "bfloat16", "float16"),
        may_change=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuningOptions(Options):
    """How a model is trained, whatever it is trained on."""

    beta: float = option(0.1, "How strongly DPO ties the policy to the reference.", above=0)
    learning_rate: float = option(5e-7, "The rate at the end of warm-up.", at_least=0)
    warmup_steps: int = option(
        AUTO_WARMUP,
        "Updates over which the rate rises from 0. -1 is a tenth of the run, and at most 150.",
        at_least=AUTO_WARMUP,
    )
    lr_scheduler_type: str = option(
        "linear", "How the rate falls after warm-up.", one_of=_SCHEDULES
    )
    weight_decay: float = option(0.0, "AdamW's decay, on matrices only.", at_least=0)
    adam_beta1: float = option(0.9, "AdamW's first-moment decay.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "AdamW's second-moment decay.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon.", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 never clips.", at_least=0)

    batch_size: int = option(64, "Pairs an update, over all devices.", at_least=1, below=2**16)
    # A resumed run checks these two through the learning rates of the updates that it has made.
    max_steps: int = option(
        0, "Updates to make; 0 takes them from the epochs.", at_least=0, may_change=True
    )
    num_train_epochs: float = option(
        1.0, "Passes over the data, if max_steps is 0.", above=0, may_change=True
    )
    max_length: int = option(
        1024, "The most tokens in a prompt with one response.", at_least=2, may_change=True
    )
    shuffle: bool = option(True, "Draw a new order of the pairs for each epoch.")
    seed: int = option(0, "For the order, wrong options and LoRA.", at_least=0, below=2**31)

    lora_rank: int = option(0, "LoRA's rank on every projection; 0 trains all weights.", at_least=0)
    lora_alpha: float = option(16.0, "LoRA's change is scaled by alpha / rank.", above=0)
    lora_layers: int = option(0, "Adapt only the last so many layers; 0 is all.", at_least=0)

    cache_dir: str = option(
        "", "Holds what runs can share. Default: OUTPUT_DIR/cache.", may_change=True
    )
    cache_states: bool = option(
        False, "With --lora_layers, also cache the frozen layers' output.", may_change=True
    )

    row_length: int = option(
        0,
        "Token slots on a device in one pass; 0 chooses from the data.",
        at_least=0,
        may_change=True,
    )
    remat: str = option(
        "auto",
        "Compute layers again in the backward pass. auto does where memory is short.",
        one_of=("auto", "always", "never"),
        may_change=True,
    )
    precompute_ref_log_probs: bool = option(
        False, "Compute all reference values first, then free that model.", may_change=True
    )

    save_steps: int = option(
        100, "Updates between checkpoints; 0 saves at the end only.", at_least=0, may_change=True
    )
    save_total_limit: int = option(2, "Checkpoints to keep.", at_least=1, may_change=True)

    def check_layers(self) -> None:
        if self.lora_layers and not self.lora_rank:
            raise UserError("--lora_layers says where the adapters go. Also give --lora_rank.")
        if self.cache_states and not self.lora_layers:
            raise UserError("--cache_states keeps the output of frozen layers. Give --lora_layers.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(Options):
    """The terms of the loss, and their weights."""

    loss_type: str = option(
        "sigmoid",
        "The preference loss, by TRL's name. sigmoid is DPO; simpo needs no reference.",
        one_of=("sigmoid", "ipo", "hinge", "robust", "sigmoid_norm", "apo_zero", "simpo"),
    )
    dpo_weight: float = option(1.0, "The preference loss's weight.", at_least=0)
    dpo_scheduler_type: str = option(
        "constant", "How that weight falls to 0 over the run.", one_of=_SCHEDULES
    )
    label_smoothing: float = option(
        0.0,
        "For robust and simpo: the share of pairs that are the wrong way round.",
        at_least=0,
        below=0.5,
    )
    simpo_gamma: float = option(0.5, "The margin that simpo asks of the rewards.", at_least=0)
    calibration: str = option(
        "absolute", "The calibration term.", one_of=("none", "absolute", "expected", "brier", "bce")
    )
    calibration_weight: float = option(0.5, "The calibration term's weight, λ.", at_least=0)
    calibration_chosen_weight: float = option(
        1.0, "Multiplies λ on the chosen response.", at_least=0
    )
    calibration_rejected_weight: float = option(
        1.0, "Multiplies λ on the rejected response.", at_least=0
    )
    calibration_warmup_steps: int = option(0, "Updates over which λ rises from 0.", at_least=0)
    calibration_scheduler_type: str = option("constant", "How λ falls after.", one_of=_SCHEDULES)
    margin_scale: float = option(1.0, "CATTO's z is sigmoid(this × the margin).", above=0)
    stop_surrogate_gradient: bool = option(False, "Hold z constant in the gradient.")
    answer_tokens_only: bool = option(
        False, "The other terms skip the start and the end that both responses share."
    )
    sft_weight: float = option(0.0, "The weight of the chosen tokens' cross-entropy.", at_least=0)
    sft_smoothing: float = option(0.0, "That term's label smoothing.", at_least=0, below=1)
    sft_mean: str = option(
        "auto",
        "What that term weighs equally. auto is tokens, or what a resumed run began with.",
        one_of=("auto", "tokens", "responses"),
    )
    kl_weight: float = option(0.0, "The weight of a KL-like penalty on chosen tokens.", at_least=0)
    rcft_steps: int = option(0, "The last so many updates are RCFT, a second stage.", at_least=0)
    rcft_weight: float = option(1.0, "The weight of RCFT's term beside its SFT.", at_least=0)
    rcft_rounds: int = option(2, "How often RCFT measures its bins.", at_least=1)
    # A resumed run compares the terms themselves, not the file's name.
    terms: str = option(
        "",
        "A Python file whose TERMS are added to the loss. Each gets a flag, --NAME_weight.",
        may_change=True,
    )
    term_weights: TermWeights = ()

    def flags(self) -> dict[str, Any]:
        return super().flags() | {f"{name}_weight": weight for name, weight in self.term_weights}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ClusterOptions, ObjectiveOptions, TuningOptions, DataOptions, ModelOptions):
    train_data: str = option(
        "",
        "Pairs or questions: a file, a folder or a Hub data set.",
        required=True,
        may_change=True,
    )
    eval_data: tuple[str, ...] = option(
        (),
        "Held-out sets, with commas: 'SOURCE', 'NAME=SOURCE', 'NAME=FILE.cfg' or '@mmlu[:100]'.",
        may_change=True,
    )
    stream: str = option(
        "auto",
        "Leave the pairs on disk, and tokenise them as they come. auto does from 100,000 rows.",
        one_of=("auto", "always", "never"),
        may_change=True,  # A run that has begun keeps its way.
    )
    held_out_share: float = option(
        0.0, "The share of --train_data to evaluate on, and not to train on.", at_least=0, below=1
    )
    output_dir: str = option(
        "",
        "The run's folder or gs:// path. The same command resumes it.",
        required=True,
        may_change=True,
    )
    reference_model: str = option(
        "", "DPO's reference. Default: the starting model.", may_change=True
    )

    eval_steps: int = option(
        0, "Updates between evaluations; 0 is before and after only.", at_least=0, may_change=True
    )
    gradient_steps: int = option(
        200,
        "Updates between measuring each term's gradient; 0 never does.",
        at_least=0,
        may_change=True,
    )
    save_model: bool = option(True, "Export the model when the run ends.", may_change=True)
    export_dtype: str = _export_dtype()

    report_to: str = option(
        "tensorboard",
        "wandb sends the curves to Weights & Biases too. TensorBoard's are always written.",
        one_of=("tensorboard", "wandb"),
        may_change=True,
    )
    profile_steps: int = option(
        0, "Trace this many updates into OUTPUT_DIR/profile.", at_least=0, may_change=True
    )
    peak_tflops: float = option(
        0.0, "A device's peak, for utilisation; 0 looks it up.", at_least=0, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_layers()
        if self.label_smoothing and self.loss_type not in ("robust", "simpo"):
            raise UserError(
                f"--loss_type={self.loss_type} has no --label_smoothing, here as in TRL. Use "
                "--loss_type=robust or simpo, or --sft_smoothing for the SFT term."
            )
        if self.rcft_steps > self.max_steps > 0:
            raise UserError(
                f"--rcft_steps={self.rcft_steps} is more than the run's {self.max_steps} updates. "
                "It counts the last of them: raise --max_steps."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartialTrainOptions(TrainOptions):
    """Flags that a grid has yet to complete. Each run checks its own against each other."""

    def __post_init__(self) -> None:
        ClusterOptions.__post_init__(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions(PartialTrainOptions):
    model: str = option("", "As for train. Give it here or in the grid.")
    train_data: str = option("", "As for train. Give it here or in the grid.")
    output_dir: str = option(
        "", "Gets a folder for each run, and the results. The same command resumes.", required=True
    )
    grid: tuple[str, ...] = option(
        (),
        "Values to cross, as 'beta=0.1,1;seed=0,1'. Repeat it to add further runs.",
        required=True,
        with_commas=True,
    )
    num_shards: int = option(1, "How many machines share the runs.", at_least=1)
    shard_index: int = option(0, "This machine's number, from 0.", at_least=0)
    fit_temperature_on: str = option(
        "", "One of --eval_data. The others are also shown after temperature scaling on it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_index >= self.num_shards:
            raise UserError("--shard_index counts from 0, and must be below --num_shards.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(TrainOptions):
    topology: str = option("", "A TPU slice or GPUs: v5e-256, tpu7x-64, h100-8.", required=True)
    num_slices: int = option(1, "How many such TPU slices.", at_least=1, below=257)
    train_data: str = option("", "Not read: the plan is for the fullest rows.")
    output_dir: str = option("", "Not written.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckOptions(ClusterOptions, DeviceOptions):
    model: str = option(
        "", "Whose sizes to take; its weights are not read. Default: a Llama that suits the device."
    )
    row_length: int = option(
        0, "Slots a row in the timed updates; 0 suits the device.", at_least=0, below=2**17 + 1
    )
    peak_tflops: float = option(0.0, "A chip's peak TFLOP/s, if it is not known.", at_least=0)
    output: str = option("runs/check.json", "The file that gets the result.", required=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    run_dir: str = option("", "The folder of a run, finished or not.", required=True)
    output: str = option("", "A new folder for the model.", required=True)
    step: int = option(0, "The checkpoint's step; 0 takes the latest.", at_least=0)
    model: str = option("", "For a LoRA run: where its starting model is, if it has moved.")
    adapter: bool = option(False, "Write a LoRA run's adapter alone, as a folder for PEFT.")
    calibrator: str = option(
        "", "A file from `catto calibrate`, to ship with a model card that shows its use."
    )
    export_dtype: str = _export_dtype()


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuickstartOptions(Options):
    output_dir: str = option(
        "runs/quickstart", "Where the data, runs and report go.", required=True
    )
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "The model to train.", required=True)
    max_steps: int = option(48, "Updates in each run.", at_least=1)
    seed: int = option(0, "For the runs; the reviews stay the same.", at_least=0, below=2**31)
