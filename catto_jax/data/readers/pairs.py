"""Preference pairs from TRL's layouts, ShareGPT and Alpaca."""

import os
import re
from typing import Any

from catto_jax.data.readers.rows import Row, from_cell
from catto_jax.data.records import Messages, Pair, Prompt, Request, Response

PROMPT_FIELDS = ("prompt", "conversations", "messages", "instruction", "question")
FIELDS = {*PROMPT_FIELDS, "input", "system", "chosen", "rejected", "tools", "chat_template_kwargs"}

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_ASSISTANT_MARK = "\n\nAssistant:"  # Opens a reply in HH-RLHF's transcripts.


def read_pair(row: Row, row_id: str | int, as_chat: bool) -> Pair:
    """With `as_chat`, plain strings become a user's request and the assistant's replies."""
    chosen, rejected = text_or_messages(row, "chosen"), text_or_messages(row, "rejected")
    if type(chosen) is not type(rejected):
        raise row.fault("one response is text and the other messages. Write both the same way.")
    prompt = _prompt(row, as_chat)

    if isinstance(chosen, list) and isinstance(rejected, list):
        # Responses may repeat the whole conversation, beside a prompt field or without one.
        if prompt is None or (chosen and chosen[0]["role"] in ("system", "user")):
            prompt, chosen, rejected = _split_messages(row, chosen, rejected)
        elif not isinstance(prompt, list):
            prompt = _user_turn(prompt)
    elif prompt is None:
        prompt, chosen, rejected = _split_text(row, str(chosen), str(rejected))

    if (system := row.fields.get("system")) and isinstance(system, str):
        if isinstance(prompt, str):
            raise row.fault("a 'system' field needs a chat. Pass --as_chat, or remove the field.")
        turns = prompt if isinstance(prompt, list) else _user_turn(prompt)
        if turns[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *turns]
    return Pair(row_id, row.where, prompt, chosen, rejected, _template_args(row))


def text_or_messages(row: Row, name: str) -> Response:
    if name not in row.fields:
        raise row.missing(name)
    value = row.fields[name]
    turns = [value] if isinstance(value, dict) else from_cell(value)
    if isinstance(turns, list) and all(map(_is_message, turns)) and (turns or value == []):
        return [_message(row, name, turn) for turn in turns]
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise row.fault(
        f'{name!r} is neither text nor messages. Write "text" or [{{"role": ..., "content": ...}}].'
    )


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and any(key.lower() in ("role", "from") for key in turn)


def _message(row: Row, name: str, turn: dict[str, Any]) -> dict[str, Any]:
    turn = {key.lower(): value for key, value in turn.items() if value is not None}
    role = str(turn.pop("role", None) or turn.pop("from", "")).strip().lower()
    content = turn.pop("content", turn.pop("value", "" if "tool_calls" in turn else None))
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not role or not isinstance(content, str):
        raise row.fault(f"a message in {name!r} lacks a 'role' or a text 'content'. Give it both.")
    return {"role": _ROLES.get(role, role), "content": content, **turn}


def _prompt(row: Row, as_chat: bool) -> Prompt | None:
    name = next((name for name in PROMPT_FIELDS if name in row.fields), None)
    if name is None:
        return None
    prompt = text_or_messages(row, name)
    if isinstance(prompt, list):
        return prompt or None
    if name == "instruction" and row.fields.get("input"):
        prompt = f"{prompt}\n\n{row.fields['input']}"
    return Request(prompt) if as_chat or name in ("instruction", "question") else prompt


def _user_turn(prompt: str | Request) -> Messages:
    return [{"role": "user", "content": prompt if isinstance(prompt, str) else prompt.text}]


def _split_messages(
    row: Row, chosen: Messages, rejected: Messages
) -> tuple[Messages, Messages, Messages]:
    """The prompt is the turns that both share, up to the last that is not the assistant's."""
    shared = 0
    for number, (a, b) in enumerate(zip(chosen, rejected, strict=False), 1):
        if a != b:
            break
        if a["role"] != "assistant" and number < min(len(chosen), len(rejected)):
            shared = number
    if not shared:
        raise row.fault("the two conversations share no opening turn. Give them one prompt.")
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _split_text(row: Row, chosen: str, rejected: str) -> tuple[str, str, str]:
    """Splits after the last `Assistant:` that both share, or else between shared words."""
    shared = os.path.commonprefix([chosen, rejected])
    if _ASSISTANT_MARK in shared:
        cut = shared.rindex(_ASSISTANT_MARK) + len(_ASSISTANT_MARK)
    else:
        # The last gap leaves each response a word, also where one text begins with the other.
        gaps = [gap.start() for gap in re.finditer(r"\s+", shared)]
        cut = gaps[-1] if gaps else len(shared)
    if not cut:
        raise row.missing("prompt")
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _template_args(row: Row) -> dict[str, Any]:
    args = row.fields.get("chat_template_kwargs") or {}
    if not isinstance(args, dict):
        raise row.fault("'chat_template_kwargs' is not an object. Write it as one, or remove it.")
    tools = row.items("tools", row.fields.get("tools") or [])
    return args | {"tools": tools} if tools else args
