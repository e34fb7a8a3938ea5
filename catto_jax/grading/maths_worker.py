"""The process behind `maths.compare`. It reads a line of JSON, and writes one."""

import contextlib
import json
import logging
import math
import re
import resource
import signal
import sys
import warnings
from typing import Any

import math_verify
import sympy
from sympy.parsing import sympy_parser

CPU_SECONDS = 3  # For one answer. Then the kernel ends the process, whatever it is doing.
MOST_BYTES = 2**31

_stringify = sympy_parser.stringify_expr


def only_arithmetic(text: str, *args: Any) -> str:
    """SymPy gives any string that it meets to `eval`, and each passes through here first.

    A bare name calls nothing, and SymPy needs those for its own units.
    """
    if not re.fullmatch(r"[-+*/().eE0-9 ]*|[A-Za-z]+", text):
        raise ValueError("not arithmetic")
    return _stringify(text, *args)


def parse(latex: str) -> list[Any]:
    """Its expression, if it has one, and its tidied text."""
    config = [math_verify.LatexExtractionConfig()]
    return math_verify.parse(f"\\boxed{{{latex}}}", config, parsing_timeout=None)


def is_equal(answer: str, gold: str) -> bool:
    given, wanted = parse(answer), parse(gold)
    # math-verify rounds to six places, at which all small numbers are equal.
    sizes = [abs(each[0].evalf()) for each in (given, wanted) if each and _is_number(each[0])]
    size = max(sizes, default=1)
    places = 5 - math.floor(sympy.log(size, 10)) if 0 < size < 0.1 else 6
    return math_verify.verify(
        wanted, given, float_rounding=places, allow_set_relation_comp=True, timeout_seconds=None
    )


def compare(answer: str, golds: list[str]) -> tuple[str | None, bool]:
    """50% is both 50 and 0.5."""
    points = answer.removesuffix("\\%")
    pairs = [(answer, gold) for gold in golds]
    pairs += [(points, gold.removesuffix("\\%")) for gold in golds if "%" in answer + gold]
    value: Any = next(iter(parse(points)), None)
    if isinstance(value, sympy.Equality) and value.lhs.is_Symbol:
        value = value.rhs
    if _is_number(value):
        value = value.xreplace({x: sympy.Rational(str(x)) for x in value.atoms(sympy.Float)}).doit()
    return None if value is None else str(value), any(is_equal(*pair) for pair in pairs)


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_number and value.is_finite)


def serve() -> None:
    sympy_parser.stringify_expr = only_arithmetic
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    results, sys.stdout = sys.stdout, sys.stderr
    compare(r"\frac{x+1}{2}", [r"\sqrt{2}"])  # The parser's first use is slow.
    print("ready", file=results, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            result = compare(*json.loads(line))
        except Exception:  # SymPy may raise anything.
            result = None, False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    serve()
