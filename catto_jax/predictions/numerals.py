"""The ways to write a number, in plain text or LaTeX, and its exact value."""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

MINUS = "-−–‐‑‒﹣－"
CURRENCY = r"(?:\\?[$¢£¤¥\u20a0-\u20c0＄￥]|\\(?:euro|pounds|textdollar)\b)"
STYLE = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:bf|rm|it|sf|tt)|boldsymbol|bm|mbox|underline)"
SPACING = r"\\[ ,;:!]|\\(?:q?quad|displaystyle|left|right)\b"

_SEPARATOR = r"(?:(?:,|\{,\})(?:\\!\s?|\\,)?|\\[,; ] ?|\\thinspace ?|[ ~_'’，\u00a0\u2009\u202f])"
_THOUSANDS = (  # 1,250 and the Indian 1,25,000, but not "3 100-page books".
    rf"(?!0)\d{{1,3}}(?:(?:,\d\d){{1,9}},\d{{3}}|(?:{_SEPARATOR}\d{{3}}){{1,30}})"
    r"(?!\d|(?<= \d{3})-[a-z])"
)
_DOTTED_THOUSANDS = r"(?!0)\d{1,3}(?:(?:\.\d{3}){2,30}(?!\d)|\.\d{3}(?=,\d))"  # 1.250.000
_COMMA = r"(?:,|\{,\})"
_DECIMAL = re.compile(
    rf"(?P<whole>{_DOTTED_THOUSANDS}|{_THOUSANDS}|\d{{1,99}}|(?<![A-Za-z.])(?=\.\d))"
    rf"(?:(?:\.|(?<!\d,\d)(?<!\d,\d\d){_COMMA}(?!\d{{1,99}},\d))(?P<part>\d{{1,99}}))?"
)
_DIGITS = re.sub(r"\?P<\w+>", "?:", _DECIMAL.pattern)
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,40}\}){0,40}\}){1,40}\}"
_ARGUMENT = rf"(?: ?{_GROUP}| ?\d)"
_FRACTION = rf"\\[dtc]?frac{_ARGUMENT}{_ARGUMENT}"
_VULGAR = "[¼-¾⅐-⅞]"
_RAISED = "⁻?[⁰¹²³⁴-⁹]{1,9}"
_POWER = rf"(?:\^(?!\{{?\\circ)(?:{_GROUP}|[{MINUS}]?\d{{1,9}}|\([{MINUS}]?\d{{1,9}}\))|{_RAISED})"
_TIMES = r"(?:\\times|\\cdot|[×·⋅*])"
_IRRATIONAL = rf"(?:\\sqrt(?:\[\d\])?{_ARGUMENT}|√\(?\d{{1,99}}\)?|\\pi\b|π)"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = rf"(?:[ ~]|\\text\{{ ?| \\text\{{ ?)({'|'.join(_SCALES)})\b\}}?"
_SIGN = rf"(?:(?<![\dA-Za-z)\]}}%{MINUS}])[{MINUS}]|(?<!\S)—|\b[Nn]egative |(?<=\bis )minus )"

NUMBER = re.compile(
    rf"(?:{_SIGN}(?:{CURRENCY} ?)?)?(?<![A-Za-z\d^])(?<!\d\.)(?<![\^_]\{{)(?<![A-Za-z]_)(?<!\^-)"
    rf"(?:(?:\d{{1,99}} ?)?(?:{_FRACTION}|{_VULGAR})|{_IRRATIONAL}"
    rf"|(?:\d{{1,99}} (?=\d{{1,99}}[/⁄]))?{_DIGITS}"
    rf"(?:[eE][+{MINUS}]?\d{{1,9}}|(?: ?(?:{_TIMES}|x) ?10)?{_POWER})?)"
    rf"(?: ?{_IRRATIONAL}){{0,3}}(?:(?:[/⁄]| / )(?=\d){_DIGITS})?(?:{_SCALE})?"
)

_LONGEST = 300  # Characters in an expression.
_MOST_BITS = 4000  # In a value, so that a tower of powers is refused at once.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_REWRITES = (  # From LaTeX and typography to Python's notation, in this order.
    (_SCALE, lambda scale: f"*10^{_SCALES[scale[1]]}"),
    (rf"{CURRENCY}|{STYLE}", ""),
    (rf"[{MINUS}—]|[Nn]egative |minus ", "-"),
    (_RAISED, lambda raised: f"^({unicodedata.normalize('NFKC', raised[0]).replace('−', '-')})"),
    (_VULGAR, lambda part: f" {unicodedata.normalize('NFKC', part[0])}"),
    (r"\\div|[÷⁄]", "/"),
    (rf"{_TIMES}|x(?= ?10\^)", "*"),
    (r"\\[dtc]?frac ?(?:(\d) ?(\d)|\{(\d+)\} ?(\d)|(\d) ?\{(\d+)\})", r"\\frac{\1\3\5}{\2\4\6}"),
    (r"(\d+) ?\\[dtc]?frac\{(\d+)\}\{(\d+)\}", r"(\1+\2/\3)"),
    (r"(\d+) +(\d+)/(\d+)", r"(\1+\2/\3)"),
    (r"(?<=[\d.])[eE]([+-]?\d+)", r"*10^(\1)"),
    (r"(?:\\sqrt ?|√)(\d+)", r"\\sqrt{\1}"),
    (r"(?<=\d) ?(?=\\sqrt)", "*"),
    (_DECIMAL.pattern, lambda number: _as_ratio(number["whole"], number["part"] or "")),
    (rf"{SPACING}|[\s~]", ""),
    (r"\}\{", ","),
    (r"\\[dtc]?(frac|sqrt)", r"\1"),
    (r"\{", "("),
    (r"\}", ")"),
    (r"\^", "**"),
)


def value_of(expression: str) -> Fraction | None:
    """The value of a number or of plain arithmetic; None if it has no rational one."""
    if len(expression) > _LONGEST:
        return None
    for pattern, replacement in _REWRITES:
        expression = re.sub(pattern, replacement, expression)  # type: ignore[call-overload]
    if not re.fullmatch(r"(?:[-+*/,()0-9]|frac|sqrt)+", expression) or ")(" in expression:
        return None
    try:
        return _value(ast.parse(expression, mode="eval").body)
    except (ArithmeticError, MemoryError, RecursionError, SyntaxError, ValueError):
        return None


def plain_latex(expression: str) -> str:
    """Without what changes only the look of a formula."""
    expression = re.sub(rf"{STYLE}|{SPACING}|\\[()\[\]]|[\s~$]", "", expression)
    expression = re.sub(rf"[{MINUS}]", "-", re.sub(r"\\[dtc]frac", r"\\frac", expression))
    return re.sub(r"\{(\w|\\[a-z]+)\}", r"\1", expression)


def _as_ratio(whole: str, part: str) -> str:
    digits = re.sub(r"\D", "", whole) + part
    return f"({int(digits)}/{10 ** len(part)})"


def _value(node: ast.expr) -> Fraction:
    """Walks the parsed expression. Nothing in it is ever run."""
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.Call(func=ast.Name(id="frac"), args=[top, bottom]):
            return _value(top) / _value(bottom)
        case ast.Call(func=ast.Name(id="sqrt"), args=[argument]):
            square = _value(argument)
            root = Fraction(math.isqrt(square.numerator), math.isqrt(square.denominator))
            if root * root == square:
                return root
        case ast.BinOp(op=operation) if type(operation) in _OPERATORS:
            left, right = _value(node.left), _value(node.right)
            is_power = isinstance(operation, ast.Pow)
            bits = _bits(left) * abs(right) if is_power else _bits(left) + _bits(right)
            if bits <= _MOST_BITS and not (is_power and right.denominator > 1):
                return _OPERATORS[type(operation)](left, right)
    raise ValueError("no rational value")


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
