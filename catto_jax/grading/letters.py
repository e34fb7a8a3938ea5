"""Which of the lettered options a reply picks."""

import re
from collections.abc import Sequence
from itertools import pairwise

from catto_jax.data.records import LETTERS
from catto_jax.grading.statements import STYLE, Span, Statement, statements
from catto_jax.grading.words import normalize

Pick = tuple[str, Span]

_MARKUP = rf"(?:{STYLE}|[^\w\n]|_)"
# "A" and "I" are also words, which another word follows; and so is any small letter.
_LETTER = (
    r"(?![AI] (?!because|since|(?:as|is|or|and)\b)[a-z])(?!I['’])(?![a-z] \w)"
    r"([A-Za-z])(?![A-Za-z\d]|[-.][A-Za-z\d]|[_^(]\w| ?=)"
)
_LEADING = re.compile(
    rf"{_MARKUP}{{0,20}}+(?:(?:most )?(?!un)[a-z]+ly |therefore |thus )?{_MARKUP}{{0,9}}+"
    rf"(?i:(?:option|choice|letter){_MARKUP}{{1,9}}+)?{_LETTER}"
)
_ANOTHER = re.compile(
    r"[)*}$\]]{0,4} ?(?:[,;](?: or| and)?|[/&]| (?=[A-Z]\W*+$)|or(?: maybe)?|and) ?[(*$\[]{0,4}"
    r"(?:[Oo]ption |\\boxed\{)?"
    r"[A-Z](?![\w'’]|[)*]{0,3} (?!or\b|and\b)[a-z])"
)
_MENTION = re.compile(
    r"(?:(?P<item>^[^\w\n]{0,9}(?=[A-Z](?:[.):\]*]|$| [-–—] )))|(?<![\w\\}])\(|\*\*(?=[A-Z]\*)"
    r"|(?i:option|choice|choose|pick|select) "
    r"|(?:\b(?:is|be|with|so|es la)|'s|[,:：]) ?(?=[A-Z]\W{0,3}\Z)"
    r"|\b(?=[A-Z] is (?:the )?(?:correct|right|best|answer)))"
    r"(?P<letter>[A-Z])(?![\w'’]|\.\w| (?!is\b|because)\w)",
    re.MULTILINE,
)
_ALONE = re.compile(r"[\W_]*+([A-Za-z])(?:[^\w\n]|_)*+(?:\n(?!\W*+[A-Z]\W*+$)|\Z)", re.MULTILINE)
_ONE_SENTENCE = re.compile(r"\s*+[^.\n]{1,200}?(?:\b(?:is|are|was|were)|['’]s) ([^\n]{1,200}+)\s*+")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:not|\bnever|\bthan|"
    r"\bexcept|thing but|n['’]t|\bneither|\bnor|\bout|\bunlike(?: \w+)?)(?: be| option)?\W*\Z"
)
_DENIED_AFTER = re.compile(r"\W{0,4}(?:is|are)(?: not|n['’]t| wrong| incorrect)")


def find_option(text: str, count: int, options: Sequence[str] = ()) -> Pick | None:
    """The letter among the first `count`, and its place. The `options` may be named by text."""
    letters, keys = LETTERS[:count], [normalize(option) for option in options]

    def by_text(start: int, end: int) -> Pick | None:
        key = normalize(text[start:end])
        return (letters[keys.index(key)], (start, end)) if key and keys.count(key) == 1 else None

    def stated(each: Statement) -> Pick | None:
        found = _LEADING.match(text, *each.span)
        if found and found[1].upper() in letters:
            return found[1].upper(), found.span(1)
        return by_text(*each.span) or _mentioned(text, each.span, letters, keys)

    found, whole = statements(text), (0, len(text))
    pick = next(filter(None, map(stated, found if _only_lists(text, found) else found[::-1])), None)
    if not pick and (alone := _ALONE.match(text)) and alone[1].upper() in letters:
        pick = alone[1].upper(), alone.span(1)
    pick = pick or by_text(*whole) or _mentioned(text, whole, letters, keys)
    if not pick and (sentence := _ONE_SENTENCE.fullmatch(text)):
        pick = by_text(*sentence.span(1))
    pick = pick and (_begun_by(text, pick[1], options) or pick)
    return None if not pick or _ANOTHER.match(text, pick[1][1]) else pick


def _begun_by(text: str, span: Span, options: Sequence[str]) -> Pick | None:
    """The option whose text goes on from what looked like a letter, as "E. coli" does from E."""
    begun = [
        (letter, found.span())
        for letter, option in zip(LETTERS, options, strict=False)
        if len(name := option.strip(". ")) > span[1] - span[0]
        and (found := re.compile(rf"(?i){re.escape(name)}(?!\w)").match(text, span[0]))
    ]
    return max(begun, key=lambda pick: pick[1], default=None)


def _only_lists(text: str, found: Sequence[Statement]) -> bool:
    """Three or more letters with no reasons between them: the later answer other questions."""
    bare = (
        re.fullmatch(r"\W*+[A-Z]\W*+(?:The )?", text[a.start : b.marker])
        for a, b in pairwise(found)
    )
    return len(found) > 2 and not found[-1].final and all(bare)


def _mentioned(text: str, span: Span, letters: str, keys: Sequence[str]) -> Pick | None:
    """The one letter that this part sets off and does not deny; or else that its last line does."""
    found = [
        m
        for m in _MENTION.finditer(text, *span)
        if m["letter"] in letters
        and not _DENIED_BEFORE.search(text[max(m.start() - 20, 0) : m.start("letter")])
        and not _DENIED_AFTER.match(text, m.end())
    ]
    if not found:
        return None
    opens = not text[span[0] : found[0].start()].strip()
    if len({m["letter"] for m in found}) > 1:
        last_line = text.rfind("\n", 0, len(text[: span[1]].rstrip()))
        found = [m for m in found if m.start() > last_line]
        if len({m["letter"] for m in found}) != 1 or found[0]["item"] is not None:
            return None
    elif found[-1]["item"] is not None and not opens:  # It may have begun to go through them all.
        rest = normalize(text[found[-1].end() : span[1]].partition("\n")[0])
        if rest and rest not in keys:
            return None
    return found[0]["letter"], found[0].span("letter")
