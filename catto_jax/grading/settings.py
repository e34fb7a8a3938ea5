"""Settings that say how a written answer is graded."""

from collections.abc import Callable
from typing import Any

from catto_jax.data.settings import ShotSettings
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import FUNCTION, Converted, PathName, of_type, setting

RULES = ("auto", "letter", "number", "contains", "exact")


def _as_grader(given: Any, name: str) -> str | Callable[..., Any]:
    if callable(given):
        return given
    if (text := of_type(str, given, name)).lower() in (*RULES, "judge"):
        return text.lower()
    if text.lower().endswith(".py") or text.startswith(FUNCTION):
        return text
    raise UserError(
        f"`{name}={text!r}` is not allowed: it must be one of {', '.join(RULES)}, judge, or a "
        "Python file."
    )


class AnswerSettings(ShotSettings):
    grade: Converted[PathName | Callable[..., Any], str | Callable[..., Any]] = setting(
        "auto",
        f"A rule ({', '.join(RULES)}), judge, or a Python file with grade(question, reply).",
        convert=_as_grader,
    )
    answer_pattern: str = setting(
        "", "A regular expression whose first group, in its last match, is the answer."
    )
