"""A reply in a chat template: all of its text, after the prompt that sampling would see.

A template is made to show earlier turns to a model, and may not write a reply as the model would.
DeepSeek-R1's drops its thought. Others open a thought in the prompt and not before the reply, or
the reverse. Then the template writes a mark in the place of the reply's text, and we fill it in.
"""

import os
from collections.abc import Callable
from typing import Any

from catto_jax.data.records import Messages
from catto_jax.data.thought_tags import (
    ANY_TAG,
    CLOSING_TAG,
    OPENING_TAG,
    closing,
    enclosed,
    last_tags,
    opens_thought,
)
from catto_jax.runtime.errors import UserError

MARK = "catto_reply_mark"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


class UnwrittenReply(UserError):
    """The template has no place for a part of a reply's text."""


def written(render: Callable[[Messages], str], alone: str, reply: Messages, thinks: bool) -> str:
    """The text of a prompt and a reply. It is the template's own wherever that is sound.

    Args:
        render: Gives the template's text of the prompt and a reply.
        alone: The text of the prompt, ready for a reply.
        reply: Its turns.
        thinks: Whether the row turns thinking on, which makes an empty thought part of a reply.

    Raises:
        UnwrittenReply: It loses text from a reply of several turns, or from one with tool calls.
    """
    whole = render(reply)
    shared = len(alone if whole.startswith(alone) else os.path.commonprefix([alone, whole]))
    is_sound = _holds(whole, shared, reply)
    if not _is_one_text(reply):
        if not is_sound:
            raise UnwrittenReply
        return whole

    text, is_open = _text(reply[0], alone), opens_thought(alone)
    if is_bare_answer(reply):
        apart = alone[shared:] + whole[shared:]  # Either may have an empty thought.
        differs_by_thought = OPENING_TAG.search(apart) and CLOSING_TAG.search(apart)
        is_sound &= not is_open and (thinks or not differs_by_thought)
    elif last_tags(alone):  # The thought must go on from an open one, and replace a closed one.
        is_sound &= whole.startswith(alone.rstrip()) == is_open
    if is_sound:
        return whole

    before, found, after = render([{"role": "assistant", "content": MARK}]).partition(MARK)
    if not found:
        raise UnwrittenReply
    if is_bare_answer(reply):
        return alone + closing(alone) + text + after
    if is_open and not OPENING_TAG.search(text):
        return alone + text + after
    return before.removesuffix(last_tags(before)) + text + after


def is_bare_answer(reply: Messages) -> bool:
    """Whether it is one turn of the model's, with no thought and no tool call."""
    return _is_one_text(reply) and not ANY_TAG.search(_text(reply[0]))


def _is_one_text(reply: Messages) -> bool:
    return [turn["role"] for turn in reply] == ["assistant"] and not reply[0].get("tool_calls")


def _text(turn: dict[str, Any], prompt: str = "") -> str:
    """What the model writes in a turn, with a thought that is given apart from the content."""
    if turn["role"] != "assistant":
        return ""
    thoughts = (turn.get(field) for field in _THOUGHT_FIELDS)
    thought = next((each.strip() for each in thoughts if isinstance(each, str) and each), "")
    content: str = turn["content"]
    if not thought or (CLOSING_TAG.search(content) and thought in content):
        return content
    return enclosed(thought, prompt) + content


def _holds(whole: str, start: int, reply: Messages) -> bool:
    """Whether each thought and answer is there, in order, and ends after `start`."""
    position = 0
    for part in (part.strip() for turn in reply for part in ANY_TAG.split(_text(turn))):
        if part and (position := whole.find(part, max(position, start + 1 - len(part)))) < 0:
            return False
        position += len(part)
    return True
