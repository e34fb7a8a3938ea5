"""Settings that name a model and say how data is read."""

import dataclasses

from catto_jax.options.base import Options, option
from catto_jax.runtime.errors import UserError

ANSWER_CUE = r"\nAnswer:"
COLUMNS_HELP = (
    "Your field names, as 'ours=theirs,ours=a+b,ours=outer.inner'. "
    "With no header, number them from 1. 'ignore=a+b' leaves fields unread."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionOptions(Options):
    # A resumed run compares the tokens that these lead to, not the flags.
    columns: str = option("", COLUMNS_HELP, may_change=True)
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
class DeviceOptions(Options):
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
class ModelOptions(DeviceOptions):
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostedOptions(Options):
    base_url: str = option(
        "", "An OpenAI-compatible endpoint that serves --model. The key is $OPENAI_API_KEY."
    )
    concurrency: int = option(8, "Requests in flight at once.", at_least=1, below=513)
    max_retries: int = option(6, "Further tries of a request that fails.", at_least=0, below=101)
    timeout: float = option(120.0, "Seconds to wait for a reply.", above=0, below=86400)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShotOptions(Options):
    plain: bool = option(False, "Ask questions as plain text, though there is a chat template.")
    answer_cue: str = option(ANSWER_CUE, "With --plain, what follows each question.")
    shots: int = option(0, "Answered questions to show before each one.", at_least=0, below=1001)
    shot_data: str = option("", "Questions with answers. The shots are its first rows.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.shots) != bool(self.shot_data):
            raise UserError("--shots and --shot_data go together: how many, and from which file.")
        if self.answer_cue != ANSWER_CUE and not self.plain:
            raise UserError("--answer_cue ends a question that is plain text. Add --plain.")
