"""A user's own grader: a function of a question and a reply, given as it is or in a file."""

import contextlib
import functools
import inspect
import logging
import uuid
from collections.abc import Callable, Sequence

import numpy as np

from catto_jax.data.records import OpenQuestion
from catto_jax.grading.grader import Verdict
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.store import Store

GradeFunction = Callable[[OpenQuestion, str], bool | None]

_log = logging.getLogger(__name__)


class FunctionGrader:
    def __init__(self, function: GradeFunction, name: str, source: str = "") -> None:
        self._function, self.name, self._source = function, name, source
        self._has_raised = False
        try:
            inspect.signature(function).bind(None, "")
        except TypeError:
            raise UserError(f"The grader {name} must take a question and a reply.") from None

    @classmethod
    def read(cls, name: str) -> "FunctionGrader":
        """The file is run, so name only one that you trust."""
        if not (path := files.local_path(name)).is_file():
            raise UserError(f"`grade={name!r}` is not a file. Name one that defines 'grade'.")
        source = files.read_text(path)
        if not callable(function := files.run_python(path).get("grade")):
            raise UserError(f"{path} defines no 'grade'. Add `def grade(question, reply):`.")
        return cls(function, path.name, source)

    @functools.cached_property
    def identity(self) -> str:
        """Of its code and the values that it reads. Where they cannot be hashed, a new one."""
        from datasets.fingerprint import Hasher  # Slow to import.

        module = inspect.getmodule(getattr(self._function, "func", self._function))
        source = self._source
        if not source and module and module.__name__ != "__main__":
            with contextlib.suppress(OSError, TypeError):  # Hasher takes only such a one's name.
                source = inspect.getsource(module)
        try:
            return files.digest(source, Hasher.hash(self._function))
        except Exception:  # The user's objects may raise anything.
            return files.digest(source) if self._source else uuid.uuid4().hex

    def can_grade(self, question: OpenQuestion) -> bool:
        return True

    def verdicts(self, replies: Sequence[tuple[OpenQuestion, str]], store: Store) -> list[Verdict]:
        return [self._verdict(*each) for each in replies]

    def _verdict(self, question: OpenQuestion, reply: str) -> Verdict:
        try:
            verdict = self._function(question, reply)
        except Exception as error:  # Its message is not saved, since it may quote a key.
            if not self._has_raised:
                _log.warning("%s: the grader raised: %s", question.where, first_line(error))
            self._has_raised = True
            return f"the grader raised {type(error).__name__}"
        if verdict is None:
            return "the grader gave no verdict"
        if not isinstance(verdict, int | float | np.number | np.bool_) or verdict not in (0, 1):
            raise UserError(
                f"{question.where}: the grader {self.name} returned {verdict!r:.60}. Return True, "
                "False or None."
            )
        return bool(verdict)
