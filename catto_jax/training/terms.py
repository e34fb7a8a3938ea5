"""A term of the loss: a name, a function of a batch of pairs, and a weight."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import Array, Float

from catto_jax.runtime.errors import UserError, first_line

Weight = float | Callable[[int], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One summand of the loss: `weight` times the mean over an update's pairs of `function`.

    Attributes:
        name: It is logged as `NAME_loss`. Its weight is the setting `NAME_weight`.
        function: From `Pairs` to one value for each pair, in `jax.numpy`.
        weight: A number, or a schedule: a function of the number of updates made so far.
        settings: Numbers that `function` takes as keywords. Each is the setting `NAME_SETTING`.
            Like the weight they are traced, so another value compiles nothing.
    """

    name: str
    function: Callable[..., Float[Array, " pairs"]]
    weight: Weight = 1.0
    settings: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise UserError(
                f"A term cannot be called {self.name!r:.80}. Its name comes first, and is part of "
                "a keyword: write it in small letters, digits and _."
            )
        if not callable(self.function):
            raise self.fault("has no function. Give one that takes the pairs.")
        for name, value in self.settings.items():
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise self.fault(
                    f"has a setting that is no number, {name!r}. Put it inside the function."
                )
        self.weight_at(0)

    @property
    def is_used(self) -> bool:
        return callable(self.weight) or self.weight != 0

    def weight_at(self, done: int) -> float:
        """For the update that follows `done` updates."""
        try:
            weight = float(self.weight(done) if callable(self.weight) else self.weight)
        except Exception as error:  # The user's schedule may raise anything.
            raise self.fault(
                f"has no weight for update {done + 1} ({first_line(error)}). Give a number, or a "
                "function from the count of updates to a number."
            ) from error
        if not math.isfinite(weight):
            raise self.fault(f"has the weight {weight} in update {done + 1}. Keep it finite.")
        return weight

    def fault(self, message: str) -> UserError:
        return UserError(f"The term {self.name!r} {message}")
