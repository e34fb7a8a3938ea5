"""What a compiled program sends between chips, read from its text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

Loops = tuple[int | None, ...]  # How often each one turns; None where that depends on the batch.

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")


class Transfer(NamedTuple):
    """One array of a collective."""

    kind: str
    dtype: str
    shape: tuple[int, ...]  # On one chip, before or after: whichever is larger.
    chips: int  # That take part.
    loops: Loops  # That it is inside.
    origin: str  # JAX's name for the operation, which tells the backward pass by "transpose(".

    @property
    def bytes_sent(self) -> float:
        """By one chip, once, as around a ring."""
        bits = 8 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype))
        size = math.prod(self.shape) * bits / 8
        if self.kind == "collective-permute":
            return size
        return (1 + (self.kind == "all-reduce")) * size * (1 - 1 / self.chips)


def bytes_sent(text: str, chips: int, open_turns: int) -> float:
    """By one of `chips`. A loop whose length depends on the batch turns `open_turns` times."""
    return sum(
        each.bytes_sent * math.prod(turns or open_turns for turns in each.loops)
        for each in transfers(text, chips)
    )


def transfers(text: str, chips: int) -> Iterator[Transfer]:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def within(name: str, loops: Loops) -> Iterator[Transfer]:
        for line in bodies[name].splitlines():
            if collective := _COLLECTIVE.search(line):
                yield from _arrays(collective, _group_size(line) or chips, loops)
            elif " async-done(" not in line and " async-update(" not in line:
                turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                own = (int(turns[1]) if turns else None,) if " while(" in line else ()
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                    yield from within(called, loops + own)

    return within(next(name for entry, name, _ in found if entry), ())


def _arrays(collective: re.Match[str], chips: int, loops: Loops) -> Iterator[Transfer]:
    result, kind, is_begun = collective.groups()
    arrays = [each for each in _ARRAY.findall(result) if each != ("u32", "")]
    if is_begun and kind != "all-reduce":  # Its result repeats its operands.
        arrays = arrays[len(arrays) // 2 :]
    origin = re.search(r'op_name="([^"]*)', collective.string)
    scattered = re.search(r"dimensions=\{(\d+)", collective.string)
    for dtype, sizes in arrays:
        shape = [int(size) for size in sizes.split(",") if size]
        if kind == "reduce-scatter" and scattered:
            shape[int(scattered[1])] *= chips
        yield Transfer(kind, dtype, tuple(shape), chips, loops, origin[1] if origin else "")


def _group_size(line: str) -> int:
    """XLA lists the groups, gives their shape, or names a mesh's axes. 0 stands for all chips."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)", line):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return 0
