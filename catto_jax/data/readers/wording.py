"""A question's prompt: the row's own, or one made from a template and the row's fields."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from catto_jax.data.readers import background
from catto_jax.data.readers.cells import field_name, from_cell
from catto_jax.data.readers.choices import lettered_fields, letters
from catto_jax.data.readers.messages import CONTEXT_FIELDS, text_or_messages, with_context
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.unread import Unread
from catto_jax.data.records import Prompt, Request
from catto_jax.runtime.errors import UserError

_QUESTION = ("question", "question_stem", "question.stem", "ctx", "problem", "query")
_LAST_RESORTS = ("instruction", "input")  # Beside a question, these two are its background.
PLACEHOLDER = re.compile(r"\{([\w ]+)\}")


class Wording:
    """In the template, `{name}` stands for a field and `{choices}` for the lettered options."""

    def __init__(self, template: str) -> None:
        self._template = template.replace(r"\n", "\n")
        self._named = {field_name(name) for name in PLACEHOLDER.findall(self._template)}
        self.fields = {*background.FIELDS, *_QUESTION, *self._named}
        self.lists_options = "choices" in self._named
        if not self._named:
            raise UserError(
                f"`question_template` is {template[:80]!r}, which would ask every row the same. "
                "Add {question}. In a .cfg file, put a template that holds ' # ' in quotes."
            )

    def prompt(
        self, row: Row, options: Sequence[str], unread: Unread, more: Mapping[str, Any] = {}
    ) -> Prompt:
        """With its passages, after its system text and earlier turns. `more` replaces fields."""
        read = {*CONTEXT_FIELDS, *lettered_fields(row)}
        if has_ready_prompt(row):
            unread.note(row, prompt := _ready_prompt(row), {"prompt", *read})
            return prompt
        prompt = Request(self._fill(row, options, more))
        if self._named.isdisjoint(CONTEXT_FIELDS):
            prompt = with_context(row, prompt)
        else:  # The template places them.
            read -= {*CONTEXT_FIELDS}
        read |= self._named - {"question"}
        read.add("tools" if "question" in self._named else "question")  # A template may omit it.
        if "answer" in more and "answer" not in row.fields:
            read.add("text")  # It is the answer to judge.
        unread.note(row, prompt, read)
        return prompt

    def _fill(self, row: Row, options: Sequence[str], more: Mapping[str, Any]) -> str:
        marks = letters(row, len(options)) if self.lists_options else ""
        listing = "\n".join(f"{mark}. {text}" for mark, text in zip(marks, options, strict=False))
        values = row.fields | {"question": _question(row), "choices": listing, **more}
        names = map(field_name, PLACEHOLDER.findall(self._template))
        texts = {name: _text(row, name, values.get(name)) for name in names}
        # Passages go with the question or, if the template has none, before it all.
        others = "\n".join(texts[name] for name in self._named - {"choices", *more})
        if "question" in texts:
            asked = _tools(row) + texts["question"]
            texts["question"] = background.around(row, asked, others, self._named)
        filled = PLACEHOLDER.sub(lambda match: texts[field_name(match[1])], self._template)
        if "question" in texts:
            return filled
        return background.before(row, filled, others, self._named)


def has_ready_prompt(row: Row) -> bool:
    """A 'prompt' needs no wording, unless `columns` has another use for it: question=prompt."""
    return bool(row.fields.get("prompt")) and "prompt" not in row.renamed


def asks_something(row: Row) -> bool:
    return has_ready_prompt(row) or bool(_question(row))


def _ready_prompt(row: Row) -> Prompt:
    prompt = text_or_messages(row, "prompt")
    named = [name for name in CONTEXT_FIELDS if from_cell(row.fields.get(name))]
    if named and isinstance(prompt, str):
        raise row.fault(
            f"a {named[0]!r} field needs a chat, and this 'prompt' is plain text. Call it "
            "'question', write it as messages, or remove that field."
        )
    return background.with_background(row, with_context(row, prompt))


def _question(row: Row) -> Any:
    """The nested ones are those of AI2's own files, and of ProtoQA."""
    fallbacks = (name for name in _LAST_RESORTS if name not in row.renamed)
    named = row.first(*_QUESTION, *fallbacks)
    return row.nested("question.stem") or row.nested("question.original") or named


def _text(row: Row, name: str, value: Any) -> str:
    if value is None:
        raise row.missing(name)
    if name not in ("question", "answer") and isinstance(value, dict | list):
        if not background.can_be_shown(row, name):
            raise row.fault(
                f"not all of {name!r} is for the prompt. Pick the part that is, as in "
                f"`columns='{name}={name}.YOUR_FIELD'`."
            )
        value = background.plain(value)
    if isinstance(value, dict | list) or not str(value).strip():
        raise row.fault(f"{name!r} is empty or not text. Write it, or remove the row.")
    return row.text(value)


def _tools(row: Row) -> str:
    if not isinstance(tools := from_cell(row.first("tools")), list):
        return ""
    return "".join(f"{part}\n" for part in ["Tools:" if tools else "Tools: none", *tools] if part)
