"""Which of the numbers in a response is its answer."""

import re
from fractions import Fraction
from typing import NamedTuple

from catto_jax.predictions.numerals import (
    CURRENCY,
    MINUS,
    NUMBER,
    SPACING,
    STYLE,
    plain_latex,
    value_of,
)
from catto_jax.predictions.phrases import Span, last_box, marker

_SPELLED = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_WORDS = _SPELLED.split()
_WORD = re.compile(rf"(?i)({'|'.join(_WORDS)})(?=[*_]{{0,3}}(?:[.!\n]|\Z))")
_PERCENT = re.compile(r"(?:\\,|[ }])?(?:\\?%|per ?cent\b)")
# "The first option is $12" and "his guess is 40" are parts of a word problem.
_ANSWER = marker(r"(?:\bmy |\bbest |\bfinal )guess|guess(?=\W{0,3}:)")
_MARKED = re.compile(rf"{_ANSWER}|(?P<hashes>(?<!#)####(?!#))|(?i:\bfinal result\W{{0,3}}:)")
_DECORATION = (
    rf"(?:<(?:b|strong)>|```[a-z]*|[\s*_`\"'“(\[{{<>~≈=:+]|\\[(\[]"
    rf"|{CURRENCY}|{STYLE}|{SPACING}|\\approx|[{MINUS}•] "
    r"|(?:US|AU?|CA?|NZ|HK|R)(?=\$)|(?:USD|EUR|GBP|INR|JPY|Rs\.?)(?![a-z])"
    r"|(?i:approximately|approx\.|about|around|roughly|exactly|equal to|therefore|thus|simply"
    r"|just|indeed|a total of),? ){0,200}+"
)
_OPERATOR = rf"[{MINUS}+*/×x÷·]|\\times|\\cdot|\\div|of\b"
_TERM = (  # One number, with its brackets and its unit.
    rf"(?:[ (]|{CURRENCY}){{0,9}}+\.?\d(?:[.,]?\d){{0,30}}+(?:[ )]|\\?%|{CURRENCY}){{0,9}}+"
    r"(?:/?(?!x\b|of\b)[a-z]{1,20}+[ )]{0,3}+){0,3}+"
)
_WORKING = rf"(?:[A-Za-z] ?|{_TERM}(?:(?:{_OPERATOR}){_TERM}){{1,20}})="
_LEAD_IN = re.compile(rf"{_DECORATION}(?:{_WORKING}{_DECORATION}){{0,9}}")
_LIST_NUMBER = re.compile(
    r"(?m)(?:^[ \t#*_>(]{0,12}|(?P<inline>: ))(\d{1,2})[.):][*_]{0,2} +(?=\S)"
)
_NOT_AN_ANSWER = re.compile(
    r"\b(?i:step) \d{1,2}\b|^#{1,6} [*_]{0,2}\d{1,2}(?:\.\d)?(?= [A-Z][a-z].*\n\s*+\S)"
    r"|(?:^|(?<=[.!] ))[ *_]{0,4}(?:(?i:(?:my )?confidence)\b.{0,20}$"
    r"|(?:I hope|Hope th|Let me know|Feel free|Would you like)(?!.*\\boxed).*)",
    re.MULTILINE,
)
_AFTERTHOUGHT = re.compile(r"(?i)\n[ *_(]{0,4}(?:note|check|verification)[*_]{0,2}:.*\s*\Z")
_OPENING_LINE = re.compile(
    rf"(?:[\s*]|{CURRENCY})*+(?!1\.\W)(?P<number>{NUMBER.pattern})"
    r"[%*. \r]*\n\s*+[*_]{0,2}[A-Z]"
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:after|in|for|over|during|within|from|across|per|every) (?:(?:the|all|those|these) )?\Z"
)
_BOLD = re.compile(r"\*\*(?=\S)[^*\n]{1,200}(?<![\s:])\*\*(?!:)|\\(?:text|math)bf\{[^\n]{1,40}?\}")
_ASIDE = re.compile(r"(?<!\S)\((?=[^()\n]{0,200}(?:[A-Za-z]{2}|[=×+]))[^()\n]{1,200}\)")
_UNIT = re.compile(
    rf"{STYLE}\{{[^{{}}\d]*\}}(?:\^\{{?[23]\}}?)?|\^\{{?\\circ|{STYLE}|{SPACING}|{CURRENCY}|\\?%"
    r"|(?<![\\A-Za-z])(?:[A-Za-z]{2,}|(?<=\s)[mgsLh]\b)(?:/[a-z]+|\^\{?[23]\}?|[²³])?"
    r"|\\approx|\\(?:text)?color\{\w+\}|°[CF]?|[\s~{}.*:]"
)


class Number(NamedTuple):
    span: Span
    text: str  # Equal for equal numbers.
    value: Fraction | None  # None for a formula such as 2\sqrt{3}.
    percent: bool = False

    def equals(self, other: "Number") -> bool:
        """50% is both 50 and 0.5."""
        if self.value is None or other.value is None or self.percent == other.percent:
            return self.text == other.text
        points, bare = (self.value, other.value) if self.percent else (other.value, self.value)
        return bare in (points, points / 100)


def find_number(text: str, question: str = "") -> Number | None:
    """The last number that is marked as the answer; or else that of the closing line.

    The `question` shows which of a sentence's numbers were given, and so are not the answer.
    """
    text = _without_numbering(text)
    box = last_box(text)
    for mark in reversed(list(_MARKED.finditer(text, box[1] if box else 0))):
        if found := _after(mark, text, question, unboxed=not box):
            return found
    if box:
        return _in_box(text, *box)
    if opening := _OPENING_LINE.match(text):  # The answer alone, and then its reasons.
        return _number(text, opening.span("number"))
    afterthought = _AFTERTHOUGHT.search(text)
    return (
        (afterthought and _unmarked(text, 0, afterthought.start(), question))
        or _unmarked(text, 0, len(text), question)
        or _spelled(text, len(text) - len(text.lstrip(" \n*_")))
    )


def as_number(text: str) -> Number | None:
    """The number that a text is, with at most a currency or a percent sign beside it."""
    found = find_number(text)
    if not found or found.value is None:
        return None
    rest = text[: found.span[0]] + text[found.span[1] :]
    return (
        found if re.fullmatch(rf"(?:{CURRENCY}|\\?%|\\boxed|\\[()]|[\s+.{{}}])*+", rest) else None
    )


def _without_numbering(text: str) -> str:
    """With spaces in place of the numbers of headings, steps and list items, and of a sign-off."""
    items = list(_LIST_NUMBER.finditer(text))
    last_start = {int(item[2]): item.start() for item in items if not item["inline"]}
    last_digit = max((digit.start() for digit in re.finditer(r"\d", text)), default=0)
    characters, counted = list(text), {0}
    for item in items:
        number = int(item[2])
        if item["inline"]:  # "Answer: 1. ..." begins a list only if a second item follows.
            is_item = number == 1 and last_start.get(2, -1) > item.start()
        elif "#" in item[0] and text.find("\n", item.end(), last_digit) >= 0:
            is_item = True
        else:
            is_item = number - 1 in counted and (number > 1 or last_digit >= item.end())
        if is_item:
            counted.add(number)
            characters[item.start(2) : item.end(2) + 1] = " " * len(item[2]) + "|"
    return _NOT_AN_ANSWER.sub(lambda found: "|".rjust(len(found[0])), "".join(characters))


def _after(mark: re.Match[str], text: str, question: str, *, unboxed: bool) -> Number | None:
    """The number that follows a marker at once; after "final answer", that of its sentence."""
    lead_in = _LEAD_IN.match(text, mark.end())
    start = lead_in.end() if lead_in else mark.end()
    if number := NUMBER.match(text, start):
        return _number(text, number.span())
    if mark["hashes"]:
        return None
    if spelled := _spelled(text, start):
        return spelled
    line_end = text.find("\n", start)
    is_final = "final" in text[max(mark.start() - 6, 0) : mark.end()].lower()
    if is_final and unboxed and line_end > 0 and text[start] != "|":
        is_sentence = text[start:line_end].rstrip(" *_").endswith(".")
        return _unmarked(text, mark.end(), line_end, question) if is_sentence else None
    return None


def _in_box(text: str, start: int, end: int) -> Number:
    """A box holds one number with its unit, or else a formula."""
    start = max(start, text.rfind("=", start, end) + 1, text.rfind("≈", start, end) + 1)
    numbers = list(NUMBER.finditer(text, start, end))
    if len(numbers) == 1:
        first, last = numbers[0].span()
        if not _UNIT.sub("", text[start:first] + text[last:end]):
            return _number(text, (first, last))
    return _spelled(text[:end], start) or _number(text, (start, end))


def _unmarked(text: str, start: int, end: int, question: str) -> Number | None:
    """In the last line with a number: the only bold one, or else the last outside brackets."""
    numbers = list(NUMBER.finditer(text, start, end))
    if not numbers:
        return None
    start = max(start, text.rfind("\n", start, numbers[-1].start()))
    numbers = [number for number in numbers if number.start() >= start]

    def inside(pattern: re.Pattern[str]) -> list[re.Match[str]]:
        places = {i for found in pattern.finditer(text, start, end) for i in range(*found.span())}
        return [number for number in numbers if number.start() in places]

    bold, asides = inside(_BOLD), set(inside(_ASIDE))
    outside = [number for number in numbers if number not in asides]
    spans = [number.span() for number in (bold if len(bold) == 1 else outside or numbers)]
    return _before_circumstances(text, spans, question)


def _before_circumstances(text: str, spans: list[Span], question: str) -> Number:
    """The last number; but of "6 left after 4 days" the 6, unless the question wants the 4."""
    last, earlier = _number(text, spans[-1]), (_number(text, span) for span in spans[-2::-1])
    for number in earlier:
        between = text[number.span[1] : last.span[0]]
        if not _CIRCUMSTANCE.search(between) or re.search(r"[.!?;=] ", between):
            break
        given = {value_of(each[0]) for each in NUMBER.finditer(question)}
        is_asked = number.value in given or _asks_for_unit(question, text[last.span[1] :])
        if is_asked and last.value not in given:
            break
        last = number
    return last


def _asks_for_unit(question: str, after_number: str) -> bool:
    unit = re.match(r" ([a-z]{3,20}?)s?\b", after_number)
    wanted = rf"(?i)how (?:long|much time|many (?:\w+ )?{unit[1]})" if unit else ""
    return bool(wanted and re.search(wanted, question))


def _spelled(text: str, start: int) -> Number | None:
    if not (word := _WORD.match(text, start)) or word[1].lower() not in _WORDS:
        return None
    value = _WORDS.index(word[1].lower())
    return Number(word.span(), str(value), Fraction(value))


def _number(text: str, span: Span) -> Number:
    written = text[slice(*span)]
    value = value_of(written)
    shown = plain_latex(written) if value is None else str(value)
    return Number(span, shown, value, bool(_PERCENT.match(text, span[1])))
