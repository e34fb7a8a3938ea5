"""Which layers have their weights stacked together, and in what order the stacks are run.

Most models have one stack. Gemma 4's layers have up to four shapes, each with its own stack.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from catto_jax.models.spec import ModelSpec
from catto_jax.models.traits import LayerShape


class Stack(NamedTuple):
    name: str  # Its weights' paths begin with it.
    layers: tuple[int, ...]
    shape: LayerShape
    spec: ModelSpec  # Of a model with those layers alone.


class Cycle(NamedTuple):
    """Layers that follow one another: some runs, each within one stack, and repeats of those."""

    start: int
    runs: tuple[tuple[Stack, int], ...]  # With the number of layers.
    repeats: int

    @property
    def layers(self) -> range:
        return range(self.start, self.start + self.repeats * sum(n for _, n in self.runs))


@functools.cache
def stacks_of(spec: ModelSpec) -> tuple[Stack, ...]:
    shapes, found = spec.architecture.layer_shapes, []
    for n, shape in enumerate(dict.fromkeys(shapes)):
        layers = tuple(i for i, each in enumerate(shapes) if each == shape)
        below = sum(i < spec.trunk_layers for i in layers)
        own = dataclasses.replace(
            spec,
            architecture=spec.architecture.of_layers(layers),
            trunk_layers=below,
            lora_rank=spec.lora_rank if below < len(layers) else 0,
        )
        found.append(Stack(f"layers_{n}" if n else "layers", layers, shape, own))
    return tuple(found)


def is_adapter(path: str) -> bool:
    return path.endswith((".lora_a", ".lora_b"))


def layers_of(spec: ModelSpec, path: str) -> tuple[int, ...]:
    """The layers along a weight's first axis, or none if it belongs to no layer."""
    found = (each.layers for each in stacks_of(spec) if path.startswith(f"{each.name}."))
    return tuple(i for i in next(found, ()) if i >= spec.trunk_layers or not is_adapter(path))


def stack_of(spec: ModelSpec, layer: int) -> Stack:
    return next(each for each in stacks_of(spec) if layer in each.layers)


def lenders(spec: ModelSpec) -> list[int]:
    """The layers whose keys and values later ones use."""
    return sorted({each.shape.lender for each in stacks_of(spec) if each.shape.lender is not None})


def cycles(spec: ModelSpec, layers: Sequence[int]) -> Iterator[Cycle]:
    """Each compiles once, however often its runs repeat."""
    grouped = itertools.groupby(layers, functools.partial(stack_of, spec))
    runs, start = [(stack, len([*own])) for stack, own in grouped], min(layers, default=0)
    while runs:
        repeats = 1
        while runs[2 * repeats : 2 * repeats + 2] == runs[:2]:
            repeats += 1
        cycle = Cycle(start, tuple(runs[: 2 if repeats > 1 else 1]), repeats)
        yield cycle
        runs, start = runs[len(cycle.runs) * repeats :], cycle.layers.stop
