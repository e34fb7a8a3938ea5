"""The thoughts that a reasoning model writes around its answer, which are never read."""

import dataclasses
import re

from catto_jax.data.records import Sample
from catto_jax.data.thought_tags import CLOSING_TAG, OPENING_TAG

_TAG = re.compile(f"(?P<opens>{OPENING_TAG.pattern})|{CLOSING_TAG.pattern}")


def blank_thoughts(text: str) -> str:
    """The text with spaces in place of its thoughts, so that positions stay as they were.

    A thought that is never closed runs to the end. One that is never opened began in the prompt.
    """
    parts: list[str] = []
    blank, position, thinking = 0, 0, False
    for tag in _TAG.finditer(text):
        if not tag["opens"]:
            if thinking:
                parts.append(" " * (tag.end() - position))
            else:
                blank, parts = tag.end(), []
            position, thinking = tag.end(), False
        elif not thinking:
            parts.append(text[position : tag.start()])
            position, thinking = tag.start(), True
    parts.append(" " * (len(text) - position) if thinking else text[position:])
    return " " * blank + "".join(parts)


def without_thoughts(text: str) -> str:
    """A text that holds no thought is returned as it is."""
    blanked = blank_thoughts(text)
    return text if blanked == text else blanked.strip()


def as_begun_in_thought(sample: Sample) -> Sample:
    """A response to such a prompt. If it has no tag it is all thought, and gets the opening one."""
    if _TAG.search(sample.text):
        return sample
    ends = [end + len("<think>") for end in sample.ends]
    return dataclasses.replace(sample, text=f"<think>{sample.text}", ends=ends)
