"""Which number or formula of a reply is its answer. math-verify says what that is worth."""

import re
from collections.abc import Sequence

from catto_jax.grading import maths
from catto_jax.grading.numerals import (
    CURRENCY,
    EXPRESSION,
    FUNCTION,
    NUMBER,
    SPELLED_NUMBER,
    is_compound,
    to_latex,
)
from catto_jax.grading.statements import (
    MINUS,
    STYLE,
    Reading,
    Span,
    Statement,
    statements,
)
from catto_jax.grading.words import COMMON_WORDS, MONTH, declines, stems

# "One" is also a pronoun: "that one", "a hard one".
_PRONOUN = re.compile(r"(?i)\b(?:no|any|this|that|which|the|each|every|(?:an?|the) \w+) one\Z")
_INLINE_MATHS = re.compile(
    r"\$\$?(?=\S)([^$\n]{1,300})(?<=[^\s\\])\$(?!\d)"
    r"|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,300}+)\\[)\]]"
)
_LEAD_IN = re.compile(
    rf"(?:{STYLE}|\\approx|[A-Z]{{1,3}}(?=\$)|Rs\.|[a-z] ?=|(?i:approximately|about|around|roughly"
    rf"|exactly|equal to|therefore|thus|simply|just)"
    rf"|[{MINUS}] |[^\w{MINUS}.\\]|\\[$(\[]|_){{0,20}}+"
)
_OPERATOR = rf"(?:[{MINUS}+*/×x÷·]|\\times|\\cdot|\\div|of)"
_WORKING = re.compile(
    rf"(?: [a-z]{{1,20}})? ?{_OPERATOR}[ (\\$]{{0,4}}"
    rf"\d[^=.\n]{{0,80}}(?:\.\d[^=.\n]{{0,80}}){{0,9}}="
)
_ALTERNATIVES = re.compile(
    rf"(?=(?<![\d.,])(?P<a>{NUMBER.pattern})(?P<unit> [a-z]+)?[*$]{{0,3}}"
    rf"(?:,? or (?:[a-z] ?= ?)?|[{MINUS}]|(?P<to> to )|(?P<listed>,? and |[,;] ?))[*$]{{0,3}}"
    rf"(?P<b>(?>{NUMBER.pattern}))(?(unit)(?P=unit))(?(listed)[*$]{{0,3}}(?:[.,!\n]|\Z| and )))"
)
_LIST_NUMBER = re.compile(r"(?m)(?:^[ #*(]{0,9}(\d{1,2})|(?<=: )1)[.)](?=\*{0,2} \S)")
# The numbers of steps, remarks in brackets, and what follows an answer.
_BESIDE_THE_POINT = re.compile(
    r"(?m)(?i:\bstep) \d+|(?<!\S)\((?=[^()\n]{0,200}[A-Za-z=])[^()\n]{1,200}\)"
    r"|(?i:\bconfidence)\b.{0,20}$|(?<=\n)[ *_(]{0,4}(?:Note|Check|Verification)\*{0,2}:.*"
    r"|(?<![\d.])\d[\d.]{0,5} ?(?:%|percent) (?:sure|certain|confiden)"
    r"|(?i:\b(?:confidence|certainty))(?: level| score)?(?: is| of|:)?[* ]{1,5}\d[\d./]{0,6}(?<!\.)"
    r"|\bnot [-$]?\d[\d,.]*(?<![,.])|(?:I hope|Let me know|Would you like).*"
)
_PROSE = re.compile(rf"(?<!\S)(?!and |or |pi\b|{FUNCTION})[A-Za-z'’]{{2,}}+[.,:]?(?!\S)|\. ")
_CIRCUMSTANCE = re.compile(r"\b(?:after|in|for|over|during|within|from|per|of) (?:the |all )?\Z")
_REASON = re.compile(
    r"(?i)\b(?:because|since|after|unlike|whereas|while|compared|including"
    r"|of which|in total(?=:))\b(?:(?!\b(?:so|then)\b)[^,])*\Z"
)
_DAY = re.compile(rf"(?i)\b{MONTH} (\d\d?)\b|\b(\d\d?)(?:st|nd|rd|th)? (?:of )?{MONTH}\b")
_SENTENCE_END = re.compile(r"\n|[.!?][*]{0,2} |\Z")
_BARE = re.compile(
    r"(?i)[\s*$]*+(?P<lead>(?:it|that|there|they)(?:['’]s| is| was| are| were| has| have) )?"
    r"(?:about |exactly )?[*$]*+#[*$]*+(?P<unit> [a-z]+)?[*]*+"
    r"(?:(?P<stop>[.!\s]*+\Z)|[,;] (?!and|but)| [-–—] )"
)
_CONCLUDES = re.compile(
    r"(?i)=|\b(?:so|therefore|thus|hence|then|now|total|(?:al)?together|in all|sum|add\w*|plus"
    r"|minus|times|makes|gives|leaves|left|remain\w*|get|means)\b"
)
_EXPLAINS = re.compile(r"(?i)\W*+(?:here(?:['’]s| is) (?:why|how)|explanation|this is because)\b")
_CORRECTS = re.compile(r"(?i)\b(?:wait|actually|correction|sorry|I mean)\b")
_LONGEST = 1000  # Characters of a sentence that are looked at, and of a formula.


def read_number(text: str, golds: Sequence[str], question: str) -> Reading:
    formulas = any(map(is_compound, golds))
    span = _find(text, question, formulas)
    if not span or span[1] - span[0] > _LONGEST or (not formulas and _is_hedged(text, span)):
        return Reading()
    given = to_latex(text[slice(*span)], formulas)
    answer, right = maths.compare(given, tuple(map(_gold_latex, golds)))
    return Reading(answer, span, right) if answer else Reading()


def _is_hedged(text: str, span: Span) -> bool:
    """As in "5 or 6", "5 to 6" and "5, 6", but not in "1/2 or 0.5" or "May 5, 1961"."""
    return any(
        (span == each.span("a") or (span == each.span("b") and not each["to"]))
        and not (each["listed"] and _is_day(text, each.start()))
        and not maths.compare(to_latex(each["a"]), (to_latex(each["b"]),))[1]
        for each in _ALTERNATIVES.finditer(text, max(span[0] - 50, 0), span[1] + 50)
    )


def _is_day(text: str, place: int) -> bool:
    days = _DAY.finditer(text, max(place - 12, 0), place + 20)
    return any(place in (day.start(1), day.start(2)) for day in days)


def _whole(text: str, span: Span, start: int, end: int) -> Span:
    """The formula that a number is part of: 2 is not the answer in "2 + √3", "sqrt(2)" or "2x"."""
    around = EXPRESSION.finditer(text, max(start, span[0] - 100), min(end, span[1] + _LONGEST))
    return next((m.span() for m in around if m.start() <= span[0] and span[1] <= m.end()), span)


def _find(text: str, question: str, formulas: bool) -> Span | None:
    """The last stated number; else the one that the reply opens with; else the closing one."""
    plain = _BESIDE_THE_POINT.sub(lambda found: " " * len(found[0]), text)
    if any(item[1] == "2" or "#" in item[0] for item in _LIST_NUMBER.finditer(plain)):
        plain = _LIST_NUMBER.sub(lambda found: "x" * len(found[0]), plain)
    for each in reversed(statements(text)):
        if span := _stated(text if formulas or each.boxed else plain, each, question, formulas):
            return span
    if formulas:
        inline = [each.span(each.lastindex or 0) for each in _INLINE_MATHS.finditer(text)]
        return next(reversed(inline or _between_words(text, 0, len(text))), None)
    return _opening(plain, question) or _closing(plain, 0, len(text), question)


def _opening(text: str, question: str) -> Span | None:
    """The number of the first sentence with any, if what follows only explains it.

    It does if the number stands alone. Otherwise the rest must draw no conclusion, and the sentence
    must be as short as "It has 8", come before "Here is why", or repeat most of the question.
    """
    if not (first := next(iter(_numbers(text, 0, len(text))), None)):
        return None
    start, end = _sentence(text, first.start())
    span, rest = _whole(text, first.span(), start, end), text[first.end() :]
    if _CORRECTS.search(rest):
        return None
    bare = _BARE.match(f"{text[start : span[0]]}#{text[span[1] : end]}")
    alone = bare and bare["stop"] is not None and not (bare["lead"] or bare["unit"])
    if alone and span == first.span() and first[0] != "1" and not text[:start].strip():
        return span if text[end:].lstrip("*#(_ \r\n")[:1].isalpha() else None
    given = _given(question)
    if bare:
        return None if to_latex(first[0]) in given or _CONCLUDES.search(rest) else span
    last = _closing(text, end, len(text), question)
    if not last:
        return None
    closing = text[slice(*_sentence(text, last[0]))]
    if _EXPLAINS.match(text, end):
        is_answer = not _CONCLUDES.search(closing)
    else:
        asked = set(stems(re.split(r"[.!?]\s", question.strip())[-1])) - COMMON_WORDS
        echo, later = (len(asked.intersection(stems(each))) for each in (text[start:end], closing))
        repeats = echo > max(later, len(asked) / 2) and given <= _given(text[start:end])
        is_answer = repeats and "=" not in rest and not _CONCLUDES.search(text, end)
    found = _closing(text, start, end, question)
    return found if is_answer and found and to_latex(text[slice(*found)]) not in given else None


def _numbers(text: str, start: int, end: int) -> list[re.Match[str]]:
    """In digits or in words, in order. A reply that declines has none in words."""
    spelled = [
        each
        for each in SPELLED_NUMBER.finditer(text, start, end)
        if not _PRONOUN.search(text, max(each.start() - 20, 0), each.end())
    ]
    spelled = [] if spelled and declines(text[start:end]) else spelled
    return sorted([*NUMBER.finditer(text, start, end), *spelled], key=re.Match.start)


def _given(text: str) -> set[str]:
    return {to_latex(each[0]) for each in _numbers(text, 0, len(text))}


def _sentence(text: str, place: int) -> Span:
    start = max(place - _LONGEST, 0)
    before = [each.end() for each in _SENTENCE_END.finditer(text, start, place) if each[0]]
    after = next(_SENTENCE_END.finditer(text, place, place + _LONGEST))
    return max(before, default=start), after.end()


def _stated(text: str, statement: Statement, question: str, formulas: bool) -> Span | None:
    start, end = statement.span
    if statement.boxed:
        return (start, end) if formulas else _without_words(text, start, end)
    if stop := re.search(r"\.(?: |\Z)", text[start:end]):
        end = start + stop.start()
    lead_in = _LEAD_IN.match(text, start, end)
    first = lead_in.end() if lead_in else start
    if (inline := _INLINE_MATHS.search(text, start, end)) and inline.start() <= first:
        span = inline.span(inline.lastindex or 0)
        return span if formulas else _without_words(text, *span)
    if formulas:
        return next(iter(_between_words(text, start, end)), None)
    number = NUMBER.match(text, first, end) or SPELLED_NUMBER.fullmatch(
        text[:end].rstrip("*!"), first
    )
    if number and not _WORKING.match(text, number.end(), end):
        return _whole(text, number.span(), start, end)
    is_given = number or statement.final or re.match(FUNCTION, text[first:end])
    return _closing(text, start, end, question) if is_given else None


def _between_words(text: str, start: int, end: int) -> list[Span]:
    """The stretches that may be formulas."""
    blanked = _PROSE.sub(lambda word: "\n" * len(word[0]), text[start:end])
    found = (each for each in re.finditer(r"\S.*", blanked) if re.search(r"\w", each[0]))
    return [(start + m.start(), start + m.start() + len(m[0].rstrip(" .,*"))) for m in found]


def _without_words(text: str, start: int, end: int) -> Span:
    """What follows any working; and of one number among words, such as its unit, that number."""
    if not re.search(r",\D|;|\b(?:or|and)\b", text[start:end]):
        start = max(start, text.rfind("=", start, end) + 1)
    if end - start > _LONGEST or len(numbers := list(NUMBER.finditer(text, start, end))) != 1:
        return start, end
    rest = text[start : numbers[0].start()] + " " + text[numbers[0].end() : end]
    words = rf"{STYLE}|\\color|(?<![\\A-Za-z])[A-Za-z]{{2,}}(?:/\w+)?|{CURRENCY}|\\[ ,;]|[\s{{}}~]"
    return (start, end) if re.sub(words, "", rest) else _whole(text, numbers[0].span(), start, end)


def _closing(text: str, start: int, end: int, question: str) -> Span | None:
    """The likeliest answer among the numbers of the last sentence that has any."""
    if not (numbers := _numbers(text, start, end)):
        return None
    last = ([each for each in numbers if each.re is NUMBER] or numbers)[-1].start()
    opens, closes = _sentence(text, last)
    start, end = max(start, opens, text.rfind("=", opens, last) + 1), min(end, closes)
    given = {to_latex(each[0]) for each in NUMBER.finditer(question)}
    unit = re.findall(r"(?i)how many (\w+?)s?\b", question)

    def rank(number: re.Match[str]) -> tuple[int, ...]:
        before = text[start : number.start()]
        is_result = text[start - 1 : start] == "=" and not re.search(r"\w", before)
        is_bold = before.count("**") % 2 == 1 and ":" not in text[number.end() : number.end() + 3]
        is_new = is_result or to_latex(number[0]) not in given
        is_asked = bool(unit) and text.startswith(f" {unit[-1]}", number.end())
        is_main = not _is_day(text, number.start()) and not _REASON.search(before)
        is_direct = not _CIRCUMSTANCE.search(before)
        return is_bold, is_new, number.re is NUMBER, is_asked, is_main, is_direct, number.start()

    best = max((each for each in numbers if start <= each.start() < end), key=rank)
    return _whole(text, best.span(), start, end)


def _gold_latex(gold: str) -> str:
    if not is_compound(gold):
        return to_latex(gold[slice(*_find(gold, "", False) or (0, None))])
    gold = gold.strip("$")
    return to_latex(gold if "=" in gold else gold[slice(*_without_words(gold, 0, len(gold)))], True)
