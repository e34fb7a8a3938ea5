"""A field as text or as messages, in OpenAI's form or ShareGPT's; and the turns before it."""

import json
from typing import Any

from catto_jax.data.readers.cells import parse_cell, plain_label
from catto_jax.data.readers.rows import Row
from catto_jax.data.records import TOOL_ROLES, Messages, Prompt, Response, as_messages

_ROLES = {"human": "user", "prompter": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")
_USUAL_ROLES = {"system", "user", "assistant", "function_call", *TOOL_ROLES, *_ROLES}
_SYSTEMS, _HISTORIES = ("system", "system_prompt"), ("history", "chat_history")
CONTEXT_FIELDS = (*_SYSTEMS, *_HISTORIES)


def text_or_messages(row: Row, name: str) -> Response:
    """Text stays text, except in a table, whose cells have no other way to hold messages."""
    if name not in row.fields:
        raise row.missing(name)
    value = row.fields[name]
    if row.in_table and isinstance(value, str):
        turns = _as_turns(parse_cell(value))
        if turns and any(_role(turn) in _USUAL_ROLES for turn in turns):
            value = turns
        elif turns == [] and _has_message_cell(row):
            value = []
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if (turns := _as_turns(value)) is None:
        raise row.fault(
            f'{name!r} is neither text nor messages. Write "text" or '
            '[{"role": ..., "content": ...}].'
        )
    return [_message(row, name, turn) for turn in turns]


def holds_messages(row: Row, name: str) -> bool:
    return bool(_as_turns(row.parsed(row.fields.get(name))))


def with_context(row: Row, prompt: Prompt) -> Prompt:
    """The prompt after the row's system text and earlier turns, if it has any."""
    context: Messages = []
    for name in _SYSTEMS:
        if row.fields.get(name) and (system := text_or_messages(row, name)):
            context += as_messages(system, "system")
    context = joined(context, _history(row))
    if not context:
        return prompt
    if isinstance(prompt, str):
        field = "system" if context[0]["role"] == "system" else "history"
        raise row.fault(
            f"a {field!r} field needs a chat. Pass `as_chat=True`, or remove the field."
        )
    return joined(context, as_messages(prompt, "user"))


def joined(earlier: Messages, later: Messages) -> Messages:
    """One conversation of both, with what they have in common once, and one system turn."""
    if not earlier or not later:
        return earlier or later
    systems = [turns[0] for turns in (earlier, later) if turns[0]["role"] == "system"]
    if len(systems) == 2:
        first, second = (turn["content"] for turn in systems)
        text = second if first.strip() in second else f"{first}\n\n{second}"
        systems = [systems[1] | {"content": text}]
    a, b = (turns[1:] if turns[0]["role"] == "system" else turns for turns in (earlier, later))
    keys_a, keys_b = ([turn_key(turn) for turn in turns] for turns in (a, b))
    if keys_a in (keys_b[: len(a)], keys_b[-len(a) :]):
        return systems + b
    overlaps = (n for n in range(min(len(a), len(b)), 0, -1) if keys_a[-n] == keys_b[0])
    overlap = next((n for n in overlaps if keys_a[-n:] == keys_b[:n]), 0)
    return systems + a + b[overlap:]


def turn_key(turn: dict[str, Any]) -> tuple[str, str]:
    """Equal for two copies of a turn."""
    return turn["role"], turn["content"].strip()


def _history(row: Row) -> Messages:
    """Earlier turns, as messages or as Alpaca's list of [request, reply]."""
    name = next((name for name in _HISTORIES if row.fields.get(name)), "")
    if not name:
        return []
    turns: Messages = []
    for entry in row.items(name, row.fields[name]):
        if _role(entry):
            turns.append(_message(row, name, entry))
        elif isinstance(entry, list | tuple) and list(map(type, entry)) == [str, str]:
            turns += as_messages(entry[0], "user") + as_messages(entry[1], "assistant")
        else:
            raise row.fault(f'cannot read {name!r}. Write it as [["request", "reply"], ...].')
    return turns


def _has_message_cell(row: Row) -> bool:
    cells = (_as_turns(parse_cell(value)) or [] for value in row.fields.values())
    return any(_role(turn) in _USUAL_ROLES for turns in cells for turn in turns)


def _as_turns(value: Any) -> list[dict[str, Any]] | None:
    turns = [value] if isinstance(value, dict) else value
    return turns if isinstance(turns, list) and all(map(_role, turns)) else None


def _role(turn: Any) -> str:
    """Empty for what is no message."""
    named = {str(k).lower(): v for k, v in turn.items()} if isinstance(turn, dict) else {}
    return plain_label(named.get("role") or named.get("from") or "").rstrip(".:")


def _message(row: Row, name: str, given: dict[str, Any]) -> dict[str, Any]:
    role = _ROLES.get(_role(given), _role(given))
    turn = {key.lower(): value for key, value in given.items() if value is not None}
    if not turn.pop("role", None):
        turn.pop("from")
    # A null is an empty text, but a missing key may be a misspelt one.
    may_be_empty = {"content", "value", "tool_calls", "function_call"} & set(map(str.lower, given))
    content = turn.pop("content", turn.pop("value", "" if may_be_empty else None))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise row.fault(f"a message in {name!r} lacks a 'role' or a text 'content'. Give it both.")
    if role == "function_call":  # ShareGPT's form of a tool call.
        role, content, turn["function_call"] = "assistant", "", _json(row, name, content)
    if calls := turn.pop("function_call", None):
        calls = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    calls = turn.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise row.fault(f"'tool_calls' in {name!r} is not a list of objects. Write it as one.")
    return {"role": role, "content": content, **turn}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _json(row: Row, name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise row.fault(
            f"a function_call in {name!r} is not JSON. "
            'Write it as {"name": ..., "arguments": ...}.'
        ) from None
