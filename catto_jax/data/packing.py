"""Examples into batches of one fixed shape, with each shared token once.

A row holds the prefix tree of its sequences, in depth-first order. So a prompt is computed once for
all its responses, and a system prompt once for the whole row. A response's last token predicts
nothing and takes no slot. The pair ("ab", "cd", "ef") is laid out as:

    slot       0  1  2  3        sources  1  2  1  3
    tokens     a  b  c  e        targets  c  d  e  f
    positions  0  1  2  2        owners   0  0  1  1
    ends       4  4  3  4
"""

import dataclasses
import functools
import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from catto_jax.data.records import Numbers

Tokens = Int[np.ndarray, " length"]
_Room = tuple[int, int, int]  # Slots, targets and spread.

# Splash attention writes each branch out whole, in this many times a row's slots. Any pair fits.
SPREAD = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """A prompt and its continuations: chosen and rejected, or a question's options."""

    prompt: Tokens
    responses: tuple[Tokens, ...]
    # For each response, which tokens are targets; the others, a tool's turns, are only context.
    # Empty where every token is a target.
    target_masks: tuple[Bool[np.ndarray, " length"], ...] = ()
    numbers: Numbers = ()

    @property
    def tokens(self) -> int:
        """The prompt once, and every response."""
        return len(self.prompt) + sum(map(len, self.responses))

    @functools.cached_property
    def key(self) -> bytes:
        """16 bytes that depend on the tokens alone, and on which of them are targets."""
        parts = (self.prompt, *self.responses, *self.target_masks)
        whole = np.concatenate([[len(parts), *map(len, parts)], *parts]).astype("<i4")
        return hashlib.sha256(whole.tobytes()).digest()[:16]

    @property
    def target_counts(self) -> tuple[int, ...]:
        """How many targets each response has.

        In a batch a response's targets are contiguous, but with masks their positions have gaps.
        """
        if self.target_masks:
            return tuple(int(mask.sum()) for mask in self.target_masks)
        return tuple(map(len, self.responses))

    @property
    def targets(self) -> int:
        return sum(self.target_counts)

    @functools.cached_property
    def slots(self) -> int:
        """How much of a row it takes alone."""
        branches = _depth_first([response[:-1] for response in self.responses])
        return len(self.prompt) + sum(len(tokens) - shared for _, tokens, shared in branches)

    @functools.cached_property
    def spread(self) -> int:
        """At most how many tokens its branches hold, each with the prompt."""
        branches = {response[:-1].tobytes(): len(response) - 1 for response in self.responses}
        return sum(len(self.prompt) + length for length in branches.values())


class Batch(NamedTuple):
    """What the devices compute in one pass. The arrays are NumPy's until they are placed."""

    tokens: Int[Any, "rows slots"]
    positions: Int[Any, "rows slots"]
    ends: Int[Any, "rows slots"]  # One past the slot of the token's last descendant.
    sources: Int[Any, "rows targets"]  # The slot whose hidden state predicts the target.
    targets: Int[Any, "rows targets"]
    owners: Int[Any, "rows targets"]  # The response, counted over all examples; -1 for padding.
    states: Float[Any, "rows slots embed"] | None = None  # After a frozen trunk, if there is one.
    reference: Any = None  # A `models.head.ReferenceHead`, if the exact KL is wanted.


class Shape(NamedTuple):
    rows: int
    slots: int
    targets: int
    spread: int = 2**31  # A limit on the sum of a row's `Example.spread`.


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with any token or number, and with the order."""
    parts = (each.key + (repr(each.numbers).encode() if each.numbers else b"") for each in examples)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def longest_example(max_length: int, responses: int) -> Example:
    """It takes as many slots and targets as any within that limit can."""
    whole = (np.full(max_length - 1, token, np.int32) for token in range(responses))
    return Example(np.zeros(1, np.int32), tuple(whole))


def common_prefix(a: Tokens, b: Tokens) -> int:
    """How many leading tokens the two share."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def shared_prefix(examples: Sequence[Example]) -> int:
    """How many leading tokens all the prompts share."""
    return min(common_prefix(examples[0].prompt, example.prompt) for example in examples)


def assign_rows(examples: Sequence[Example], shape: Shape, shared: int) -> list[list[int]]:
    """The indices of each row's examples, in few batches and spread evenly over their rows.

    A batch takes as long as its fullest row, and a chip whose row is empty does nothing.
    """
    order = sorted(range(len(examples)), key=lambda i: -examples[i].slots)
    needs = {
        i: (examples[i].slots - shared, examples[i].targets, examples[i].spread) for i in order
    }
    whole = (shape.slots - shared, shape.targets, shape.spread)
    rows = _first_fit(needs, whole)
    if shape.rows == 1:
        return rows
    return _evenly(needs, whole, len(rows) + -len(rows) % shape.rows) or rows


def _evenly(needs: Mapping[int, _Room], whole: _Room, count: int) -> list[list[int]] | None:
    """Each example in turn goes to the emptiest of `count` rows with room, if all find one."""
    rows: list[list[int]] = [[] for _ in range(count)]
    room = np.tile(np.array(whole, np.int64), (count, 1))
    for i, need in needs.items():
        if not (fits := (room >= need).all(axis=1)).any():
            return None
        r = np.where(fits, room[:, 0], -1).argmax()
        rows[r].append(i)
        room[r] -= need
    return [row for row in rows if row]


def _first_fit(needs: Mapping[int, _Room], whole: _Room) -> list[list[int]]:
    """Each example in turn goes to the first row with room."""
    rows: list[list[int]] = []
    room: list[_Room] = []
    for i, (slots, targets, spread) in needs.items():
        fits = (
            r for r, (a, b, c) in enumerate(room) if slots <= a and targets <= b and spread <= c
        )
        if (r := next(fits, len(rows))) == len(rows):
            rows.append([])
            room.append(whole)
        rows[r].append(i)
        room[r] = (room[r][0] - slots, room[r][1] - targets, room[r][2] - spread)
    return rows


def pack(
    examples: Sequence[Example], shape: Shape, local_rows: Container[int] | None = None
) -> list[Batch]:
    """As many batches as the examples need. No example is split between rows.

    Of each batch only the `local_rows` are filled, if they are named: other hosts fill the rest.
    """
    first_owner = np.cumsum([0] + [len(example.responses) for example in examples])
    rows = assign_rows(examples, shape, shared_prefix(examples))
    rows += [[]] * (-len(rows) % shape.rows)
    if local_rows is not None:
        rows = [row if r % shape.rows in local_rows else [] for r, row in enumerate(rows)]
    filled = [_fill_row([(examples[i], first_owner[i]) for i in row], shape) for row in rows]
    return [
        Batch(*map(np.stack, zip(*filled[start : start + shape.rows], strict=True)))  # type: ignore[arg-type]
        for start in range(0, len(filled), shape.rows)
    ]


def _depth_first(sequences: Sequence[Tokens]) -> Iterator[tuple[int, Tokens, int]]:
    """Each sequence in sorted order: its index, itself, and what it shares with the last one."""
    previous = np.zeros(0, np.int32)
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        yield i, sequences[i], common_prefix(previous, sequences[i])
        previous = sequences[i]


def _fill_row(members: list[tuple[Example, int]], shape: Shape) -> tuple[Tokens, ...]:
    """One row of each of a batch's arrays."""
    tokens, positions = np.zeros((2, shape.slots), np.int32)
    ends = np.arange(1, shape.slots + 1, dtype=np.int32)  # Padding sees only itself.
    sources, targets = np.zeros((2, shape.targets), np.int32)
    owners = np.full(shape.targets, -1, np.int32)

    branches = [
        (example, n, first + n) for example, first in members for n in range(len(example.responses))
    ]
    sequences = [np.concatenate([each.prompt, each.responses[n][:-1]]) for each, n, _ in branches]
    path = np.zeros(0, np.int32)  # The slots from the root to the newest leaf.
    used_slots = used_targets = 0
    for i, sequence, shared in _depth_first(sequences):
        new = used_slots + np.arange(len(sequence) - shared)
        tokens[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        used_slots += len(new)
        path = np.concatenate([path[:shared], new])
        ends[path] = used_slots

        example, n, owner = branches[i]
        response = example.responses[n]
        before = path[-len(response) :]
        if example.target_masks:
            response, before = response[example.target_masks[n]], before[example.target_masks[n]]
        span = used_targets + np.arange(len(response))
        sources[span], targets[span], owners[span] = before, response, owner
        used_targets += len(response)
    return tokens, positions, ends, sources, targets, owners
