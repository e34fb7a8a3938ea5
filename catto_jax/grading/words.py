"""Answers in words or signs: whether a reply is a right one, or holds one."""

import re
import unicodedata
from collections.abc import Sequence

import regex

from catto_jax.grading.spelled import to_digits
from catto_jax.grading.statements import MINUS, STYLE, Reading, stated_span

MONTH = "(?:january|february|march|april|may|june|july|august|september|october|november|december)"
COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the i it he she we they you is are was were be do does did has have had not no of in "
        "on at to for by with as or and there that this what which who when how many much",
    )
)

_WORD = regex.compile(
    r"(?<!\w)-\d++(?:\.\d++)?|\d++\.\d++|\b[a-z](?:\+\+?|#|-)(?![\w-])"
    r"|[\p{L}\p{N}\p{M}]++"
)
_UNSPACED = regex.compile(r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]\p{M}*)")
_OPPOSITES = ({"yes", "no"}, {"true", "false"})
_VERDICT = re.compile(r"(?i)(?<!not )\b(?:yes|true|false|no(?! (?!(?:because|it|i|the)\b)\w))\b")
_NOT = r"(?:(?:can)?not|never|(?:do|does|did|is|was|are|were|ca|could)nt|unable|impossible)"
_SOURCE = r"(?:context|passage|text|article|document|paragraph|excerpt|source|story|information)s?"
_DECLINES = re.compile(
    rf"\b(?:{_NOT} (?:\w+ ){{0,2}}(?:know|answer|tell|say|determine|mention|specify)"
    rf"|{_NOT} (?:be |\w+ly )?(?:(?:answer|determin|mention|stat|specifi|provid|inferr|address"
    rf"|discuss|indicat)ed|answerable|known|clear|(?:given|found|available)$)"
    rf"|{_NOT} (?:\w+ ){{0,4}}in (?:the|this) (?:\w+ )?{_SOURCE}"
    rf"|{_SOURCE} (?:\w+ ){{0,2}}(?:{_NOT}|nothing|lacks|silent)|nothing in the {_SOURCE}"
    rf"|(?:no|insufficient|{_NOT}(?: \w+){{0,2}}) (?:\w+ )?"
    r"(?:information|mention|answer|idea|indication|details|way to (?:know|tell))"
    r"|it (?:does not|doesnt) state|unanswerable)\b"
    r"|(?:^|\b(?:is|its|answer) )(?:unknown|unclear)\b(?! (?!wh|from|if|how)\w)|^(?:none|n a)$"
)
_DOUBTS = re.compile(rf"\b(?:{_NOT} (?:\w+ ){{0,2}}(?:sure|certain)|unsure)\b")
_GUESSES = re.compile(
    r"^(?:but|however|though|although|answer)\b"
    r"|\b(?:probably|maybe|perhaps|likely|think|believe|guess|answer is)\b"
)
# Courtesies, and what the passage does say.
_ASIDE = re.compile(
    rf"\b(?:{_SOURCE}|sorry|afraid|apologi\w+|please|you|help|question|mentions?|says|states"
    r"|describes|discusses)\b|^(?:but |however )?(?:\w+ly|hmm+|well|but|however)?$"
)
_BETWEEN_CLAUSES = re.compile(r"(?i)[.;!?\n—]|(?<!however)(?<!but),|\b(?=(?:but|(?:al)?though) )")
_DENIED_BEFORE = re.compile(
    rf" (?:{_NOT}|neither|nor|rather than|instead of|unlike)(?: (?:be|in|from|by|the|an?))*\Z"
)
_DENIED_AFTER = re.compile(r"(?:is|was) (?:wrong|incorrect|not (?:correct|right|the answer)) ")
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
    held = "" if exact else f" {' '.join(stems(answer))} "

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


def _holds(text: str, gold: str) -> bool:
    """Spaces and middle initials aside: "sea shells" is "seashells", though "I ran" is not "Iran".

    "Not Paris" holds no Paris.
    """
    wanted = stems(gold)
    pattern = "(?: [b-hj-z]){0,2} ?".join(" ?".join(map(re.escape, word)) for word in wanted)
    return bool(wanted) and any(
        not (" " in found[0][1:] and COMMON_WORDS.intersection(found[0].split()).difference(wanted))
        and not _DENIED_BEFORE.search(text, max(found.start() - 30, 0), found.start())
        and not _DENIED_AFTER.match(text, found.end() + 1)
        for found in re.finditer(f" {pattern}(?= )", text)
    )


def normalize(text: str) -> str:
    """Without letter case, accents, punctuation and a first article. Signs stay: -1, A+, C#."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", without_style(text)))
    plain = re.sub(rf"(?<!\w)[{MINUS}](?=\d)", "-", unicodedata.normalize("NFC", plain))
    plain = re.sub(r"['’]|(?<=\d),(?=\d{3})|(?<=\b[a-z])\.", "", plain.casefold())
    words = _WORD.findall(plain)
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])


def split_words(text: str) -> list[str]:
    """Normalised, with each character apart in a script that has no spaces."""
    return _UNSPACED.sub(r" \1 ", normalize(text)).split()


def declines(text: str) -> bool:
    """It says that it has no answer and then makes no guess, or it states nothing but doubt."""
    clauses = [normalize(each) for each in _BETWEEN_CLAUSES.split(text)]
    claims = [
        "" if any(kind.search(each) for kind in (_DECLINES, _DOUBTS, _ASIDE)) else each
        for each in clauses
    ]
    if refusals := [place for place, each in enumerate(clauses) if _DECLINES.search(each)]:
        return not any(map(_GUESSES.search, claims[refusals[-1] :]))
    return any(map(_DOUBTS.search, clauses)) and not any(claims)


def is_formula(gold: str) -> bool:
    return bool(_FORMULA.search(gold if re.search(r"\d", gold) else without_style(gold)))


def without_style(text: str) -> str:
    return re.sub(rf"{STYLE}(?=\{{)", " ", text)


def stems(text: str) -> list[str]:
    """Its words, with no plural or possessive s. In a script with no spaces, its characters.

    Numbers are in digits, and a date has its day first.
    """
    plain = to_digits(normalize(re.sub(r"['’]s\b", "", text)))
    plain = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", plain)
    plain = re.sub(rf"\b({MONTH}) (?:the )?(\d\d?)\b", r"\2 \1", plain)
    plain = re.sub(rf"(?<=\d) of (?={MONTH})", " ", plain)
    words = re.sub(r"(?<=[a-z]{3})s\b", "", _UNSPACED.sub(r" \1 ", plain)).split()
    return [f"#{word}#" if word[-1].isdigit() else word for word in words if word != "and"]


def _signs(text: str) -> str:
    """Without spaces, a closing stop and what marks it up."""
    bare = "".join(text.split()).lower()
    return bare.removesuffix(".").strip("*`\"'$").removesuffix(".") or bare.removesuffix(".")
