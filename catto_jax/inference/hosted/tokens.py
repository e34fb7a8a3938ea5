"""Matches the tokens that an endpoint lists to the text that it returns.

The two often differ. A token may hold part of a character, and be shown as "", "\\xf0" or U+FFFD.
The list may include a thought, an end token or white space that the server took out of the text.
"""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from catto_jax.data.thought_tags import CLOSING_TAG

_UNKNOWN = "\ufffd"
_ESCAPED = re.compile(rb"\\x([89a-f][0-9a-f])|<0x([0-9A-F]{2})>")
_SPECIAL = re.compile(r"<[|｜][^<>]{1,40}[|｜]>|</?(?:s|eos|bos|pad|end_of_turn)>")
SPACES = str.maketrans("▁ĠĊ", "  \n")  # As vocabularies write them.
_NOT_ASCII = re.compile(r"[^\x00-\x7f]*")
_KNOWN_NOT_ASCII = re.compile(r"\ufffd*+([^\x00-\x7f\ufffd]*)")
_STOPPED = re.compile(r"[\s!-/:-@\[-`{-~]*")  # Servers unlist a token such as ".\n" at a stop.


class ListedToken(NamedTuple):
    text: str
    logp: float
    utf8: Sequence[int] | None = None


def match_tokens(
    text: str, tokens: Sequence[ListedToken], thought: str = ""
) -> tuple[list[float], list[int]] | None:
    """The log-probabilities of the tokens that spell the text, and where in it each one ends.

    None if they do not spell it. `thought` is what the server returned apart from the text.
    """
    pieces = _pieces(text, tokens)
    for skipped, start in _starts(text, "".join(pieces), thought):
        begins = [0, *itertools.accumulate(map(len, pieces))]
        rest = {
            i: piece[max(skipped - begins[i], 0) :]
            for i, piece in enumerate(pieces)
            if begins[i] >= skipped or begins[i + 1] > skipped
        }
        # Unknown bytes are a character of their own, or begin one that the next token shows.
        for least in (1, 0):
            if ends := _ends(text, start, rest, least):
                return [tokens[i].logp for i in ends], list(ends.values())
    return None


def _pieces(text: str, tokens: Sequence[ListedToken]) -> list[str]:
    """What each token adds. A character's earlier bytes add nothing, and its last adds it."""
    decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), []
    has_marks = any(mark in text for mark in "▁ĠĊ")
    for token in tokens:
        utf8 = bytes(token.utf8) if token.utf8 else token.text.encode(errors="replace")
        if not token.utf8 and _ESCAPED.search(utf8) and token.text not in text:
            utf8 = _ESCAPED.sub(
                lambda byte: bytes([int(byte[1] or byte[2], 16)]), utf8.removeprefix(b"bytes:")
            )
        piece = decoder.decode(utf8)
        pieces.append(piece if has_marks else piece.translate(SPACES))
    return pieces


def _starts(text: str, spelled: str, thought: str) -> Iterator[tuple[int, int]]:
    """Where the tokens and the text may begin to agree: at once, or after a thought."""
    yield 0, 0
    closed = [tag.end() for tag in CLOSING_TAG.finditer(spelled)]
    closed_in_text = [tag.end() for tag in CLOSING_TAG.finditer(text)]
    if closed:
        yield closed[-1], max(closed_in_text, default=0)
    if thought.strip() and thought.strip() in spelled:
        yield spelled.index(thought.strip()) + len(thought.strip()), 0


def _ends(text: str, position: int, pieces: dict[int, str], least: int) -> dict[int, int] | None:
    """By token, how much of the text is written after it. White space need not agree."""
    pieces = {i: p for i, p in pieces.items() if not _SPECIAL.fullmatch(p) or p in text}
    spelled, offset, ends = "".join(pieces.values()), 0, {}
    in_unknown, unknown_start = False, -1
    for index, piece in pieces.items():
        before, is_part = position, False
        for character in piece:
            if character == _UNKNOWN:
                if not in_unknown:
                    unknown_start = position
                    position = _after_unknown(text, position, spelled, offset, least)
                is_part = is_part or not text[max(position - 1, 0) : position + 1].isascii()
            elif character.isspace():
                if character == "\n" and position == len(text):  # The stop, within a token.
                    offset += len(piece) - piece.index("\n")
                    break
                position += text[position : position + 1].isspace()
            else:
                while text[position : position + 1].isspace():
                    position += 1
                if not text.startswith(character, position):
                    return None
                position += 1
            in_unknown, offset = character == _UNKNOWN, offset + 1
        # A character's first token writes it, as in a `Sample`.
        begins_character = not text[position : position + 1].isascii()
        is_pending = not piece or (is_part and position == unknown_start)
        if begins_character and is_pending:
            ends[index] = position + 1
        elif position > before or is_part:
            ends[index] = position
    return ends if _STOPPED.fullmatch(text, position) else None


def _after_unknown(text: str, position: int, spelled: str, offset: int, least: int) -> int:
    """Unknown bytes stand for characters outside ASCII, up to the next ones that are known."""
    if text.startswith(" ", position):  # A token may hold a space and a character's first bytes.
        position += not text[position + 1 : position + 2].isascii()
    run, known = _NOT_ASCII.match(text, position), _KNOWN_NOT_ASCII.match(spelled, offset)
    assert run and known  # Both patterns match the empty text.
    if not known[1]:
        return run.end()
    return max(text.find(known[1], position + least, run.end()), position)
