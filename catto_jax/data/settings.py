"""Settings that say how rows are read and worded."""

from collections.abc import Mapping, Sequence
from typing import Any

from catto_jax.data.readers.storage import Data, Source, as_source
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import Converted, Settings, of_type, setting

ANSWER_CUE = r"\nAnswer:"
COLUMNS_HELP = (
    "Your field names, as 'ours=theirs,ours=a+b,ours=outer.inner'. "
    "With no header, number them from 1. 'ignore=a+b' leaves fields unread."
)

Rows = Converted[Data | None, Source]
Columns = Converted[str | Mapping[str, str | int | Sequence[str | int]] | None, str]


def as_rows(given: Any, name: str) -> Source:
    return "" if isinstance(given, str) and not given else as_source(given, name)


def columns_setting(more: str = "", **rules: Any) -> Any:
    return setting("", COLUMNS_HELP + more, convert=_as_columns, **rules)


def _as_columns(given: Any, name: str) -> str:
    if not isinstance(given, Mapping):
        return of_type(str, given, name)
    entries = []
    for ours, theirs in given.items():
        names = [*map(str, theirs if isinstance(theirs, list | tuple) else [theirs])]
        if any(set(each) & set(",+") for each in names):
            raise BadKeyword(
                f"`{name}` cannot name {theirs!r:.80}. Rename it without a comma or a +."
            )
        entries.append(f"{ours}={'+'.join(names)}")
    return ",".join(entries)


class QuestionSettings(Settings):
    # A resumed run compares the tokens that these lead to, not the settings.
    columns: Columns = columns_setting(may_change=True)
    choices: str = setting(
        "",
        "Options for rows that list none: 'no,yes', or with the file's labels, 'neg=no,pos=yes'.",
        may_change=True,
    )
    question_template: str = setting(
        "",
        r"Your wording of a question, as '{question}\n{choices}'. {name} stands for any field.",
        may_change=True,
    )


class DataSettings(QuestionSettings):
    answer_by: str = setting(
        "letter",
        "How the model replies: an option's letter, its text, or Yes or No to a given answer.",
        one_of=("letter", "text", "yes_no"),
        may_change=True,
    )
    as_chat: bool = setting(
        False,
        "Send plain-text pairs through the chat template, as a request and its replies.",
        may_change=True,
    )


class ShotSettings(QuestionSettings):
    plain: bool = setting(False, "Ask questions as plain text, though there is a chat template.")
    answer_cue: str = setting(ANSWER_CUE, "With `plain`, what follows each question.")
    shots: int = setting(0, "Answered questions to show before each one.", at_least=0, below=1001)
    shot_data: Rows = setting(
        "", "Questions with answers. The shots are its first rows.", convert=as_rows
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if bool(self.shots) != bool(self.shot_data):
            raise UserError("`shots` and `shot_data` go together: how many, and from which file.")
        if self.answer_cue != ANSWER_CUE and not self.plain:
            raise UserError("`answer_cue` ends a question that is plain text. Add `plain=True`.")
