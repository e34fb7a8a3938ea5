"""A question's text, from a template and a row's fields."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from catto_jax.data.readers.choices import letters
from catto_jax.data.readers.pairs import CONTEXT_FIELDS
from catto_jax.data.readers.rows import Row, from_cell
from catto_jax.data.readers.tables import field_name

_QUESTION = ("question", "question_stem", "question.stem", "ctx", "problem")
PLACEHOLDER = re.compile(r"\{([\w ]+)\}")

_log = logging.getLogger(__name__)


class Wording:
    """In the template, `{name}` stands for a field and `{choices}` for the lettered options."""

    def __init__(self, template: str) -> None:
        self._template = template.replace(r"\n", "\n")
        self._named = {field_name(name) for name in PLACEHOLDER.findall(self._template)}
        self.fields = {"context", *_QUESTION, *self._named}
        self.places_context = not self._named.isdisjoint(CONTEXT_FIELDS)
        self.lists_options = "choices" in self._named
        if not self._named:
            _warn_of_constant(template)

    def fill(self, row: Row, options: Sequence[str], more: Mapping[str, Any] = {}) -> str:
        question = row.first(*_QUESTION)
        # AI2's own files, and ProtoQA.
        question = row.nested("question.stem") or row.nested("question.original") or question
        marks = letters(row, len(options)) if self.lists_options else ""
        listing = "\n".join(f"{mark}. {text}" for mark, text in zip(marks, options, strict=False))
        values = row.fields | {"question": question, "choices": listing, **more}

        def fill(match: re.Match[str]) -> str:
            name = field_name(match[1])
            if values.get(name) is None:
                raise row.missing(name)
            if isinstance(values[name], dict | list) or not str(values[name]).strip():
                raise row.fault(f"{name!r} is empty or not text. Write it, or remove the row.")
            text = row.text(values[name])
            return self._background(row) + text if name == "question" else text

        return PLACEHOLDER.sub(fill, self._template)

    def _background(self, row: Row) -> str:
        """What the question cannot be answered without: its passage, or the tools on offer."""
        parts: list[Any] = []
        if "context" not in self._named and isinstance(row.first("context"), str):
            parts.append(row.fields["context"].strip())
        if isinstance(tools := from_cell(row.first("tools")), list):
            parts += ["Tools:" if tools else "Tools: none", *tools]
        return "".join(f"{part}\n" for part in parts if part)


@functools.cache  # A source is read several times.
def _warn_of_constant(template: str) -> None:
    _log.warning(
        "--question_template is %r, which has no {question}, so every row is asked the same. In a "
        "flag file, put a template that holds ' # ' in quotes.",
        template[:80],
    )
