"""Each command's settings, as frozen dataclasses. Every field is a flag."""

import dataclasses
import math
import re
from typing import Any, TypeVar

from catto_jax.errors import UserError

T = TypeVar("T", bound="Options")

_COLUMNS = "Your field names, as 'ours=theirs,ours=a+b'. With no header, number them from 1."
_LABELLED = ("temperature", "platt", "histogram", "isotonic", "vector", "matrix", "dirichlet")
_UNLABELLED = ("kl", "kl_vector", "kl_matrix", "daca", "daca_vector", "daca_matrix", "label_free")


def option(
    default: Any,
    help: str,
    *,
    one_of: tuple[str, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    required: bool = False,
    may_change: bool = False,
) -> Any:
    """A field with its help and its limits. `may_change` lets a resumed run give another value."""
    rules = {"one_of": one_of, "at_least": at_least, "above": above, "below": below}
    return dataclasses.field(
        default=default,
        metadata={"help": help, "required": required, "may_change": may_change, **rules},
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its limits."""

    def as_(self, kind: type[T], only: type["Options"] | None = None, /, **changes: Any) -> T:
        """Another command's options, with the fields that both have, or `only` some class's."""
        shared = {field.name for field in dataclasses.fields(only or kind)}
        own = dataclasses.asdict(self)
        return kind(**{name: own[name] for name in own.keys() & shared} | changes)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rules = getattr(self, field.name), field.metadata
            if rules["required"] and not value:
                raise UserError(f"--{field.name} is required. {rules['help']}")
            if wanted := _broken_rule(value, rules):
                raise UserError(f"--{field.name}={value} is not allowed: it must be {wanted}.")


def _broken_rule(value: Any, rules: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if rules["one_of"] and value not in rules["one_of"]:
        return f"one of {', '.join(rules['one_of'])}"
    if rules["at_least"] is not None and value < rules["at_least"]:
        return f"at least {rules['at_least']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["below"] is not None and value >= rules["below"]:
        return f"below {rules['below']}"
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionOptions(Options):
    # A resumed run compares the tokens that these lead to, not the flags.
    columns: str = option("", _COLUMNS, may_change=True)
    choices: str = option(
        "",
        "Options for rows that list none: 'no,yes', or with the file's labels, 'neg=no,pos=yes'.",
        may_change=True,
    )
    question_template: str = option(
        "",
        r"Your wording of a question, as '{question}\n{choices}'. {name} stands for any field.",
        may_change=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(QuestionOptions):
    answer_by: str = option(
        "letter",
        "How the model replies: an option's letter, its text, or Yes or No to a given answer.",
        one_of=("letter", "text", "yes_no"),
        may_change=True,
    )
    as_chat: bool = option(
        False,
        "Send plain-text pairs through the chat template, as a request and its replies.",
        may_change=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    # A resumed run compares the weights and the tokens, not the names.
    model: str = option(
        "",
        "A Hub name (NAME or NAME@REVISION) or a folder in Hugging Face format.",
        required=True,
        may_change=True,
    )
    tokenizer: str = option(
        "", "Where the tokenizer and chat template come from, if not the model.", may_change=True
    )
    dtype: str = option(
        "auto",
        "The type of matrix products. auto is bfloat16 where the device has it.",
        one_of=("auto", "bfloat16", "float32"),
    )
    mesh: str = option(
        "",
        "Sizes of data, fsdp and tensor, as 'fsdp=4,tensor=2'; -1 takes the rest. Default: fsdp.",
        may_change=True,
    )
    attention: str = option(
        "auto",
        "The kernel. In bfloat16, auto is splash on a TPU and fused on a GPU.",
        one_of=("auto", "blocked", "splash", "fused"),
        may_change=True,
    )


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
    warmup_steps: int = option(150, "Updates over which the rate rises from 0.", at_least=0)
    lr_scheduler_type: str = option(
        "linear", "How the rate falls after warm-up.", one_of=("linear", "cosine", "constant")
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ClusterOptions, TuningOptions, DataOptions, ModelOptions):
    train_data: str = option(
        "",
        "Pairs or questions: a file, a folder or a Hub data set.",
        required=True,
        may_change=True,
    )
    eval_data: tuple[str, ...] = option(
        (), "Held-out sets, as 'SOURCE' or 'NAME=SOURCE,NAME=SOURCE'.", may_change=True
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

    calibration: str = option(
        "absolute", "The calibration term.", one_of=("none", "absolute", "expected", "brier")
    )
    calibration_weight: float = option(0.5, "The calibration term's weight, λ.", at_least=0)
    dpo_weight: float = option(1.0, "DPO's weight.", at_least=0)
    sft_weight: float = option(0.0, "The weight of the chosen tokens' cross-entropy.", at_least=0)
    sft_smoothing: float = option(0.0, "That term's label smoothing.", at_least=0, below=1)

    cache_dir: str = option(
        "", "Holds tokens and reference values. Default: OUTPUT_DIR/cache.", may_change=True
    )

    eval_steps: int = option(
        0, "Updates between evaluations; 0 is before and after only.", at_least=0, may_change=True
    )
    export_dtype: str = _export_dtype()

    profile_steps: int = option(
        0, "Trace this many updates into OUTPUT_DIR/profile.", at_least=0, may_change=True
    )
    peak_tflops: float = option(
        0.0, "A device's peak, for utilisation; 0 looks it up.", at_least=0, may_change=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(TrainOptions):
    topology: str = option("", "A TPU slice, such as v5e-256 or v5p-64.", required=True)
    num_slices: int = option(1, "How many such slices.", at_least=1, below=257)
    train_data: str = option("", "Not read: the plan is for the fullest rows.")
    output_dir: str = option("", "Not written.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostedOptions(Options):
    base_url: str = option(
        "", "An OpenAI-compatible endpoint that serves --model. The key is $OPENAI_API_KEY."
    )
    concurrency: int = option(8, "Requests in flight at once.", at_least=1, below=513)
    max_retries: int = option(6, "Further tries of a request that fails.", at_least=0, below=101)
    timeout: float = option(120.0, "Seconds to wait for a reply.", above=0, below=86400)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerOptions(Options):
    litcab: str = option("", "A layer from `catto litcab`, which changes the probabilities.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdjustedOptions(LayerOptions, HostedOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.litcab and self.base_url:
            raise UserError("--litcab needs the model's hidden states, which no endpoint gives.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShotOptions(Options):
    plain: bool = option(False, "Ask questions as plain text, though there is a chat template.")
    shots: int = option(0, "Answered questions to show before each one.", at_least=0, below=1001)
    shot_data: str = option("", "Questions with answers. The shots are its first rows.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.shots) != bool(self.shot_data):
            raise UserError("--shots and --shot_data go together: how many, and from which file.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(AdjustedOptions, ShotOptions, DataOptions, ModelOptions):
    data: str = option("", "Pairs or questions: a file, a folder or a Hub data set.", required=True)
    output: str = option("", "The JSON Lines file to write.", required=True)
    max_length: int = option(
        0, "The most tokens in a prompt with one response; 0 is the model's context.", at_least=0
    )
    keep: tuple[str, ...] = option((), "Fields to copy to the output, for `evaluate --by`.")
    cape: bool = option(False, "Average over every rotation of the options' order.")
    length_norm: str = option(
        "none",
        "What an option's log-probability is divided by, with --answer_by=text.",
        one_of=("none", "tokens", "characters"),
    )
    top_logprobs: int = option(20, "Tokens that an endpoint is asked to list.", at_least=1)


def _num_samples(default: int, at_least: int = 1) -> Any:
    return option(default, "Responses to draw for each question.", at_least=at_least, below=1025)


def _max_new_tokens(default: int, more: str = "") -> Any:
    return option(default, f"The most tokens in a response.{more}", at_least=min(default, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions(HostedOptions, ModelOptions):
    num_samples: int = _num_samples(1)
    max_new_tokens: int = _max_new_tokens(64)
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
class AnswerOptions(ShotOptions, QuestionOptions):
    grade: str = option(
        "auto",
        "How an answer is matched. auto: letter with options, number for numbers, else contains.",
        one_of=("auto", "letter", "number", "contains", "exact"),
    )
    answer_pattern: str = option(
        "", "A regular expression whose first group, in its last match, is the answer."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(AdjustedOptions, SamplingOptions, AnswerOptions):
    data: str = option("", "Questions: a file, a folder or a Hub data set.", required=True)
    output: str = option("", "The JSON Lines file to write.", required=True)
    num_beams: int = option(1, "Above 1, beam search in place of sampling.", at_least=1, below=65)
    contrastive: bool = option(False, "Contrastive decoding in place of sampling.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions(SamplingOptions):
    task: str = option("", "A task's name, or a Python file that defines TASK.", required=True)
    data: str = option("", "Its questions, with answers.", required=True)
    output_dir: str = option("", "Where the samples, the table and the report go.", required=True)
    columns: str = option("", f"{_COLUMNS} Default: the task's.")
    max_rows: int = option(0, "Use so many rows, drawn from --seed; 0 is all.", at_least=0)
    num_samples: int = _num_samples(16, at_least=2)
    max_new_tokens: int = _max_new_tokens(0, " 0 takes the task's.")
    num_beams: int = option(4, "For the baseline of beam search.", at_least=2, below=65)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeOptions(Options):
    train_data: str = option("", "Questions to learn from.", required=True)
    eval_data: str = option("", "Held-out questions.", required=True)
    output_dir: str = option(
        "", "Where each stage's files go. The same command resumes.", required=True
    )
    max_train_rows: int = option(0, "Use so many, drawn from --seed; 0 is all.", at_least=0)
    max_eval_rows: int = option(0, "Likewise, of the held-out questions.", at_least=0)
    max_new_tokens: int = _max_new_tokens(24)
    temperature: float = option(1.0, "For the samples to learn from; 0 is greedy.", at_least=0)
    seed: int = option(0, "For the rows, the samples and the training.", at_least=0, below=2**31)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DcaOptions(RecipeOptions, TuningOptions, QuestionOptions, ModelOptions):
    num_samples: int = _num_samples(1)
    over_options: bool = option(False, "Take C_i over the options, not the whole vocabulary.")
    align_to: str = option(
        "internal",
        "The number to learn: C_i, or C_i after Platt scaling on the training answers.",
        one_of=("internal", "calibrated"),
    )
    format_steps: int = option(0, "Updates that first teach the answer's format.", at_least=0)
    format_learning_rate: float = option(1e-4, "The rate of those updates.", above=0)


BASELINES = ("temperature", "p_ik", "self_consistency", "elicitation", "daca", "label_smoothing")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LitcabOptions(RecipeOptions, AnswerOptions, ModelOptions):
    num_samples: int = _num_samples(4)
    one_line: bool = option(False, "End a response at its first line break.")
    rank: int = option(0, "The layer's rank; 0 is full.", at_least=0)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClaimsOptions(LayerOptions, HostedOptions, ModelOptions):
    data: str = option("", "Long answers, or questions that ask for them.", required=True)
    output_dir: str = option("", "Where the claims and the report go.", required=True)
    columns: str = option("", _COLUMNS)
    max_new_tokens: int = _max_new_tokens(200)
    base_url: str = option("", "An OpenAI-compatible endpoint, to extract and judge claims.")
    judge_model: str = option("", "The model that it serves.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionOptions(Options):
    predictions: str = option(
        "", "JSON Lines, CSV, or lm-evaluation-harness's sample logs.", required=True
    )
    columns: str = option("", _COLUMNS)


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
        1000, "Bootstrap resamples for 95% intervals; 0 gives none.", at_least=0, below=100_001
    )
    seed: int = option(0, "For the bootstrap and the noise floor.", at_least=0, below=2**31)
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
        "auto cross-validates the methods that use labels. Those from kl on use --reference.",
        one_of=("auto", *_LABELLED, "decision", *_UNLABELLED),
    )
    reference: str = option("", "The base model's predictions for the same ids.")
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
        200, "Bootstrap resamples for 95% intervals; 0 gives none.", at_least=0, below=100_001
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    run_dir: str = option("", "The folder of a run, finished or not.", required=True)
    output: str = option("", "A new folder for the model.", required=True)
    step: int = option(0, "The checkpoint's step; 0 takes the latest.", at_least=0)
    model: str = option("", "For a LoRA run: where its starting model is, if it has moved.")
    export_dtype: str = _export_dtype()


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuickstartOptions(Options):
    output_dir: str = option(
        "runs/quickstart", "Where the data, runs and report go.", required=True
    )
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "The model to train.", required=True)
    max_steps: int = option(48, "Updates in each of the three runs.", at_least=1)
