"""Settings that say how a written answer is graded."""

import dataclasses

from catto_jax.options.base import option
from catto_jax.options.inputs import QuestionOptions, ShotOptions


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
