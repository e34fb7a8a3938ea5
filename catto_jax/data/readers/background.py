"""What a question or a request cannot be answered without: its passage, its input and the like."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from catto_jax.data.readers.messages import holds_messages
from catto_jax.data.readers.rows import Row, from_cell
from catto_jax.data.records import Prompt, Request

# In the order in which they are shown. `input` follows the request, and the others precede it.
FIELDS = (
    *("instruction", "background", "context", "contexts", "passage", "passages", "article"),
    *("story", "paragraph", "paragraphs", "document", "documents", "dialogue", "premise", "input"),
)
_NAMES = frozenset(FIELDS)
_SHORT = 20  # Characters. A shorter text may well be part of some word by chance.


def around(row: Row, request: str, shown: str = "", placed: Collection[str] = ()) -> str:
    """The request with those of the row's passages that neither it nor `shown` has already.

    A template has put the `placed` fields elsewhere.
    """
    passages = _passages(row, f"{shown}\n{request}", placed)
    after = passages.pop("input", "")
    return "\n".join([*passages.values(), request]) + (f"\n\n{after}" if after else "")


def before(row: Row, text: str, placed: Collection[str] = ()) -> str:
    """As `around`, for a text whose end must stay its end."""
    return "\n".join([*_passages(row, text, placed).values(), text])


def with_background(row: Row, prompt: Prompt) -> Prompt:
    """In a chat, passages join the last request. Plain text is continued, so they open it."""
    if _NAMES.isdisjoint(row.fields):
        return prompt
    if isinstance(prompt, str):
        return before(row, prompt)
    if isinstance(prompt, Request):
        return Request(around(row, prompt.text))
    requests = [i for i, turn in enumerate(prompt) if turn["role"] == "user"]
    if not requests:
        return prompt
    last, shown = requests[-1], "\n".join(texts_in(prompt))
    turn = prompt[last] | {"content": around(row, prompt[last]["content"], shown)}
    return [*prompt[:last], turn, *prompt[last + 1 :]]


def is_within(text: str, shown: str) -> bool:
    """Whatever the spacing of the two."""
    text = text.strip()
    if len(text) >= _SHORT and text in shown:
        return True
    text, shown = " ".join(text.split()), " ".join(shown.split())
    if len(text) >= _SHORT:
        return text in shown
    return bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", shown, re.ASCII))


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a prompt or a field."""
    if isinstance(value, Request):
        yield value.text
    elif isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)


def _passages(row: Row, shown: str, placed: Collection[str]) -> dict[str, str]:
    found = {}
    for name in FIELDS:
        if name not in row.fields or name in placed or name in row.renamed:
            continue
        parts = [part for part in _parts(row, name) if part and not is_within(part, shown)]
        if parts:
            found[name] = "\n".join(parts)
            shown += f"\n{found[name]}"
    return found


def _parts(row: Row, name: str) -> list[str]:
    """A text, or a list's texts. What has more structure is left for --columns to pick from."""
    given = row.fields[name]
    if holds_messages(row, name):
        return []
    value = from_cell(given) if row.in_table else given
    if isinstance(value, list) and all(isinstance(part, str | None) for part in value):
        return [part.strip() for part in value if part]
    is_structured = any(texts_in(given)) and not isinstance(given, str)
    is_id = name not in ("input", "context") and str(value).isdigit()  # As in "article": 1207.
    return [] if (is_structured and name != "input") or is_id else [str(given).strip()]
