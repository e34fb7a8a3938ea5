"""Preference pairs, and prompts with one response, from TRL's layouts, ShareGPT and Alpaca."""

import os
import re
from collections.abc import Sequence
from typing import Any

from catto_jax.data.readers import background, winners
from catto_jax.data.readers.messages import (
    CONTEXT_FIELDS,
    holds_messages,
    joined,
    text_or_messages,
    turn_key,
    with_context,
)
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.unread import SURVEYED, Unread
from catto_jax.data.records import Messages, Pair, Prompt, Request, Response, as_messages, is_blank

_CONVERSATIONS = ("conversations", "messages")
_REQUESTS = ("instruction", "question", "input")
_PROMPTS = ("prompt", *_CONVERSATIONS, *_REQUESTS)
_LAST_RESORTS = ("query", "problem", *background.FIELDS)  # The request, in a row with no other.
_OPENING_ROLES = ("system", "developer", "user")
_READ = {"prompt", *_CONVERSATIONS, *CONTEXT_FIELDS, "chosen", "rejected", "completion", "output"}
_READ |= {"tools", "chat_template_kwargs", "reasoning_content"}
FIELDS = {*_READ, *_REQUESTS, *_LAST_RESORTS, *winners.FIELDS}

_ASSISTANT_MARK = "\n\nAssistant:"  # Opens a reply in HH-RLHF's transcripts.


def response_field(row: Row) -> str | None:
    """Where the row's chosen or only response is."""
    names = row.names | row.fields.keys()
    if names & {"chosen", "rejected"}:
        return "chosen"
    if "completion" in names:
        return "completion"
    if {"instruction", "output"} <= names:
        return "output"
    return next((name for name in _CONVERSATIONS if holds_messages(row, name)), None)


class PairReader:
    """The given rows decide whether there are rejected responses, and how winners are numbered.

    With `as_chat`, plain strings become a user's request and the assistant's replies.
    """

    def __init__(self, rows: Sequence[Row], as_chat: bool) -> None:
        self._as_chat = as_chat
        self._winners = winners.Winners(rows) if winners.names_a_winner(rows[0]) else None
        if not self._winners:
            winners.refuse_unnamed(rows[0], response_field(rows[0]) is not None)
        self._paired = bool(self._winners) or any("rejected" in row.fields for row in rows)
        self._first, unread = rows[0], Unread()
        pairs = [self._pair(row, unread) for row in rows[:SURVEYED]]
        unread.refuse()
        _refuse_empty_column(rows[0], pairs)

    def read(self, row: Row) -> Pair:
        pair = self._pair(row, unread := Unread(survey=False))
        unread.refuse()
        return pair

    def _pair(self, row: Row, unread: Unread) -> Pair:
        tied = False
        if self._winners:
            row, tied = self._winners.decided(row)
        else:
            winners.refuse_contrary(row, self._first)
        if "rejected" in row.fields and not self._paired:
            raise row.fault("a 'rejected' response, which the first rows lack. Give all rows one.")
        prompt, responses = _prompt_and_responses(row, self._as_chat, self._paired)
        if prompt or not any(map(is_blank, responses)):
            prompt = with_context(row, _without_own_reply(prompt, responses[0]))
            prompt = background.with_background(row, prompt)
            _refuse_unused_prompt(row, prompt)
            unread.note(row, [prompt, responses], _READ)
        chosen, *others = _with_thoughts(row, prompt, responses)
        rejected = others[0] if others else None
        return Pair(row.id, row.where, prompt, chosen, rejected, _template_args(row), tied)


def _refuse_empty_column(row: Row, pairs: Sequence[Pair]) -> None:
    """One row may have an empty prompt, but not all."""
    name = next((name for name in ("prompt", *_REQUESTS) if name in row.fields), None)
    requests = (turn for pair in pairs for turn in as_messages(pair.prompt, "user"))
    if name and not any(turn["content"].strip() for turn in requests if turn["role"] != "system"):
        raise row.fault(
            f"{name!r} is empty here and in the rows after it. Write the prompts, or name the "
            f"field that has them with `columns='{name}=YOUR_FIELD'`."
        )


def _prompt_and_responses(row: Row, as_chat: bool, paired: bool) -> tuple[Prompt, list[Response]]:
    name = response_field(row) or "chosen"
    if paired:
        responses = [_response(row, name), _response(row, "rejected")]
    else:
        _refuse_undesirable(row)
        responses = [_response(row, name)]
    prompt = None if name in _CONVERSATIONS else _prompt(row, responses[0], as_chat)

    if any(isinstance(response, list) for response in responses):
        if any(isinstance(response, str) and response.strip() for response in responses):
            raise row.fault("one response is text and the other messages. Write both the same way.")
        chats = [response if isinstance(response, list) else [] for response in responses]
        return _split_chats(row, prompt, chats)
    if prompt is None:
        return _split_text(row, list(map(str, responses)))
    return prompt, responses


def _refuse_undesirable(row: Row) -> None:
    for name in ("label", "kto_tag"):
        if name in row.fields and not row.truth(name):
            raise row.fault(
                f"{name!r} marks this response as undesirable, as in KTO's unpaired data. Keep "
                "only the rows where it is true, or give each prompt a 'chosen' and a 'rejected'."
            )


def _response(row: Row, name: str) -> Response:
    """A null is an empty response."""
    if name not in row.fields and name in row.names:
        return ""
    return text_or_messages(row, name)


def _prompt(row: Row, chosen: Response, as_chat: bool) -> Prompt | None:
    given = (name for name in _PROMPTS if name in row.fields and name not in row.renamed)
    name = next(given, None)
    if name is None or (name == "input" and not row.fields[name]):
        return _last_resort(row, chosen)
    prompt = text_or_messages(row, name)
    if isinstance(prompt, list):
        return prompt or None
    if name == "instruction" and (added := row.fields.get("input")) and "input" not in row.renamed:
        is_nested = isinstance(added, dict | list) and any(background.texts_in(added))
        prompt += "" if is_nested else f"\n\n{added}"  # A nested one is added with the passages.
    if conversation := _conversation_up_to(row, prompt):
        return conversation
    return Request(prompt) if as_chat or name in _REQUESTS else prompt


def _last_resort(row: Row, chosen: Response) -> Prompt | None:
    """None if the response holds its own prompt."""
    name = next((n for n in _LAST_RESORTS if row.fields.get(n) and n not in row.renamed), "")
    if holds_messages(row, name):
        return text_or_messages(row, name)
    if not isinstance(text := row.fields.get(name), str):
        return None
    if isinstance(chosen, str) and (chosen.startswith(text.strip()) or _ASSISTANT_MARK in chosen):
        return None
    return Request(text)


def _conversation_up_to(row: Row, request: str) -> Messages:
    """Beside a prompt that is only the last request, another field may hold the turns before it."""
    for name in _CONVERSATIONS:
        turns = text_or_messages(row, name) if holds_messages(row, name) else ""
        if isinstance(turns, list):
            asked = [
                i for i, turn in enumerate(turns) if turn_key(turn) == ("user", request.strip())
            ]
            if asked and asked[-1] > 0:
                return turns[: asked[-1] + 1]
    return []


def _split_chats(
    row: Row, prompt: Prompt | None, chats: list[Messages]
) -> tuple[Messages, list[Response]]:
    """Responses may repeat the whole conversation, beside a prompt field or without one."""
    repeats = [_is_whole_conversation(chat, prompt) for chat in chats]
    if prompt is not None and not any(repeats):
        return as_messages(prompt, "user"), [*chats]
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
    if any(isinstance(reply, list) and reply and reply[0]["role"] == "user" for reply in replies):
        raise row.fault("the conversations part at a user's turn. Give both the same request.")
    return joined(prompt, opening) if isinstance(prompt, list) else opening, replies


def _is_whole_conversation(chat: Messages, prompt: Prompt | None) -> bool:
    """One may open with the assistant's greeting. Then it holds the request, unlike a reply."""
    if chat and chat[0]["role"] in _OPENING_ROLES:
        return True
    requests = [turn_key(turn) for turn in chat if turn["role"] == "user"]
    if prompt is None or isinstance(prompt, list):
        return prompt is None and bool(requests)
    return turn_key(as_messages(prompt, "user")[0]) in requests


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


def _without_own_reply(prompt: Prompt, chosen: Response) -> Prompt:
    """A field of messages may end in the chosen response, which is no part of the prompt."""
    reply = as_messages(chosen, "assistant")
    if isinstance(prompt, list) and 0 < len(reply) < len(prompt) and prompt[-len(reply) :] == reply:
        return prompt[: -len(reply)]
    return prompt


def _refuse_unused_prompt(row: Row, prompt: Prompt) -> None:
    """Beside whole conversations, a prompt as text should be one of their turns."""
    given = row.first("prompt")
    if not isinstance(given, str) or not isinstance(prompt, list) or holds_messages(row, "prompt"):
        return
    texts = [turn["content"].strip() for turn in prompt]
    if not any(background.is_within(given, text) or (text and text in given) for text in texts):
        raise row.fault(
            "the field 'prompt' is in no turn of the conversation. To add it to the last request, "
            "pass `columns='context=prompt'`; to leave it out, `columns='ignore=prompt'`."
        )


def _with_thoughts(row: Row, prompt: Prompt, responses: list[Response]) -> list[Response]:
    """A `reasoning_content` beside the one response belongs in its message."""
    if not (thoughts := row.fields.get("reasoning_content")):
        return responses
    turns = as_messages(responses[0], "assistant")
    if len(responses) > 1 or len(turns) != 1 or isinstance(prompt, str):
        raise row.fault(
            "the field 'reasoning_content' belongs to no one reply of a chat. Put it in the "
            "message whose thoughts it holds, or pass `columns='ignore=reasoning_content'`."
        )
    return [[{"reasoning_content": str(thoughts)} | turns[0]]]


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


def _template_args(row: Row) -> dict[str, Any]:
    args = row.fields.get("chat_template_kwargs") or {}
    if not isinstance(args, dict):
        raise row.fault("'chat_template_kwargs' is not an object. Write it as one, or remove it.")
    tools = row.items("tools", row.fields.get("tools") or [])
    return args | {"tools": tools} if tools else args
