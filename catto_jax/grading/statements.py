"""Where a reply states its answer. Every pattern here takes time in proportion to the reply."""

import re
from typing import NamedTuple

from catto_jax.predictions.thoughts import blank_thoughts

Span = tuple[int, int]

MINUS = r"\-−–‐‑‒﹣－"  # For use in square brackets.
STYLE = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:bf|rm|it|sf|tt)|boldsymbol|bm|mbox|underline)"

_NOUN = (
    r"(?:(?<!this )\b(?:answer|ans|antwort|réponse|respuesta|resposta|risposta|ответ)\b"
    r"(?: corre[ct]{1,2}[ae])?"
    r"|\b(?:correct|right|best|final|my) (?:option|choice|letter|guess|result)|\bguess(?=:)"
    r"|答案|答え|정답|उत्तर)"
)
_MARKER = re.compile(
    rf"(?:\bfinal )?{_NOUN}(?: to (?:the|this|your) \w+)?[*_ \"'}}]{{0,3}}"
    r"(?:(?:is|(?:would|will|must|should) be|ist|lautet|est|es|è|é)\b(?! based| as follows)"
    r"|[:=：→是为选は은]|(?<= )[-–—] )[:：*_}]{0,4}+\s*+"
    r"|^[^\w\n]{0,9}(?:final )?answer[*_ \r]{0,4}\n\s*+|<answer>\s*+|<\|begin_of_box\|>"
    r"|(?<!#)#### (?=\S+(?-i: [a-z]+)?[ \r]*$)",
    re.IGNORECASE | re.MULTILINE,
)
# What is said of an answer, in place of one.
_REMARK = re.compile(
    r"(?:(?:a bit|a little|not|quite|very|rather|pretty|somewhat|more|so|that|well|[a-z]+ly)"
    r"[- ]){0,3}"
    r"(?:known|documented|tricky|simple|easy|hard|difficult|obvious|(?:un)?clear|complicated|complex"
    r"|straightforward|surprising|interesting|subtle|nuanced|debated|disputed|helpful|below|above"
    r"|(?:(?:found|given|stated) )?in the (?:text|passage|context|question))"
    r"(?:(?P<colon>[:,;] | [-–—] |—)|(?=[.!:]|\s*+\Z| (?:to|because|since|and|but|from|in|if)\b))"
)
_END = re.compile(r"\n|</answer>|<\|end_of_box\|>")
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|(?<!\\)[{}]")
BETWEEN_BOXES = re.compile(r"\}[$ ]{0,3}(?:,|,? ?and|or)[$ ]{0,3}\\boxed\{")
_NEXT_QUESTION = re.compile(r"(?<=\S)[^\S\n]*+\n\s*+(?:Question|Q):")


class Reading(NamedTuple):
    """What a rule finds in a reply."""

    answer: str | None = None  # In a form in which equal answers are equal.
    span: Span | None = None
    right: bool = False


class Statement(NamedTuple):
    """What a LaTeX box holds, or the rest of the line after a marker such as "The answer is"."""

    marker: int  # Where that begins.
    start: int
    end: int
    final: bool  # It is boxed, or called final.
    boxed: bool = False

    @property
    def span(self) -> Span:
        return self.start, self.end


def statements(text: str) -> list[Statement]:
    """In order. One ends where the next begins."""
    marked = (
        Statement(m.start(), m.end(), len(text), "final" in m[0].lower())
        for m in _MARKER.finditer(text)
    )
    found = sorted([*marked, *_boxes(text)])
    limits = [each.marker for each in found[1:]] + [len(text)]
    ended = []
    for each, limit in zip(found, limits, strict=False):
        if not each.boxed:
            end = _END.search(text, each.start, limit)
            each = each._replace(end=end.start() if end else limit)
        ended.append(each)
    return [each for each in ended if text[each.start : each.end].strip()]


def stated_span(text: str) -> Span:
    """The last statement, or else the whole text, unless a marker has nothing after it.

    "The answer is tricky" states nothing, unless the reply says no more.
    """
    found = statements(text)
    for each in reversed(found):
        remark = None if each.final else _REMARK.match(text, *each.span)
        if not remark or remark["colon"]:
            leads_on = text[each.start : each.end].rstrip("* \r").endswith(":")
            return remark.end() if remark else each.start, len(text) if leads_on else each.end
    if found and not re.search(r"[.!?\n]\s*+\w", text.strip()):
        return found[-1].span
    return 0, 0 if not found and _MARKER.search(text) else len(text)


def final_part(reply: str) -> str:
    """Without thoughts, and without the further questions that a base model goes on to ask."""
    return find_final_part(reply)[1]


def find_final_part(reply: str, in_thought: bool = False) -> tuple[int, str]:
    """Where `final_part` starts, and its text."""
    opening = "<think>" if in_thought else ""
    start, text = 0, blank_thoughts(opening + reply)[len(opening) :]
    if text != reply:
        start, text = len(text) - len(text.lstrip()), text.strip()
    return start, _NEXT_QUESTION.split(text, maxsplit=1)[0]


def _boxes(text: str) -> list[Statement]:
    """Those that are closed, and hold no other. Boxes that are listed together are one."""
    opened: list[re.Match[str]] = []
    found: list[Statement] = []
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (box := opened.pop())["box"]:
            if found and BETWEEN_BOXES.fullmatch(text, found[-1].end, box.end()):
                found[-1] = found[-1]._replace(end=brace.start())
            elif not found or found[-1].marker < box.start():
                found.append(Statement(box.start(), box.end(), brace.start(), True, True))
    return found
