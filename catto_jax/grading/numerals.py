"""Numbers and formulas as people write them, and the same in LaTeX."""

import functools
import re
import unicodedata

from catto_jax.grading.spelled import SCALES, SPELLED, to_digits
from catto_jax.grading.statements import BETWEEN_BOXES, MINUS
from catto_jax.grading.words import is_formula

CURRENCY = r"(?:\\?[$¢£¤¥\u20a0-\u20c0])"
_SEPARATOR = r"(?:(?:,|\{,\})(?:\\!)?|\\,|[ '’\u00a0\u2009\u202f])"
_GROUPED = rf"[1-9]\d{{0,2}}(?:(?:,\d\d){{1,9}},\d{{3}}|(?:{_SEPARATOR}\d{{3}}){{1,30}})(?!\d)"
_DOTTED = r"[1-9]\d{0,2}(?:\.\d{3}){1,30}(?=,\d)"  # 1.250,50
_DIGITS = rf"(?:{_DOTTED}|{_GROUPED}|\d++|(?=\.\d))(?:(?:\.|(?<!,\d),(?!\d+,\d))\d++)?"
_ARGUMENT = r"(?:\{(?:[^{}]|\{[^{}]{0,40}\}){1,40}\}|\d)"
_FACTOR = rf"(?:\\[dt]?frac{_ARGUMENT}{{2}}|(?:\\sqrt(?:\[\d\])?|√){_ARGUMENT}|\\pi\b|[π¼-¾⅐-⅞])"
_POWER = rf"(?: ?(?:\\times|[×x]) ?10)?(?:\^-?{_ARGUMENT}|⁻?[⁰¹²³⁴-⁹]++)"
NUMBER = re.compile(
    rf"(?:(?:(?<![\w)\]}}%{MINUS}])[{MINUS}]|\bnegative |(?<=\bis )minus ){CURRENCY}?)?"
    r"(?<![A-Za-z\d^])(?<![A-Za-z\d]\.)(?<![\^_]\{)(?<![A-Za-z]_)"
    rf"(?:{_FACTOR}|(?:\d{{1,9}} (?=\d{{1,9}}/\d))?{_DIGITS}(?:[eE][-+]?\d++|(?:{_POWER}){{1,9}})?)"
    rf"(?: ?{_FACTOR}){{0,3}}(?: ?/ ?(?=\d){_DIGITS})?(?: (?:{'|'.join(SCALES)})\b|k\b)?"
    r"(?: ?(?:\\?%|per ?cent\b))?"
)
# "One" is no number in "one of them" or "one cannot say".
SPELLED_NUMBER = re.compile(
    rf"(?ai)(?<!-)(?:(?:negative|(?<=\bis )minus) )?{SPELLED}"
    r"(?!-| (?:of|half|thirds?|and a half)\b)"
    r"(?!(?<=\bone) (?:can|cannot|[cw]ould|should|m(?:ay|ight|ust)|another|moment)\b)"
)
# Letters against a number are variables, unless they are one of these or a longer word.
_UNIT = (
    r"(?:[kcmn]?[mgl]|[mn]?s|hr?s?|min|sec|yrs?|ft|in|yd|mi|lbs?|oz|[mk]ph|[kmgt]b|[ap]m"
    r"|st|nd|rd|th)\b"
)
FUNCTION = r"(?:\\?(?:sqrt|cbrt|log|ln|exp|sin|cos|tan)(?![a-z])|√|(?:square|cube) root of)"
_TERM = (
    rf"(?:{NUMBER.pattern}(?:(?!{_UNIT})[a-z]{{1,3}}\b)?|{FUNCTION}(?:_\d+)? ?[\d.]*\d"
    rf"|{FUNCTION}|{_FACTOR}|\bpi\b|[α-ω](?!\w)|\\(?:alpha|beta|gamma|theta|phi|lambda)\b"
    rf"|(?<![\w'’\\<])(?!{_UNIT}|a [a-z])[a-z](?![\w'’])"
    rf"|[(\[](?:{FUNCTION}|[\d.+*/^ {MINUS}]|,(?!\d{{3}})|[a-z](?![a-z])){{1,40}}+[)\]])"
    rf"(?:{_POWER}|\^[a-z(][\w)]*| squared| cubed| and a half)?"
)
_SIGN = r"(?:[+*/×÷·±<>≤≥]|\\(?:times|cdot|div|pm|[lg]eq?))"
EXPRESSION = re.compile(
    rf"(?:± ?|\\pm ?)?{_TERM}(?:(?: ?{_SIGN} ?| [{MINUS}x:] |(?<!\d)[{MINUS}]"
    rf"|[{MINUS}](?!\d+\b)|:(?!00)| (?={FUNCTION}|pi\b)|){CURRENCY}?{_TERM})*+"
)
_plain = functools.partial(unicodedata.normalize, "NFKC")


def is_number(gold: str) -> bool:
    """Whether it is one number, with at most a currency sign."""
    return bool(NUMBER.fullmatch(re.sub(rf"{CURRENCY}|^\+|\.$", "", gold).strip()))


def holds_number(gold: str) -> bool:
    return is_formula(gold) or bool(NUMBER.search(gold) or SPELLED_NUMBER.search(gold))


def is_compound(gold: str) -> bool:
    """Whether it is a formula or a list. A right answer of 2,4 lists two numbers."""
    return is_formula(gold) and (not is_number(gold) or bool(re.fullmatch(r"-?\d+,\d\d?", gold)))


def to_latex(written: str, lists: bool = False) -> str:
    """With the ways of prose and typography turned into LaTeX's."""
    written = written.strip("* ")
    written = (
        to_digits(written.lower()) if SPELLED_NUMBER.fullmatch(f"is {written}", 3) else written
    )
    if NUMBER.fullmatch(written) and not (lists and is_compound(written)):
        written = written if lists else re.sub(r"k\b", " thousand", written)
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
        (f" ({'|'.join(SCALES)})", lambda m: f"×10^{{{SCALES[m[1]]}}}"),
        (rf"[{MINUS}]|negative |minus ", "-"),
        (r" ?(?:\\?%|per ?cent)", r"\\%"),
        (CURRENCY, ""),
        (r"(?:√|(?<!\\)sqrt|square root of) ?(?:([\d.]+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
        (r"(?<![\\A-Za-z])(?=(?:pi|log|ln|exp|sin|cos|tan)\b)", r"\\"),
        (r"(?<=\d) x (?=\d)", "×"),
        (BETWEEN_BOXES, ", "),
        (" squared", "^2"),
        (" cubed", "^3"),
        (" and a half", "+0.5"),
        ("∞", r"\\infty "),
        (r"\\varnothing|∅", r"\\emptyset "),
        # math-verify would drop a closing "ab", "c" or "t" as a unit.
        (rf"(?![ei])(?:(?<=[\d}}])(?!{_UNIT})[a-z]{{1,3}}|(?<=[^\d}}] )[a-z])\Z", r"{\g<0>}"),
        ("°", r"^\\circ"),
        ("×", r"\\times "),
    ):
        written = re.sub(pattern, replacement, written)  # type: ignore[call-overload]
    return written
