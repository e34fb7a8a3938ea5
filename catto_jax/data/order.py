"""Which examples each update trains on."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from catto_jax.data.packing import Example


@dataclasses.dataclass(frozen=True)
class Order:
    """Epochs run end to end, so every batch is full. It has no state for a checkpoint to hold."""

    examples: Sequence[Example]
    batch_size: int
    seed: int | None  # None keeps the file's order.

    def batch(self, step: int) -> list[Example]:
        """The examples of an update, counted from 1."""
        count = len(self.examples)
        places = (
            divmod(i, count) for i in range((step - 1) * self.batch_size, step * self.batch_size)
        )
        return [self.examples[_epoch(count, self.seed, epoch)[i]] for epoch, i in places]

    @property
    def steps_to_see_all(self) -> int:
        return -(-len(self.examples) // self.batch_size)


@functools.lru_cache(maxsize=2)
def _epoch(count: int, seed: int | None, epoch: int) -> Int[np.ndarray, " count"]:
    # RandomState's stream, unlike Generator's, is the same in every NumPy version.
    return (
        np.arange(count)
        if seed is None
        else np.random.RandomState([seed, epoch]).permutation(count)
    )
