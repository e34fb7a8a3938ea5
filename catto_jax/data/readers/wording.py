"""A question's text, from a template and a row's fields."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from catto_jax.data.readers import background
from catto_jax.data.readers.choices import letters
from catto_jax.data.readers.pairs import CONTEXT_FIELDS
from catto_jax.data.readers.rows import Row, from_cell
from catto_jax.data.readers.tables import field_name
from catto_jax.runtime.errors import UserError

_QUESTION = ("question", "question_stem", "question.stem", "ctx", "problem", "query")
_LAST_RESORTS = ("instruction", "input")  # Beside a question, these two are its background.
PLACEHOLDER = re.compile(r"\{([\w ]+)\}")


class Wording:
    """In the template, `{name}` stands for a field and `{choices}` for the lettered options."""

    def __init__(self, template: str) -> None:
        self._template = template.replace(r"\n", "\n")
        self.named = {field_name(name) for name in PLACEHOLDER.findall(self._template)}
        self.fields = {*background.FIELDS, *_QUESTION, *self.named}
        self.places_context = not self.named.isdisjoint(CONTEXT_FIELDS)
        self.lists_options = "choices" in self.named
        if not self.named:
            raise UserError(
                f"`question_template` is {template[:80]!r}, which would ask every row the same. "
                "Add {question}. In a flag file, put a template that holds ' # ' in quotes."
            )

    def fill(self, row: Row, options: Sequence[str], more: Mapping[str, Any] = {}) -> str:
        marks = letters(row, len(options)) if self.lists_options else ""
        listing = "\n".join(f"{mark}. {text}" for mark, text in zip(marks, options, strict=False))
        values = row.fields | {"question": _question(row), "choices": listing, **more}
        names = map(field_name, PLACEHOLDER.findall(self._template))
        texts = {name: _text(row, name, values.get(name)) for name in names}
        # Passages go with the question or, if the template has none, before it all.
        others = "\n".join(texts[name] for name in self.named - {"choices", *more})
        if "question" in texts:
            asked = _tools(row) + texts["question"]
            texts["question"] = background.around(row, asked, others, self.named)
        filled = PLACEHOLDER.sub(lambda match: texts[field_name(match[1])], self._template)
        if "question" in texts:
            return filled
        return background.before(row, filled, others, self.named)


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
                f"`columns` '{name}={name}.YOUR_FIELD'."
            )
        value = background.plain(value)
    if isinstance(value, dict | list) or not str(value).strip():
        raise row.fault(f"{name!r} is empty or not text. Write it, or remove the row.")
    return row.text(value)


def _tools(row: Row) -> str:
    if not isinstance(tools := from_cell(row.first("tools")), list):
        return ""
    return "".join(f"{part}\n" for part in ["Tools:" if tools else "Tools: none", *tools] if part)
