"""Settings that say how a written answer is graded."""

import dataclasses
import re

from catto_jax.options.base import option
from catto_jax.options.inputs import QuestionOptions, ShotOptions
from catto_jax.runtime.errors import UserError

RULES = ("auto", "letter", "number", "contains", "exact")
FUNCTION = "function:"  # With its name, what `grade` holds in place of a Python caller's function.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerOptions(ShotOptions, QuestionOptions):
    grade: str = option(
        "auto",
        f"A rule ({', '.join(RULES)}), judge, or a Python file with grade(question, reply).",
    )
    answer_pattern: str = option(
        "", "A regular expression whose first group, in its last match, is the answer."
    )
    judge_model: str = option("", "With --grade=judge, a Hub name, a folder or a hosted model.")
    judge_base_url: str = option("", "The endpoint that serves it. Default: --base_url, if any.")
    judge_temperature: float = option(0.0, "Reasoning models accept only 1.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grade.lower() in (*RULES, "judge"):
            object.__setattr__(self, "grade", self.grade.lower())
        elif not (self.grade.lower().endswith(".py") or self.grade.startswith(FUNCTION)):
            raise UserError(
                f"--grade={self.grade} is not allowed: it must be one of {', '.join(RULES)}, "
                "judge, or a Python file."
            )
        if self.grade == "judge" and not self.judge_model:
            raise UserError("--grade=judge needs a model. Name it with --judge_model.")
        if self.grade != "judge" and (self.judge_model or self.judge_base_url):
            raise UserError("--judge_model and --judge_base_url are for --grade=judge. Add that.")
        if re.search(r"//[^/]*@|\?", self.judge_base_url):
            raise UserError(
                "--judge_base_url is saved with the results, so it may hold no password and no "
                "query. Put the key in OPENAI_API_KEY."
            )
