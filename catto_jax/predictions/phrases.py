"""Where a response marks its answer, and whether two answers in words are the same."""

import re
import unicodedata
from collections.abc import Sequence

from catto_jax.predictions.numerals import MINUS, STYLE

Span = tuple[int, int]

_EMOJI = "\u2190-\u21ff\u2600-\u27bf\u2b00-\u2bff\ufe0f\U0001f300-\U0001faff"
_HEADING = rf"(?m:^)[#*_ {_EMOJI}]{{0,9}}(?:final )?answer[*_ \r]{{0,4}}"
_PHRASE = re.compile(
    rf"(?im)(?:(?<!this )\banswer\W{{0,3}}(?:is\b(?! based on| as follows)|:)|{_HEADING}$)"
    r"[\s:*_]*((?:.*[\w+#])?)|<answer>\s*([^<]*)"
)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_LONGEST_BOX = 1000


def marker(nouns: str) -> str:
    """A pattern for "The answer is", "Answer:", the tag <answer>, or "Final answer" as a heading.

    `nouns` matches what may stand in place of "answer".
    """
    return (
        rf"(?i:(?<!this )(?:answer|\bans\b\.?|{nouns})"
        r"(?: to (?:the|this|your) (?:question|problem))?"
        r"[*_\s\"']{0,3}(?:is\b|(?:would|will|must|should) be\b|[:=：→])"
        rf"[\s:*_}}{_EMOJI}]*+(?:(?:option|choice|letter)\s+)?"
        rf"|<answer>\s*+|<\|begin_of_box\|>|{_HEADING}\n\s*+|答案[是为：:]{{1,2}})"
    )


def last_box(text: str) -> Span | None:
    """What the last LaTeX box holds. One that is empty or never closed does not count."""
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[box.end() : box.end() + _LONGEST_BOX]):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                if brace.string[: brace.start()].strip():
                    return box.end(), box.end() + brace.start()
                break
    return None


def find_phrase(text: str) -> Span:
    """The last box, or the rest of the line after "the answer is"; or else the whole text."""
    found, box = list(_PHRASE.finditer(text)), last_box(text)
    if found and (not box or found[-1].start() > box[1]):
        return found[-1].span(found[-1].lastindex or 0)
    return box or (0, len(text))


def normalize(text: str) -> str:
    """Without letter case, accents, punctuation and a first article. Signs stay: -1, A+, C#."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    plain = re.sub(rf"(?<!\w)[{MINUS}](?=\d)", "-", re.sub(rf"{STYLE}(?=\{{)", " ", plain))
    plain = re.sub(r"['’]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.", "", plain.casefold())
    words = re.findall(
        r"(?<!\w)-\d+(?:\.\d+)?|\d+\.\d+|\b[a-z](?:\+\+?|#|-)(?![\w-])|[^\W_]+", plain
    )
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])


def matches(answer: str, golds: Sequence[str], *, exact: bool) -> bool:
    """Whether the answer is one of the right ones or, unless `exact`, holds one as whole words."""
    given, right = normalize(answer), filter(None, map(normalize, golds))
    return any(given == gold if exact else f" {gold} " in f" {given} " for gold in right)
