"""Which number or formula of a reply is its answer. math-verify says what that is worth."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from catto_jax.grading import maths
from catto_jax.grading.statements import (
    BETWEEN_BOXES,
    MINUS,
    STYLE,
    Reading,
    Span,
    Statement,
    statements,
)
from catto_jax.grading.words import NUMBER_WORDS, is_formula

_CURRENCY = r"(?:\\?[$¢£¤¥\u20a0-\u20c0])"
_SEPARATOR = r"(?:(?:,|\{,\})(?:\\!)?|\\,|[ '’\u00a0\u2009\u202f])"
_GROUPED = rf"[1-9]\d{{0,2}}(?:(?:,\d\d){{1,9}},\d{{3}}|(?:{_SEPARATOR}\d{{3}}){{1,30}})(?!\d)"
_DOTTED = r"[1-9]\d{0,2}(?:\.\d{3}){1,30}(?=,\d)"  # 1.250,50
_DIGITS = rf"(?:{_DOTTED}|{_GROUPED}|\d++|(?=\.\d))(?:(?:\.|(?<!,\d),(?!\d+,\d))\d++)?"
_ARGUMENT = r"(?:\{(?:[^{}]|\{[^{}]{0,40}\}){1,40}\}|\d)"
_FACTOR = rf"(?:\\[dt]?frac{_ARGUMENT}{{2}}|(?:\\sqrt|√){_ARGUMENT}|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?: ?(?:\\times|[×x]) ?10)?(?:\^-?{_ARGUMENT}|⁻?[⁰¹²³⁴-⁹]++)"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER = re.compile(
    rf"(?:(?:(?<![\w)\]}}%{MINUS}])[{MINUS}]|\bnegative |(?<=\bis )minus ){_CURRENCY}?)?"
    r"(?<![A-Za-z\d^])(?<![A-Za-z\d]\.)(?<![\^_]\{)(?<![A-Za-z]_)"
    rf"(?:{_FACTOR}|(?:\d{{1,9}} (?=\d{{1,9}}/\d))?{_DIGITS}(?:[eE][-+]?\d++|(?:{_POWER}){{1,9}})?)"
    rf"(?: ?{_FACTOR}){{0,3}}(?: ?/ ?(?=\d){_DIGITS})?(?: (?:{'|'.join(_SCALES)})\b)?"
    r"(?: ?(?:\\?%|per ?cent\b))?"
)
_SPELLED = re.compile(rf"(?i)(?<!no )(?<!-)\b(?:{'|'.join(NUMBER_WORDS)})\b(?!-| (?:hundred|of)\b)")
_INLINE_MATHS = re.compile(
    r"\$\$?(?=\S)([^$\n]{1,300})(?<=[^\s\\])\$(?!\d)|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,300}+)\\[)\]]"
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
_ALTERNATIVES = re.compile(rf"({_NUMBER.pattern})[*$]{{0,3}} or [*$]{{0,3}}({_NUMBER.pattern})")
_LIST_NUMBER = re.compile(r"(?m)(?:^[ #*(]{0,9}(\d{1,2})|(?<=: )1)[.)](?=\*{0,2} \S)")
# The numbers of steps, remarks in brackets, and what follows an answer.
_BESIDE_THE_POINT = re.compile(
    r"(?m)(?i:\bstep) \d+|(?<!\S)\((?=[^()\n]{0,200}[A-Za-z=])[^()\n]{1,200}\)"
    r"|(?i:\bconfidence)\b.{0,20}$|(?<=\n)[ *_(]{0,4}(?:Note|Check|Verification)\*{0,2}:.*"
    r"|\bnot [-$]?\d[\d,.]*(?<![,.])|(?:I hope|Let me know|Would you like).*"
)
_PROSE = re.compile(r"(?<!\S)(?!and |or )[A-Za-z'’]{2,}+[.,:]?(?!\S)|\. ")
_CIRCUMSTANCE = re.compile(r"\b(?:after|in|for|over|during|within|from|per|of) (?:the |all )?\Z")
_plain = functools.partial(unicodedata.normalize, "NFKC")
_LONGEST = 1000  # Characters of a sentence that are looked at, and of a formula.


def read_number(text: str, golds: Sequence[str], question: str) -> Reading:
    formulas = any(map(_is_compound, golds))
    span = _find(text, question, formulas)
    if not span or span[1] - span[0] > _LONGEST or (not formulas and _is_hedged(text, span)):
        return Reading()
    given = _latex(text[slice(*span)], formulas)
    answer, right = maths.compare(given, tuple(map(_gold_latex, golds)))
    return Reading(answer, span, right) if answer else Reading()


def is_number(gold: str) -> bool:
    """Whether it is one number, with at most a currency sign."""
    return bool(_NUMBER.fullmatch(re.sub(rf"{_CURRENCY}|^\+|\.$", "", gold).strip()))


def holds_number(gold: str) -> bool:
    return is_formula(gold) or bool(_NUMBER.search(gold) or _SPELLED.search(gold))


def _is_compound(gold: str) -> bool:
    """Whether it is a formula or a list. A right answer of 2,4 lists two numbers."""
    return is_formula(gold) and (not is_number(gold) or bool(re.fullmatch(r"-?\d+,\d\d?", gold)))


def _is_hedged(text: str, span: Span) -> bool:
    """As in "5 or 6", but not in "1/2 or 0.5"."""
    return any(
        span in (each.span(1), each.span(2))
        and not maths.compare(_latex(each[1]), (_latex(each[2]),))[1]
        for each in _ALTERNATIVES.finditer(text, max(span[0] - 50, 0), span[1] + 50)
    )


def _find(text: str, question: str, formulas: bool) -> Span | None:
    """The last stated number; else one that is alone on the first line; else the closing one."""
    plain = _BESIDE_THE_POINT.sub(lambda found: " " * len(found[0]), text)
    if any(item[1] == "2" or "#" in item[0] for item in _LIST_NUMBER.finditer(plain)):
        plain = _LIST_NUMBER.sub(lambda found: "x" * len(found[0]), plain)
    for each in reversed(statements(text)):
        if span := _stated(text if formulas or each.boxed else plain, each, question, formulas):
            return span
    if formulas:
        inline = [each.span(each.lastindex or 0) for each in _INLINE_MATHS.finditer(text)]
        return next(reversed(inline or _between_words(text, 0, len(text))), None)
    first_line, _, rest = text.lstrip().partition("\n")
    if rest.lstrip()[:1].isupper() and is_number(first_line.strip("* \r")) and first_line != "1.":
        return _closing(text, 0, len(text) - len(rest), "")
    return _closing(plain, 0, len(text), question)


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
    number = _NUMBER.match(text, first, end) or _SPELLED.fullmatch(text[:end].rstrip("*!"), first)
    if number and not _WORKING.match(text, number.end(), end):
        return number.span()
    return _closing(text, start, end, question) if number or statement.final else None


def _between_words(text: str, start: int, end: int) -> list[Span]:
    """The stretches that may be formulas."""
    blanked = _PROSE.sub(lambda word: "\n" * len(word[0]), text[start:end])
    found = (each for each in re.finditer(r"\S.*", blanked) if re.search(r"\w", each[0]))
    return [(start + m.start(), start + m.start() + len(m[0].rstrip(" .,*"))) for m in found]


def _without_words(text: str, start: int, end: int) -> Span:
    """What follows any working; and of one number among words, such as its unit, that number."""
    if not re.search(r",\D|;|\b(?:or|and)\b", text[start:end]):
        start = max(start, text.rfind("=", start, end) + 1)
    if end - start > _LONGEST or len(numbers := list(_NUMBER.finditer(text, start, end))) != 1:
        return start, end
    rest = text[start : numbers[0].start()] + " " + text[numbers[0].end() : end]
    words = rf"{STYLE}|\\color|(?<![\\A-Za-z])[A-Za-z]{{2,}}(?:/\w+)?|{_CURRENCY}|\\[ ,;]|[\s{{}}~]"
    return (start, end) if re.sub(words, "", rest) else numbers[0].span()


def _closing(text: str, start: int, end: int, question: str) -> Span | None:
    """The likeliest answer among the numbers of the last sentence that has any."""
    digits, spelled = (list(each.finditer(text, start, end)) for each in (_NUMBER, _SPELLED))
    if not digits + spelled:
        return None
    last = (digits or spelled)[-1].start()
    line_end = last + len(re.split(r"\n|[.!?] ", text[last : last + _LONGEST])[0])
    breaks = re.compile(r"\n|[.!?] |=").finditer(text, max(start, last - _LONGEST), last)
    start = max((each.end() for each in breaks), default=max(start, last - _LONGEST))
    given = {_latex(each[0]) for each in _NUMBER.finditer(question)}
    unit = re.findall(r"(?i)how many (\w+?)s?\b", question)

    def rank(number: re.Match[str]) -> tuple[int, ...]:
        before = text[start : number.start()]
        is_result = text[start - 1 : start] == "=" and not re.search(r"\w", before)
        is_bold = before.count("**") % 2 == 1 and ":" not in text[number.end() : number.end() + 3]
        is_new = is_result or _latex(number[0]) not in given
        is_asked = bool(unit) and text.startswith(f" {unit[-1]}", number.end())
        is_direct = not _CIRCUMSTANCE.search(before)
        return is_bold, is_new, number.re is _NUMBER, is_asked, is_direct, number.start()

    return max(
        (each for each in digits + spelled if start <= each.start() <= line_end), key=rank
    ).span()


def _gold_latex(gold: str) -> str:
    if not _is_compound(gold):
        return _latex(gold[slice(*_find(gold, "", False) or (0, None))])
    gold = gold.strip("$")
    return _latex(gold if "=" in gold else gold[slice(*_without_words(gold, 0, len(gold)))], True)


def _latex(written: str, lists: bool = False) -> str:
    """With the ways of prose and typography turned into LaTeX's."""
    written = NUMBER_WORDS.get(written.lower(), written.strip("* "))
    if _NUMBER.fullmatch(written) and not (lists and _is_compound(written)):
        written = re.sub(_DOTTED, lambda m: m[0].replace(".", ""), written)
        written = re.sub(rf"(?<![\d.,]){_GROUPED}", lambda m: re.sub(r"\D", "", m[0]), written)
        written = re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"×10^{\1}", written.replace(",", "."))
        written = re.sub(r"(\d) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", re.sub(" ?x ?", "×", written))
    for pattern, replacement in (
        (r"⁻?[⁰¹²³⁴-⁹]+", lambda m: f"^{{{_plain(m[0])}}}"),
        (
            "[¼-¾⅐-⅞]",
            lambda m: r"\frac{{{}}}{{{}}}".format(*_plain(m[0]).split("⁄")),
        ),
        (r"\d", lambda m: str(int(m[0]))),
        (f" ({'|'.join(_SCALES)})", lambda m: f"×10^{{{_SCALES[m[1]]}}}"),
        (rf"[{MINUS}]|negative |minus ", "-"),
        (r" ?(?:\\?%|per ?cent)", r"\\%"),
        (_CURRENCY, ""),
        (r"√(\d+)", r"\\sqrt{\1}"),
        (BETWEEN_BOXES, ", "),
        ("°", r"^\\circ"),
        ("×", r"\\times "),
    ):
        written = re.sub(pattern, replacement, written)  # type: ignore[call-overload]
    return written
