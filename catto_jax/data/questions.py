"""How a question is put to a model, and the replies that it chooses from."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from catto_jax.data import choices
from catto_jax.data.pairs import text_or_messages
from catto_jax.data.records import LETTERS, Prompt, Question, Request
from catto_jax.data.rows import Row, from_cell
from catto_jax.data.tables import field_name
from catto_jax.errors import UserError
from catto_jax.options import DataOptions

_TEMPLATES = {
    "letter": "{question}\n{choices}\nAnswer with one letter.",
    "text": "{question}",
    "yes_no": "{question}\nProposed answer: {answer}\nIs that correct? Answer Yes or No.",
}
_QUESTION = ("question", "question_stem", "ctx")
_PLACEHOLDER = re.compile(r"\{([\w ]+)\}")


class QuestionReader:
    """Rows to questions, worded as the flags say."""

    def __init__(self, options: DataOptions, cape: bool = False) -> None:
        self._answer_by, self._cape = options.answer_by, cape
        self._shared = choices.parse_choices(options.choices)
        self._template = options.question_template.replace(r"\n", "\n")
        self._template = self._template or _TEMPLATES[options.answer_by]
        self._named = {field_name(name) for name in _PLACEHOLDER.findall(self._template)}
        self.fields = {"prompt", "context", "correct", *_QUESTION, *choices.FIELDS, *self._named}
        if cape and self._answer_by == "yes_no":
            raise UserError("--cape reorders the options, and --answer_by=yes_no lists none.")
        if cape and "choices" not in self._named:
            raise UserError("--cape reorders the options. Put {choices} in --question_template.")

    def read(self, row: Row, row_id: str | int) -> Question:
        texts: list[str] = []
        if self._answer_by == "yes_no":
            replies, answer = ["No", "Yes"], row.truth("correct")
        else:
            texts, answer = choices.read_choices(row, self._shared)
            replies = texts if self._answer_by == "text" else list(LETTERS[: len(texts)])
        if row.fields.get("prompt"):
            if self._cape:
                raise row.fault(
                    "--cape cannot reorder the options in a 'prompt'. Give a 'question'."
                )
            return Question(row_id, row.where, text_or_messages(row, "prompt"), (*replies,), answer)
        starts = range(len(texts) if self._cape else 1)
        prompt, *rotated = (Request(self._ask(row, texts[i:] + texts[:i])) for i in starts)
        return Question(row_id, row.where, prompt, (*replies,), answer, (*rotated,))

    def _ask(self, row: Row, options: Sequence[str]) -> str:
        listing = "\n".join(f"{LETTERS[i]}. {text}" for i, text in enumerate(options))
        values = row.fields | {"question": row.first(*_QUESTION), "choices": listing}
        if self._answer_by == "yes_no":
            given = from_cell(row.first("answer", "text"))
            if row.first("choices", "options") and "answer" in row.fields:
                texts, index = choices.read_choices(row, [])
                given = given if index is None else texts[index]
            given = given[0] if isinstance(given, list) and len(given) == 1 else given
            values["answer"] = "(none)" if given == "" else given  # A model may reply nothing.

        def fill(match: re.Match[str]) -> str:
            name = field_name(match[1])
            if values.get(name) is None:
                raise row.missing(name)
            if isinstance(values[name], dict | list) or not str(values[name]).strip():
                raise row.fault(f"{name!r} is empty or not text. Write it, or remove the row.")
            text = str(values[name]).strip()
            return self._background(row) + text if name == "question" else text

        return _PLACEHOLDER.sub(fill, self._template)

    def _background(self, row: Row) -> str:
        """What the question cannot be answered without: its passage, or the tools on offer."""
        parts: list[Any] = []
        if "context" not in self._named and isinstance(row.first("context"), str):
            parts.append(row.fields["context"].strip())
        if isinstance(tools := row.first("tools"), list):
            parts += ["Tools:" if tools else "Tools: none", *tools]
        return "".join(f"{part}\n" for part in parts if part)


def with_shots(question: Question, answered: Sequence[Question], count: int) -> Question:
    """After the first `count` of `answered`, of which none is the question itself."""
    others = [shot for shot in answered[: count + 1] if shot.prompt != question.prompt][:count]
    if len(others) < count:
        raise UserError(
            f"{question.where}: --shot_data has only {len(others)} other row(s). Lower --shots."
        )
    shots = []
    for shot in others:
        if shot.answer is None:
            raise UserError(f"{shot.where}: a shot needs its answer. Add it, or remove the row.")
        shots.append((_request(shot.prompt, shot).text, shot.replies[shot.answer]))
    prompt, *rotated = (
        Request(_request(each, question).text, tuple(shots))
        for each in (question.prompt, *question.rotated)
    )
    return dataclasses.replace(question, prompt=prompt, rotated=tuple(rotated))


def _request(prompt: Prompt, question: Question) -> Request:
    if not isinstance(prompt, Request):
        raise UserError(
            f"{question.where}: a 'prompt' is sent as it is, so --shots cannot apply. "
            "Give a 'question' instead."
        )
    return prompt
