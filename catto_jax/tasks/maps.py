"""Maps from a response to a class's index. Each gives None where it would have to guess."""

import re
from collections.abc import Callable, Sequence

from catto_jax.data.records import LETTERS
from catto_jax.grading.letters import find_option
from catto_jax.grading.statements import MINUS
from catto_jax.grading.words import normalize
from catto_jax.predictions.thoughts import without_thoughts

Read = Callable[[str], int | None]

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_WORD = f"({'|'.join(_WORDS)})"
_SPELLED = re.compile(rf"(?i)\b{_WORD}(?=[ -]stars?\b| out of)|\A\W*{_WORD}(?= ?(?:[.,!*(]|\Z))")


def letter_of(options: int) -> Read:
    """A is class 0, B is class 1, and so on."""

    def read(text: str) -> int | None:
        found = find_option(without_thoughts(text), options)
        return LETTERS.index(found[0]) if found else None

    return read


def number_between(low: int, high: int) -> Read:
    """The response's one number, rounded; `low` is class 0. "4/5" and "4 out of 5" are 4."""
    scale = rf"(?i)(?:/|out of)\s*{high}\b|\b{low}\s*(?:to|-|and)\s*{high}\b|\b[a-z]+ \d(?=:)"

    def read(text: str) -> int | None:
        text = re.sub(f"[{MINUS}]", "-", without_thoughts(text))
        text = _SPELLED.sub(lambda word: str(_WORDS.index((word[1] or word[2]).lower())), text)
        found = re.findall(r"(?<![\d.,])-?\d{1,9}(?:[.,]\d+)?", re.sub(scale, " ", text))
        values = {float(number.replace(",", ".")) for number in found}
        if len(values) != 1 or not low <= (value := values.pop()) <= high:
            return None
        return int(value - low + 0.5)

    return read


def one_of(names: Sequence[str]) -> Read:
    """The one name that the response holds. "very good" does not also count as "good"."""
    places = {normalize(name): i for i, name in enumerate(names)}
    if len(places) < len(names) or "" in places:
        raise ValueError("the classes' names must differ in more than case and punctuation")
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))

    def read(text: str) -> int | None:
        text = without_thoughts(text)
        found = set(
            re.findall(
                rf"(\b(?:not|isnt|wasnt) (?:\w+ )?)?(?<!\S)({pattern})(?!\S)", normalize(text)
            )
        )
        if len(found) != 1:
            return None
        negated, name = found.pop()
        return None if negated else places[name]

    return read
