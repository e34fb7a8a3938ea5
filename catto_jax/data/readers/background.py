"""What a question or a request cannot be answered without: its passage, its input and the like."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from catto_jax.data.readers.cells import field_name, from_cell, parse_cell
from catto_jax.data.readers.field_kinds import PASSAGES, may_tell_the_answer
from catto_jax.data.readers.messages import holds_messages
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import Prompt, Request

FIELDS = PASSAGES
_NAMES = frozenset(FIELDS)
_SHORT = 20  # Characters. A shorter text may well be part of some word by chance.
_LONG = 12  # Words. A question may well have fewer in common with its passage by chance.
# A line's ends, quotes, tags, a colon or a sentence's end set a text off. "A." or "1." does not.
_OPENS = r"""(?:^[ \t]*|(?<!\w)["'“‘`]|\w>\s*|(?<!\b[A-J])(?<!\b\d)[:.?!\]]\s+|[：。])"""
_CLOSES = r"""(?:[.?!]?(?:[ \t\r]*$|["'”’`](?!\w)|\s*</|(?<=[.?!])\s|\s+\w+:\s)|(?<=[。？！]))"""


def around(row: Row, request: str, shown: str = "", placed: Collection[str] = ()) -> str:
    """The request with those of the row's passages that neither it nor `shown` has already.

    A template has put the `placed` fields elsewhere.
    """
    passages = _passages(row, f"{shown}\n{request}", placed)
    after = passages.pop("input", "")
    return "\n".join([*passages.values(), request]) + (f"\n\n{after}" if after else "")


def before(row: Row, text: str, shown: str = "", placed: Collection[str] = ()) -> str:
    """As `around`, for a text whose end must stay its end. `shown` is what it has of the row."""
    return "\n".join([*_passages(row, shown or text, placed).values(), text])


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
    if len(text) >= _SHORT or text not in shown:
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


def plain(value: Any, joint: str = "\n") -> str:
    """A list has a line for each item, and a mapping a line `name: value` for each."""
    if isinstance(value, dict):
        lengths = {len(part) if isinstance(part, list) else 0 for part in value.values()}
        if len(value) > 1 and len(lengths) == 1 and min(lengths) > 1:  # Columns, as in HotpotQA.
            rows = zip(*value.values(), strict=True)
            return plain([dict(zip(value, row, strict=True)) for row in rows], joint)
        texts = {name: plain(part, " | ") for name, part in value.items()}
        return joint.join(f"{name}: {text}" for name, text in texts.items() if text)
    if isinstance(value, list) and any(isinstance(part, str | list | dict) for part in value):
        parts = [plain(part, " | ") for part in value]
        if joint == "\n" or all(isinstance(part, list | dict) for part in value):
            return "\n".join(filter(None, parts))
        return (" " if all(part.endswith((*".?!",)) for part in parts) else joint).join(parts)
    is_empty = value is None or (isinstance(value, list) and all(part is None for part in value))
    return "" if is_empty else str(value).strip()


def can_be_shown(row: Row, name: str) -> bool:
    """Whether a field is all text for the prompt. Else `columns` must pick from it."""
    if not isinstance(value := _value(row, name), dict | list):
        return True
    is_mixed = _is_picked_from(row, name) or any(map(may_tell_the_answer, _keys(value)))
    return not holds_messages(row, name) and (name in row.columns or not is_mixed)


def is_withheld(row: Row, name: str) -> bool:
    """Whether it is a passage that is not shown, since a part of it may tell the answer."""
    if name not in _NAMES or name not in row.fields or can_be_shown(row, name):
        return False
    return not holds_messages(row, name) and not _is_picked_from(row, name)


def _is_picked_from(row: Row, name: str) -> bool:
    return any(path.startswith(f"{name}.") for path in row.renamed)


def _passages(row: Row, shown: str, placed: Collection[str]) -> dict[str, str]:
    found = {}
    for name in FIELDS:
        if name not in row.fields or name in placed or name in row.renamed:
            continue
        value = _value(row, name)
        is_id = name not in ("input", "context") and str(value).isdigit()  # As in "article": 1207.
        if is_id or not can_be_shown(row, name) or not (text := plain(value)):
            continue
        if _restates(row, name, text) or not _is_embedded(row.fields[name], value, shown):
            found[name] = text
            shown += f"\n{text}"
    return found


def _restates(row: Row, name: str, text: str) -> bool:
    """Whether a hypothesis is its premise, or little more. The model must still see both."""
    is_premise = name == "premise" or (name == "context" and name in row.columns)
    if not is_premise or text not in (asked := str(row.first("question", "hypothesis") or "")):
        return False
    rest = asked.replace(text, "", 1).strip(" \n.")
    return not re.search(r"[.:?\n]", rest) and len(rest.split()) < _LONG


def _is_embedded(given: Any, value: Any, shown: str) -> bool:
    """Whether the prompt holds a field as a passage, as it is written or else part by part."""
    parts = [*texts_in(value)] if isinstance(value, list) else []
    if _is_set_off(plain(given), shown):
        return True
    return bool(parts) and all(_is_set_off(part.strip(), shown) for part in parts)


def _is_set_off(text: str, shown: str) -> bool:
    """A few words in the run of a sentence are no copy: "Add 2 to this" lacks its input, 2."""
    if f"\n{text}\n" in f"\n{shown}\n":
        return True
    if not is_within(text, shown):
        return False
    words = text.split()
    if len(words) >= _LONG or len(text) >= 8 * _LONG:
        return True
    return bool(re.search(_OPENS + r"\s+".join(map(re.escape, words)) + _CLOSES, shown, re.M))


def _value(row: Row, name: str) -> Any:
    """An `input` that spells a mapping is likely a task's JSON, and stays as typed."""
    given = row.fields[name]
    return (from_cell if name == "input" else parse_cell)(given) if row.in_table else given


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (field_name(str(key)) for key in value)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _keys(part)
