"""Whole numbers in English words."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_UNDER_100 = (
    rf"(?:(?:{'|'.join(_TENS.split())})[- ](?:{'|'.join(_SMALL.split()[1:10])})"
    rf"|{'|'.join(_VALUES)})\b"
)
_SCALE = rf"(?:{'|'.join(SCALES)})\b"
SPELLED = (
    rf"\b(?:{_UNDER_100}|a(?= {_SCALE})|(?<!\d )hundred\b)"
    rf"(?:[- ]{_SCALE}(?: (?:and )?{_UNDER_100})?){{0,9}}+"
)


def to_digits(text: str) -> str:
    """Writes "two hundred and five cats" as "205 cats"."""
    return re.sub(f"(?ai){SPELLED}", lambda found: str(_value(found[0])), text)


def _value(spelled: str) -> int:
    total = group = 0
    for word in re.split("[- ]", spelled.lower()):
        if word == "hundred":
            group = 100 * (group or 1)
        elif word in SCALES:
            total, group = total + (group or 1) * 10 ** SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
    return total + group
