"""Which of the lettered options a response names."""

import re
from collections.abc import Sequence

from catto_jax.data.records import LETTERS
from catto_jax.predictions.numerals import STYLE
from catto_jax.predictions.phrases import Span, find_phrase, marker, matches

_OPENING = rf"(?:[(\[<`_*\"'${{]|\\[(\[]|{STYLE}|(?<=[{{(\[$]) ){{0,20}}"
# "A" and "I" are also words, which another word follows; and so is any small letter.
_LETTER = (
    r"(?![AI] (?!because|since|as\b|is\b)[a-z])(?!I['’])(?![a-z] \w)([A-Za-z])(?![^\W_]|-\w|\.\w)"
)
_LETTER_PATTERNS = (  # The first that finds an option decides.
    rf"(?:\\boxed(?=\{{)|(?i:final )(?:{marker('choice')})){_OPENING}{_LETTER}",
    rf"{marker('option|choice|guess|letter')}{_OPENING}{_LETTER}",
    r"\A[\W_]*([A-Za-z])[\W_]*\Z",
    r"(?m)(?:^[^\w\n]*|\(|(?i:option) )([A-Z])"
    r"(?:[.):\]*](?!\w)|$|(?= is (?:the )?(?:correct|right|answer)))",
    r"(?:\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|\b[Ii]t(?:'s| is)) "
    rf"{_OPENING}(?=[A-Z]\W{{0,3}}(?:[.!\n]|\Z)){_LETTER}",
    r"\A\s*([A-Z]) [-–—] ",
    r"(?<!not )\*\*([A-Z])\*\*(?=[.!]|\s*\Z| is (?:the )?(?:correct|right|answer))",
)
_ALTERNATIVE = re.compile(r"\W{0,2}(?:,|/|\bor|\band)\W{0,2}[A-Z](?![\w']| [a-z])")


def find_letter(text: str, options: int) -> tuple[str, Span] | None:
    """The option that a text names. One that names several, like a copy of the list, has none."""
    for pattern in _LETTER_PATTERNS:
        found = [m for m in re.finditer(pattern, text) if m[1].upper() in LETTERS[:options]]
        if found:
            alone = len({match[1].upper() for match in found}) == 1
            alone &= not _ALTERNATIVE.match(text, found[0].end(1))
            return (found[0][1].upper(), found[0].span(1)) if alone else None
    return None


def find_option(text: str, options: Sequence[str]) -> tuple[str, Span] | None:
    """By its letter, or else by its text if the answer is nothing but that."""
    span = find_phrase(text)
    named = [i for i, each in enumerate(options) if matches(text[slice(*span)], [each], exact=True)]
    return find_letter(text, len(options)) or (
        (LETTERS[named[0]], span) if len(named) == 1 else None
    )
