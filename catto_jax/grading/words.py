"""Answers in words or signs: whether a reply is a right one, or holds one."""

import re
import unicodedata
from collections.abc import Sequence

import regex

from catto_jax.grading.statements import MINUS, STYLE, Reading, stated_span

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(value) for value, word in enumerate(_SMALL.split())}

_WORD = regex.compile(
    r"(?<!\w)-\d++(?:\.\d++)?|\d++\.\d++|\b[a-z](?:\+\+?|#|-)(?![\w-])"
    r"|[\p{L}\p{N}\p{M}]++"
)
_UNSPACED = regex.compile(r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]\p{M}*)")
_OPPOSITES = ({"yes", "no"}, {"true", "false"})
_VERDICT = re.compile(r"(?i)(?<!not )\b(?:yes|true|false|no(?! (?!(?:because|it|i|the)\b)\w))\b")
_DECLINES = re.compile(
    r"\b(?:(?:dont|do not) know|not sure|no idea|(?:can ?not|cant|unable to|impossible to) (?:be )?"
    r"(?:answer|tell|say|determine)\w*|unanswerable|not enough information|no answer"
    r"|(?:does not|doesnt) (?:say|mention|state|specify)|not (?:mentioned|stated|specified))\b"
    r"|^unknown$"
)
# LaTeX, or a text with no word that is like x+2, x-2, 2x, (2, 3) or 2, 4.
_FORMULA = re.compile(
    r"\\[a-z]|\^|\A(?!.*[A-Za-z]{2}).*"
    r"(?:\w ?[+=<>] ?-?\w|[(\[{].*,|\d,(?!\d{3}\b) ?-?\d|\d[a-rt-z]|[a-z] ?- ?\w)"
)


def read_words(text: str, golds: Sequence[str], *, exact: bool) -> Reading:
    start, end = stated_span(text)
    keys = {normalize(gold) for gold in golds}
    if not exact and (pair := next((p for p in _OPPOSITES if keys and keys <= p), None)):
        word = _verdict(text, start, end, pair)
        return Reading(word[0].lower(), word.span(), word[0].lower() in keys) if word else Reading()
    phrase = text[start:end]
    if not (answer := _signs(phrase) if keys == {""} else normalize(phrase)):
        return Reading()
    if start and keys != {""}:  # The stop and the markup are no part of the confidence.
        start += len(phrase) - len(phrase.lstrip("*_ "))
        end -= len(phrase) - len(phrase.rstrip(".!*_ \r"))
    return Reading(answer, (start, end), matches(phrase, golds, exact=exact))


def _verdict(text: str, start: int, end: int, pair: set[str]) -> re.Match[str] | None:
    """The word that it opens with, or else its last. "Yes, there is no doubt" says only one."""
    said = [word for word in _VERDICT.finditer(text, start, end) if word[0].lower() in pair]
    if not said or not normalize(text[start : said[0].start()]):
        return said[0] if said else None
    rest = text[said[-1].end() : end]
    return said[-1] if re.search(r"[.!\n]", rest) or not normalize(rest) else None


def matches(answer: str, golds: Sequence[str], *, exact: bool) -> bool:
    """Whether the answer is one of the right ones or, unless `exact`, holds one as whole words."""
    words, signs = normalize(answer), _signs(answer)
    held = "" if exact else f" {' '.join(_stems(answer))} "

    def is_given(gold: str) -> bool:
        if not (key := normalize(gold)):
            return signs == _signs(gold)
        if is_formula(gold) and _signs(gold) not in signs:
            return False
        if exact or key == words:
            return key == words
        # A right answer's remarks may be left out, and the items of a list come in any order.
        core = re.sub(r"(?<!\S)\([^()]*\)|, wh(?:o|ich) .*", "", gold)
        items = re.split(r",? (?:and|&) |, ", core) if re.search(" (?:and|&) ", core) else [core]
        return _holds(held, gold) or all(_holds(held, item) for item in items)

    return any(map(is_given, golds))


def _holds(stems: str, gold: str) -> bool:
    """Spaces and middle initials aside: "sea shells" is "seashells". "Not Paris" holds no Paris."""
    words = (" ?".join(map(re.escape, word)) for word in _stems(gold))
    pattern = "(?: [b-hj-z]){0,2} ?".join(words)
    return bool(pattern and re.search(f"(?<! not) {pattern} ", stems))


def normalize(text: str) -> str:
    """Without letter case, accents, punctuation and a first article. Signs stay: -1, A+, C#."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", without_style(text)))
    plain = re.sub(rf"(?<!\w)[{MINUS}](?=\d)", "-", unicodedata.normalize("NFC", plain))
    plain = re.sub(r"['’]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.", "", plain.casefold())
    words = _WORD.findall(plain)
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])


def declines(text: str) -> bool:
    return bool(_DECLINES.search(normalize(text)))


def is_formula(gold: str) -> bool:
    return bool(_FORMULA.search(gold if re.search(r"\d", gold) else without_style(gold)))


def without_style(text: str) -> str:
    return re.sub(rf"{STYLE}(?=\{{)", " ", text)


def _stems(text: str) -> list[str]:
    """Its words, with no plural or possessive s. In a script with no spaces, its characters."""
    words = _UNSPACED.sub(r" \1 ", normalize(re.sub(r"['’]s\b", "", text))).split()
    stems = (re.sub(r"(?<=[a-z]{3})s$", "", NUMBER_WORDS.get(word, word)) for word in words)
    return [f"#{stem}#" if stem[-1].isdigit() else stem for stem in stems if stem != "and"]


def _signs(text: str) -> str:
    """Without spaces, a closing stop and what marks it up."""
    bare = "".join(text.split()).lower()
    return bare.removesuffix(".").strip("*`\"'$").removesuffix(".") or bare.removesuffix(".")
