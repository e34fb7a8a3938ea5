"""How far one answer supports another, from their words alone."""

import functools

from catto_jax.grading.words import COMMON_WORDS, split_words

_STEM = 6  # Letters. So "Portugal" meets "Portuguese", and a plural its singular.
_UNINFORMATIVE = COMMON_WORDS - {"no", "not"}


def word_overlap(question: str, answer: str, other: str) -> float:
    """The share of the answer's informative words that the other holds too.

    A word is informative unless it is common, or the question has it. The other's extra words
    count for nothing, since samples often run on.
    """
    own = informative = _stems(answer)
    for unwanted in (_UNINFORMATIVE, _presupposed(question)):
        informative = informative - unwanted or informative
    if not own:  # Such as a sign.
        return float(answer.strip() == other.strip())
    return len(informative & _stems(other)) / len(informative)


def _presupposed(question: str) -> frozenset[str]:
    """The words of the line that asks. An answer may well be a passage's words, or a choice's."""
    lines = question.strip().split("\n")
    asked = _stems(next((line for line in reversed(lines) if "?" in line), lines[-1]))
    return frozenset() if "or" in asked else asked


@functools.lru_cache(maxsize=4096)
def _stems(text: str) -> frozenset[str]:
    return frozenset(word[:_STEM] if word.isalpha() else word for word in split_words(text))
