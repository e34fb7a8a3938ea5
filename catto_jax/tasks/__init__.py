"""A task is a prompt, a map from a response to a latent class, and a loss."""

from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Sets, Task
from catto_jax.tasks.maps import letter_of, number_between, one_of

__all__ = [
    "AnswerOrAbstain",
    "Classification",
    "Sets",
    "Task",
    "letter_of",
    "number_between",
    "one_of",
]
