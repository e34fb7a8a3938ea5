"""Preference pairs, and prompts with one response, from TRL's layouts, ShareGPT and Alpaca."""

import collections
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

from catto_jax.data.readers.messages import holds_messages, read_history, text_or_messages
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.tables import field_name
from catto_jax.data.records import Messages, Pair, Prompt, Request, Response, is_blank

_CONVERSATIONS = ("conversations", "messages")
_REQUESTS = ("instruction", "question", "input")
_PROMPTS = ("prompt", *_CONVERSATIONS, *_REQUESTS)
_PROMPT_LIKE = (*_REQUESTS, "context", "query", "problem")
_OPENING_ROLES = ("system", "developer", "user")
_SYSTEMS = ("system", "system_prompt")
CONTEXT_FIELDS = (*_SYSTEMS, "history", "chat_history")
FIELDS = {*_PROMPTS, *_SYSTEMS, "chosen", "rejected", "completion", "output", "history"}
FIELDS |= {"tools", "chat_template_kwargs"}

_ASSISTANT_MARK = "\n\nAssistant:"  # Opens a reply in HH-RLHF's transcripts.
_UNUSED = (
    "{count} row(s) have a prompt that is in no turn of their conversation (first: {where}). The "
    "conversation is used. To add the prompt to it, write the prompt as messages."
)
_UNREAD = (
    "{count} row(s) have a field, {field!r}, that the model is not shown (first: {where}). If it "
    "should be, make it part of 'prompt', or pass --columns 'prompt={field}'."
)
_PARTED = (
    "{count} pair(s) share only their system text, so their requests count as parts of the "
    "responses (first: {where}). Give both conversations one request."
)

_log = logging.getLogger(__name__)


def response_field(row: Row) -> str | None:
    """Where the row's chosen or only response is."""
    names = set(map(field_name, row.raw)) | set(row.fields)
    if names & {"chosen", "rejected"}:
        return "chosen"
    if "completion" in names:
        return "completion"
    if {"instruction", "output"} <= names:
        return "output"
    return next((name for name in _CONVERSATIONS if holds_messages(row, name)), None)


def read_pairs(rows: Sequence[tuple[Row, str | int]], as_chat: bool) -> list[Pair]:
    """With `as_chat`, plain strings become a user's request and the assistant's replies.

    Either every row has a rejected response, or none has.
    """
    paired = any("rejected" in row.fields for row, _ in rows)
    pairs, misread = [read_pair(*each, as_chat, paired) for each in rows], Misreadings()
    for (row, _), pair in zip(rows, pairs, strict=True):
        misread.note(row, pair)
    misread.warn()
    return pairs


class Misreadings:
    """Counts the rows that may not have been read as they were meant."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._firsts: dict[str, dict[str, str]] = {}

    def note(self, row: Row, pair: Pair) -> None:
        found = {_UNUSED: _prompt_unused(row, pair), _PARTED: _parts_at_request(pair)}
        found[_UNREAD] = bool(field := _unread_field(row, pair))
        for warning in filter(found.get, found):
            self._counts[warning] += 1
            self._firsts.setdefault(warning, {"where": pair.where, "field": field})

    def warn(self) -> None:
        for warning in (_UNUSED if self._counts[_UNUSED] else _UNREAD, _PARTED):
            if count := self._counts[warning]:
                _log.warning("%s", warning.format(count=count, **self._firsts[warning]))


def read_pair(row: Row, row_id: str | int, as_chat: bool, paired: bool) -> Pair:
    name = response_field(row) or "chosen"
    if not paired:
        _refuse_undesirable(row)
    responses = [_response(row, name)]
    if paired:
        responses.append(_response(row, "rejected"))
    prompt = None if name in _CONVERSATIONS else _prompt(row, as_chat)

    if any(isinstance(response, list) for response in responses):
        if any(isinstance(response, str) and response.strip() for response in responses):
            raise row.fault("one response is text and the other messages. Write both the same way.")
        chats = [response if isinstance(response, list) else [] for response in responses]
        prompt, responses = _split_chats(row, prompt, chats)
    elif prompt is None:
        prompt, responses = _split_text(row, list(map(str, responses)))

    if prompt or not any(map(is_blank, responses)):
        prompt = with_context(row, _without_own_reply(prompt, responses[0]))
    rejected = responses[1] if paired else None
    return Pair(row_id, row.where, prompt, responses[0], rejected, _template_args(row))


def with_context(row: Row, prompt: Prompt) -> Prompt:
    """The prompt after the row's system text and earlier turns, if it has any."""
    context: Messages = []
    for name in _SYSTEMS:
        if row.fields.get(name) and (system := text_or_messages(row, name)):
            context += [_turn("system", system)] if isinstance(system, str) else system
    context = _joined(context, read_history(row))
    if not context:
        return prompt
    if isinstance(prompt, str):
        field = "system" if context[0]["role"] == "system" else "history"
        raise row.fault(f"a {field!r} field needs a chat. Pass --as_chat, or remove the field.")
    return _joined(context, _as_messages(prompt))


def _refuse_undesirable(row: Row) -> None:
    for name in ("label", "kto_tag"):
        if name in row.fields and not row.truth(name):
            raise row.fault(
                f"{name!r} marks this response as undesirable, as in KTO's unpaired data. Keep "
                "only the rows where it is true, or give each prompt a 'chosen' and a 'rejected'."
            )


def _response(row: Row, name: str) -> Response:
    """A null is an empty response."""
    if name not in row.fields and name in map(field_name, row.raw):
        return ""
    return text_or_messages(row, name)


def _prompt(row: Row, as_chat: bool) -> Prompt | None:
    name = next((name for name in _PROMPTS if name in row.fields), None)
    if name is None or (name == "input" and not row.fields[name]):
        return None
    prompt = text_or_messages(row, name)
    if isinstance(prompt, list):
        return prompt or None
    if name == "instruction" and row.fields.get("input"):
        prompt = f"{prompt}\n\n{row.fields['input']}"
    if conversation := _conversation_up_to(row, prompt):
        return conversation
    return Request(prompt) if as_chat or name in _REQUESTS else prompt


def _conversation_up_to(row: Row, request: str) -> Messages:
    """Beside a prompt that is only the last request, another field may hold the turns before it."""
    for name in _CONVERSATIONS:
        turns = text_or_messages(row, name) if holds_messages(row, name) else ""
        if isinstance(turns, list):
            asked = [i for i, turn in enumerate(turns) if _key(turn) == ("user", request.strip())]
            if asked and asked[-1] > 0:
                return turns[: asked[-1] + 1]
    return []


def _split_chats(
    row: Row, prompt: Prompt | None, chats: list[Messages]
) -> tuple[Messages, list[Response]]:
    """Responses may repeat the whole conversation, beside a prompt field or without one."""
    repeats = [_is_whole_conversation(chat, prompt) for chat in chats]
    if prompt is not None and not any(repeats):
        return _as_messages(prompt), [*chats]
    if not any(chats):
        return [], [*chats]
    # One side may be a whole conversation, and the other a reply alone.
    whole = [chat for chat, repeated in zip(chats, repeats, strict=True) if repeated]
    if not whole or not (shared := _shared_turns(whole)):
        raise row.fault("the conversations share no opening turn. Give them one prompt.")
    opening = whole[0][:shared]
    replies: list[Response] = [
        chat[shared:] if repeated else chat for chat, repeated in zip(chats, repeats, strict=True)
    ]
    return _joined(prompt, opening) if isinstance(prompt, list) else opening, replies


def _is_whole_conversation(chat: Messages, prompt: Prompt | None) -> bool:
    """One may open with the assistant's greeting. Then it holds the request, unlike a reply."""
    if chat and chat[0]["role"] in _OPENING_ROLES:
        return True
    requests = [_key(turn) for turn in chat if turn["role"] == "user"]
    if prompt is None or isinstance(prompt, list):
        return prompt is None and bool(requests)
    return _key(_as_messages(prompt)[0]) in requests


def _shared_turns(chats: list[Messages]) -> int:
    """The prompt is the turns that all share, up to the last that is not the assistant's.

    A lone conversation's prompt ends at the last request, so its reply keeps its tool calls.
    """
    shared = 0
    for number, turns in enumerate(zip(*chats, strict=False), 1):
        if turns[0] != turns[-1]:
            break
        role = turns[0]["role"]
        if role in _OPENING_ROLES or (role != "assistant" and len(chats) > 1):
            shared = number
    return shared


def _joined(earlier: Messages, later: Messages) -> Messages:
    """One conversation of both, with what they have in common once, and one system turn."""
    if not earlier or not later:
        return earlier or later
    systems = [turns[0] for turns in (earlier, later) if turns[0]["role"] == "system"]
    if len(systems) == 2:
        first, second = (turn["content"] for turn in systems)
        text = second if first.strip() in second else f"{first}\n\n{second}"
        systems = [systems[1] | {"content": text}]
    a, b = (turns[1:] if turns[0]["role"] == "system" else turns for turns in (earlier, later))
    keys_a, keys_b = ([_key(turn) for turn in turns] for turns in (a, b))
    if keys_a in (keys_b[: len(a)], keys_b[-len(a) :]):
        return systems + b
    overlaps = (n for n in range(min(len(a), len(b)), 0, -1) if keys_a[-n] == keys_b[0])
    overlap = next((n for n in overlaps if keys_a[-n:] == keys_b[:n]), 0)
    return systems + a + b[overlap:]


def _without_own_reply(prompt: Prompt, chosen: Response) -> Prompt:
    """A field of messages may end in the chosen response, which is no part of the prompt."""
    reply = [_turn("assistant", chosen)] if isinstance(chosen, str) else chosen
    if isinstance(prompt, list) and 0 < len(reply) < len(prompt) and prompt[-len(reply) :] == reply:
        return prompt[: -len(reply)]
    return prompt


def _prompt_unused(row: Row, pair: Pair) -> bool:
    given = row.first("prompt", *_REQUESTS)
    if not isinstance(given, str) or not isinstance(pair.prompt, list):
        return False
    if holds_messages(row, "prompt"):
        return False
    texts = [turn["content"].strip() for turn in pair.prompt]
    return not any(given.strip() in text or (text and text in given) for text in texts)


def _unread_field(row: Row, pair: Pair) -> str:
    """One that looks like a part of the prompt, and is not in it."""
    if not pair.prompt or row.fields.keys().isdisjoint(_PROMPT_LIKE):
        return ""
    shown = [turn["content"].strip() for turn in _as_messages(pair.prompt)]
    for name in _PROMPT_LIKE:
        given = row.fields.get(name)
        if isinstance(given, list) and given and isinstance(given[-1], dict):  # Messages.
            given = given[-1].get("content")
        elif holds_messages(row, name):
            continue
        if isinstance(given, str) and not any(given.strip() in text for text in shown):
            return name
    return ""


def _parts_at_request(pair: Pair) -> bool:
    return any(
        isinstance(reply, list) and reply[:1] and reply[0]["role"] == "user"
        for reply in pair.responses
    )


def _split_text(row: Row, texts: list[str]) -> tuple[str, list[Response]]:
    """Splits after the last `Assistant:` that both share, or else between shared words."""
    if any(map(is_blank, texts)):  # Nothing shows where the prompt ends, and the row is left out.
        return "", [*texts]
    shared = os.path.commonprefix(texts)
    if _ASSISTANT_MARK in shared:
        cut = shared.rindex(_ASSISTANT_MARK) + len(_ASSISTANT_MARK)
    elif len(texts) == 1:
        cut = 0
    else:
        # The last gap leaves each response a word, also where one text begins with the other.
        gaps = [gap.start() for gap in re.finditer(r"\s+", shared)]
        cut = gaps[-1] if gaps else len(shared)
    if not cut:
        raise row.missing("prompt")
    return shared[:cut], [text[cut:] for text in texts]


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _key(turn: dict[str, Any]) -> tuple[str, str]:
    return turn["role"], turn["content"].strip()


def _as_messages(prompt: Prompt) -> Messages:
    if isinstance(prompt, list):
        return prompt
    return [_turn("user", prompt if isinstance(prompt, str) else prompt.text)]


def _template_args(row: Row) -> dict[str, Any]:
    args = row.fields.get("chat_template_kwargs") or {}
    if not isinstance(args, dict):
        raise row.fault("'chat_template_kwargs' is not an object. Write it as one, or remove it.")
    tools = row.items("tools", row.fields.get("tools") or [])
    return args | {"tools": tools} if tools else args
