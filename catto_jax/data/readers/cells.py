"""Names and values as people, spreadsheets and pandas write them."""

import ast
import contextlib
import functools
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

# 1,000 is left out, since it may be a thousand.
_DECIMAL = re.compile(r"\d{1,9}(?!,\d{3}$)(?:[.,]\d+)?(?:e\+0\d)?", re.ASCII)


@functools.lru_cache(maxsize=2**16)
def field_name(name: str) -> str:
    """Field names match whatever their letter case and spacing."""
    return "_".join(name.lower().split())


def by_field_name(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {field_name(str(key)): value for key, value in mapping.items()}


def is_null(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (type(value) is float and math.isnan(value))


def from_cell(value: Any) -> Any:
    """As `parse_cell`, but a text that spells an object stays text."""
    return parse_cell(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value


def parse_cell(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes it; or else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        # NumPy writes ['a' 'b'], which Python would read as ['ab'].
        if repr(parsed := ast.literal_eval(value.strip())) == value.strip():
            return parsed
    return value


def plain_label(value: Any) -> str:
    """A label in lower case, and as `2` where a spreadsheet or NumPy wrote `2.0` or `2.0e+00`."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if text.isdigit() or not _DECIMAL.fullmatch(text):
        return text
    number = float(text.replace(",", "."))
    return str(int(number)) if number.is_integer() else text
