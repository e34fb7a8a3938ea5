"""CAPE's orders of a question's options. An option that points at others must keep its meaning."""

import re
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

# "Both A and B", "neither a nor b", "(a), (c)", "B only", "same as option 2", "the latter".
NAMES_OPTIONS = re.compile(
    r"\b[A-J]\W{0,2}(?:,|&|\+|\band|\bn?or|\bbut not)\W{1,2}[A-J]\b"
    r"|(?i:\b(?:both|n?either|only|options?|choices?|answers?|same as) \(?[a-j1-9]"
    r"(?:\W*$|\W+(?:and|n?or|is)\b|\)?\s?[,&])"
    r"|^\W*[a-j]\W*(?:[,&]|\band\b|\bor\b)\W*[a-j](?:\W*$|\W+(?:and|or|only|are|both)\b|\)?,)"
    r"|^\W*[a-h]\W+only\W*$|\bas above\b|\bthe (?:former|latter|(?:first|last) two)\W*$"
    r"|\b(?:first|second|last|previous|next) (?:two |three )?(?:option|choice|answer)s?\b)"
)
# "None of the above". The options before it may change places among themselves.
ABOVE = re.compile(
    r"(?i)\b(?:all|none|both|n?either|any|one|two|some)\s+(?:of\s+)?(?:the(?:se)?\s+)?"
    r"(?:\w+\s+){0,2}?(?:above|below|preceding|foregoing|previous|following)\b"
)


def movable_count(options: Sequence[str]) -> int:
    """How many options, from the first, are rotated. It is also the number of orders."""
    if any(map(NAMES_OPTIONS.search, options)):
        return 1
    return max(next((i for i, text in enumerate(options) if ABOVE.search(text)), len(options)), 1)


def rotated(items: Sequence[T], start: int, movable: int) -> list[T]:
    """Item `start` comes first. Those past the `movable` ones keep their places."""
    return [*items[start:movable], *items[:start], *items[movable:]]
