"""The thoughts that a reasoning model writes around its answer, which are never read."""

import dataclasses
import re

from catto_jax.data.records import Sample

_NAME = r"(?:\w{1,12}:)?(?:think|thinking|thought)"
OPENING_TAG = re.compile(
    rf"(?i:<{_NAME}>)|\[THINK\]|◁think▷|<\|(?:channel\|>analysis|begin_of_thought\|>)"
)
CLOSING_TAG = re.compile(
    rf"(?i:</{_NAME}>)|\[/THINK\]|◁/think▷|<\|(?:channel\|>final<\|message|end_of_thought)\|>"
)
_TAG = re.compile(f"(?P<opens>{OPENING_TAG.pattern})|{CLOSING_TAG.pattern}")


def blank_thoughts(text: str) -> str:
    """The text with spaces in place of its thoughts, so that positions stay as they were.

    A thought that is never closed runs to the end. One that is never opened began in the prompt.
    """
    parts: list[str] = []
    position, thinking = 0, False
    for tag in _TAG.finditer(text):
        if not tag["opens"]:
            parts = parts if thinking else [" " * position]
            parts.append(" " * (tag.end() - position))
            position, thinking = tag.end(), False
        elif not thinking:
            parts.append(text[position : tag.start()])
            position, thinking = tag.start(), True
    parts.append(" " * (len(text) - position) if thinking else text[position:])
    return "".join(parts)


def without_thoughts(text: str) -> str:
    """A text that holds no thought is returned as it is."""
    blanked = blank_thoughts(text)
    return text if blanked == text else blanked.strip()


def opens_thought(prompt: str) -> bool:
    """Whether the prompt ends with an opening tag, so that the response begins as a thought."""
    return any(not prompt[tag.end() :].strip() for tag in OPENING_TAG.finditer(prompt))


def as_begun_in_thought(sample: Sample) -> Sample:
    """A response to such a prompt. If it has no tag it is all thought, and gets the opening one."""
    if _TAG.search(sample.text):
        return sample
    ends = [end + len("<think>") for end in sample.ends]
    return dataclasses.replace(sample, text=f"<think>{sample.text}", ends=ends)
