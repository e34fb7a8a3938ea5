"""Which term pulls where: the size and direction of each one's gradient."""

from collections.abc import Mapping
from typing import Protocol


class NormOfSum(Protocol):
    def __call__(self, weights: Mapping[str, float], *, anew: bool) -> float:
        """Adds the gradient of the terms so weighted to the sum so far, and gives its norm."""


def gradient_figures(
    norm_of_sum: NormOfSum, weights: Mapping[str, float], lead: str
) -> dict[str, float]:
    """The norm of each weighted term's gradient, and its cosine with the `lead` term's.

    A second gradient might not fit the devices, so the cosines come from norms alone: two vectors
    of length `n` whose sum has the length `s` have the cosine `s² / 2n² - 1`.
    """
    found, lead_norm = {}, 0.0
    for name in sorted(weights, key=lambda name: name != lead):
        found[f"grad_norms/{name}"] = norm = norm_of_sum({name: weights[name]}, anew=True)
        if name == lead:
            lead_norm = norm
        elif lead_norm and norm:
            both = norm_of_sum({lead: weights[lead] * norm / lead_norm}, anew=False)
            found[f"grad_cosines/{name}"] = min((both / norm) ** 2 / 2 - 1, 1.0)
    return found
