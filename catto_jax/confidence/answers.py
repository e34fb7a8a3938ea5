"""What an estimator is, and what it can read."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

PerAnswer = Float[Array, " answers"]
PerSample = Float[Array, "answers samples"]


class Answers:
    """Each attribute is computed only if an estimator reads it. Padding is 0.

    Attributes:
        token_logps: The log-probability of each of the answer's tokens.
        is_token: False on their padding.
        is_sample: False on the samples' padding.
        same: 1 where a sample gives the very same answer.
        similarities: How far each sample supports the answer, from 0 to 1.
        classes: Samples that support each other have one number.
        sample_logps: The log-probability of each sample's answer.
        verdict_logps: Those of No and of Yes, when the model is asked whether the answer is right.
    """

    token_logps: Float[Array, "answers tokens"]
    is_token: Bool[Array, "answers tokens"]
    is_sample: Bool[Array, "answers samples"]
    same: PerSample
    similarities: PerSample
    classes: Int[Array, "answers samples"]
    sample_logps: PerSample
    verdict_logps: Float[Array, "answers 2"]

    def __init__(self, read: Callable[[str], Array]) -> None:
        self._read = read

    def __getattr__(self, name: str) -> Array:
        if name not in Answers.__annotations__:
            raise AttributeError(
                f"answers have no {name!r}, but {', '.join(Answers.__annotations__)}"
            )
        return self._read(name)


def squashed(scores: Array) -> Array:
    """Between 0 and 1, in the same order. Its tails are long, so that large scores stay apart."""
    return 0.5 + jnp.arctan(scores) / jnp.pi


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A named function from `Answers` to a score for each, which may be any finite number.

    `as_confidence` must rise, and give values from 0 to 1. They stand until a calibrator is fitted.
    """

    name: str
    function: Callable[[Answers], PerAnswer]
    as_confidence: Callable[[PerAnswer], PerAnswer] = squashed

    def __str__(self) -> str:
        return self.name

    def reads(self) -> set[str]:
        """The attributes that it asks for, when it is tried on two answers."""
        names = set()

        def read(name: str) -> Array:
            names.add(name)
            kind = bool if name.startswith("is_") else int if name == "classes" else float
            return jnp.ones((2, 2), kind)

        if (shape := jnp.shape(self.function(Answers(read)))) != (2,):
            raise ValueError(f"it must give one score for each answer, and gave {shape} for two")
        return names
