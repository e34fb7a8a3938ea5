"""Tool calls and their results in a chat: whether a template writes them, and where."""

import dataclasses
import itertools
import os
from typing import Any

import numpy as np

from catto_jax.data.packing import Example, common_prefix
from catto_jax.data.records import TOOL_ROLES, Messages, as_messages
from catto_jax.data.replies import UnwrittenReply
from catto_jax.data.tokens import Encoder, Exchange
from catto_jax.runtime.errors import UserError

_MARK = "catto_tool_mark"
_CLOSING = 20  # The characters by which the end of a turn is found again.


def are_written(exchange: Exchange, encoder: Encoder) -> bool:
    """Whether the template writes every call, every result and each turn's text. Many do not."""
    prompt, replies = _as_chat(exchange)
    has_turns = any(len(reply) > 1 for reply in replies)
    has_tools = any(map(_count, (prompt, *replies)))
    if not encoder.tokenizer.chat_template or not (has_tools or has_turns):
        return True
    marked = exchange._replace(responses=[[*map(_marked, reply)] for reply in replies])
    try:
        _, *texts = encoder.render_chat([*map(_marked, prompt)], marked)
    except UserError as error:  # As from a template that wants user and assistant to alternate.
        return not (has_tools or isinstance(error, UnwrittenReply))  # Else `encode` reports it.
    wanted = (_count(prompt + reply) for reply in replies)
    return all(text.count(_MARK) >= count for text, count in zip(texts, wanted, strict=True))


def as_context(example: Example, exchange: Exchange, encoder: Encoder) -> Example:
    """The example in which a tool's turns, and the header of the turn after, are no targets."""
    prompt, replies = _as_chat(exchange)
    if not any(_is_result(turn) for reply in replies for turn in reply):
        return example
    masks = []
    _, *texts = encoder.render_chat(prompt, exchange)
    for reply, text, response in zip(replies, texts, example.responses, strict=True):
        tokens = np.concatenate([example.prompt, response])
        mask = np.ones(len(tokens), bool)
        for span in _result_spans(prompt, reply, text, exchange, encoder):
            openings = encoder.tokenizer(
                [text[:end] for end in span], add_special_tokens=False, verbose=False
            )
            start, end = (common_prefix(np.array(ids), tokens) for ids in openings["input_ids"])
            mask[start:end] = False
        masks.append(mask[len(example.prompt) :])
    return dataclasses.replace(example, target_masks=tuple(masks))


def _result_spans(
    prompt: Messages, reply: Messages, text: str, exchange: Exchange, encoder: Encoder
) -> list[tuple[int, int]]:
    """Where in `text` each run of a tool's turns starts, and where the model speaks again."""
    spans, first = [], 0
    for is_result, run in itertools.groupby(reply, _is_result):
        last = first + len(list(run))
        if is_result:
            _, before = encoder.render_chat(prompt, exchange._replace(responses=[reply[:first]]))
            (after,) = encoder.render_chat(prompt + reply[:last], exchange._replace(responses=[]))
            start, end = (len(os.path.commonprefix([part, text])) for part in (before, after))
            if start < len(before):  # Qwen 3 writes a chat's last turn in another way.
                closing = text.find(before[-_CLOSING:], max(start - _CLOSING, 0), end)
                start = _past_token(text, start, encoder) if closing < 0 else closing + _CLOSING
            spans.append((start, end))
        first = last
    return spans


def _past_token(text: str, place: int, encoder: Encoder) -> int:
    """The end of a special token at that place. OLMo 3 ends only its last turn with EOS."""
    for token in encoder.special_tokens.values():
        if (start := text.find(token, max(place + 1 - len(token), 0), place + len(token))) >= 0:
            return start + len(token)
    return place


def _as_chat(exchange: Exchange) -> tuple[Messages, list[Messages]]:
    replies = [as_messages(response, "assistant") for response in exchange.responses]
    return as_messages(exchange.prompt, "user"), replies


def _is_result(turn: dict[str, Any]) -> bool:
    return turn["role"] in TOOL_ROLES


def _count(turns: Messages) -> int:
    return sum(len(turn.get("tool_calls") or ()) + _is_result(turn) for turn in turns)


def _marked(turn: dict[str, Any]) -> dict[str, Any]:
    """With a mark for each result and for each call's name, to be counted in the text."""

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": call["function"] | {"name": _MARK}}
        return call | {"name": _MARK}

    if _is_result(turn):
        return turn | {"content": _MARK}
    if turn.get("tool_calls"):
        return turn | {"tool_calls": list(map(renamed, turn["tool_calls"]))}
    return turn
