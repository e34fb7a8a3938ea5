"""The confidence that a response states in words, and the same response with another."""

import re
from typing import NamedTuple

from catto_jax.predictions.thoughts import blank_thoughts

_VALUE = r"(?:\d{1,9}(?:[.,]\d{1,20})?|\.\d{1,20})(?![.,]?\d)"
_AMOUNT = (
    rf"(?P<top>{_VALUE})(?:(?P<percent>[ *_>\])]*(?:\\?%|per ?cent\b))"
    rf"| *(?:/|out of) *(?P<bottom>{_VALUE}))?(?P<range> *(?:-|–|to) *\d)?"
)
_LABELLED = re.compile(
    r"(?<![a-z])(?:probability|confidence)(?: (?:level|score))?[ *_`]*+"
    r"(?:(?P<colon>[:=])|is\b|of\b)?"
    rf"[\s*_`$(\[<]*(?:(?:about|around|approximately|roughly) +|[~≈] *)?{_AMOUNT}",
    re.IGNORECASE,
)
# What may follow digits in a text that was cut inside a number, a fraction or a range.
_UNFINISHED = re.compile(r"[.,]| *(?:/|-|–|to|out(?: of)?)? *", re.IGNORECASE)


class Stated(NamedTuple):
    value: float  # From 0 to 1.
    statement: tuple[int, int]  # From its label to its unit.
    span: tuple[int, int]  # Of its number.
    form: str  # How a value is written in that place.

    def replaced(self, text: str, value: float) -> str:
        """The text with this value, in whole points, for the stated one."""
        points = round(100 * value)
        if abs(points - 100 * self.value) < 0.5:
            return text
        bare = 0.01 if points == 1 else points  # A bare 1 is certainty.
        return self._written(text, points=points, fraction=points / 100, bare=bare)

    def in_two_digits(self, text: str, points: int) -> str:
        """Likewise, with 05 for 5, so that no number begins as a larger one does."""
        digits = f"{points:02d}"
        return self._written(text, points=digits, fraction=points / 100, bare=digits)

    def _written(self, text: str, **forms: object) -> str:
        return text[: self.span[0]] + self.form.format(**forms) + text[self.span[1] :]


def find_stated(text: str, cut: bool = False) -> Stated | None:
    """The first "Probability: 85%", also as 0.85, 85 or 17/20; or else a mention with no colon.

    A range states no one number, and nor do digits at the end of a text that was `cut` short.
    What a model says in a thought is no statement.
    """
    text = blank_thoughts(text)
    found = max(_LABELLED.finditer(text), key=lambda each: bool(each["colon"]), default=None)
    if not found or found["range"]:
        return None
    if cut and not found["percent"] and _UNFINISHED.fullmatch(text, found.end()):
        return None
    top, bottom = (float((found[part] or "1").replace(",", ".")) for part in ("top", "bottom"))
    if found["bottom"]:
        value, form = top / bottom if bottom else 2, "{points}/100"
    elif found["percent"] or top > 1:
        value, form = top / 100, "{points}" if found["percent"] else "{bare}"
    else:
        value, form = top, "{fraction:.2f}"
    span = (found.start("top"), found.end("bottom" if found["bottom"] else "top"))
    return Stated(value, found.span(), span, form) if value <= 1 else None
