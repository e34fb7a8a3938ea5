"""Which rows `SOURCE[:200]`, `SOURCE[10%:20%]` or `SOURCE[shuffle][:200]` means.

Readers slice last. So a row has the id, and its label the meaning, that it has in the whole source.
Ready-made sets are sorted by topic, so a slice of one is taken from its shuffled rows.
"""

import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from catto_jax.data.readers.storage import Source
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError

T = TypeVar("T")

_BOUND = r"(-?[0-9]{1,12}%?)?"
_RANGE = re.compile(f"{_BOUND}:{_BOUND}")
_SHUFFLE = re.compile(r"shuffle(?:=([0-9]{1,9}))?")
_ORDERED = "ordered"


def unsliced(source: Source) -> Source:
    """The whole source. A slice that cannot be read is refused here, before any row is."""
    if not isinstance(source, str):
        return source
    address = Address.of(source)
    for text in address.slices:
        _apply(text, np.arange(0), source)
    return str(address.whole) if address.slices else source


def sliced(source: Source, whole: Sequence[T]) -> list[T]:
    """`whole` has an item for each row of the whole source."""
    return [whole[number] for number in row_numbers(source, len(whole))]


def row_numbers(source: Source, count: int) -> list[int]:
    """Of the rows that the source's slices take, in their order."""
    numbers = np.arange(count)
    address = Address.of(source if isinstance(source, str) else "")
    if _is_sampled(address):
        numbers = shuffled(numbers)
    for text in address.slices:
        numbers = _apply(text, numbers, source)
    if not len(numbers):
        raise UserError(
            f"{source} is an empty slice of the source's {count:,} row(s). Take other bounds."
        )
    return numbers.tolist()


def in_file_order(source: str) -> str:
    """The spelling whose slices count rows as the files list them, for a ready-made set too."""
    address = Address.of(source)
    if not _is_sampled(address):
        return source
    return str(address._replace(slices=(_ORDERED, *address.slices)))


def _is_sampled(address: Address) -> bool:
    return bool(address.ready_made and address.slices and ":" in address.slices[0])


def shuffled(numbers: np.ndarray, seed: int = 0) -> np.ndarray:
    return np.random.RandomState(seed).permutation(numbers)  # NumPy never changes this stream.


def _apply(text: str, numbers: np.ndarray, source: Source) -> np.ndarray:
    compact = "".join(text.lower().split())
    if compact == _ORDERED:
        return np.sort(numbers)
    if shuffle := _SHUFFLE.fullmatch(compact):
        return shuffled(numbers, int(shuffle[1] or 0))
    if not (bounds := _RANGE.fullmatch(compact)):
        raise UserError(
            f"{source}: cannot read the slice [{text[:40]}]. Write it as [:200], [200:400], "
            "[:10%] or, for a random sample, [shuffle][:200]."
        )
    given = [bound for bound in bounds.groups() if bound]
    percents = [int(bound[:-1]) for bound in given if bound.endswith("%")]
    if percents and (len(percents) < len(given) or max(map(abs, percents)) > 100):
        raise UserError(
            f"{source}: in [{text}], write both bounds as rows, or both as percentages up to 100."
        )
    start, stop = (_position(bound, len(numbers)) for bound in bounds.groups())
    return numbers[start:stop]


def _position(bound: str | None, count: int) -> int | None:
    if not bound:
        return None
    if not bound.endswith("%"):
        return int(bound)
    percent = int(bound[:-1])
    rows = round(abs(percent) * count / 100)  # To the closest row, as `datasets` does.
    return count - rows if percent < 0 else rows
