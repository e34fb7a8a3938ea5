"""Minimum Bayes risk. `costs[c, a]` is the loss of action `a` when the true class is `c`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

Beliefs = Float[Array, "*n classes"]
Costs = Float[Array, "classes actions"]


def expected_costs(*, beliefs: Beliefs, costs: Costs) -> Float[Array, "*n actions"]:
    return jnp.dot(beliefs, costs, precision="highest")


def mbr(*, beliefs: Beliefs, costs: Costs, where: Bool[Array, "*n actions"] | None = None) -> Array:
    """`argmin_a Σ_c beliefs[c] · costs[c, a]`, among the actions that `where` marks.

    Of actions that tie, the first. Beliefs counted from samples tie often, so a difference that
    rounding could have made is none.
    """
    risks = expected_costs(beliefs=beliefs, costs=costs)
    slack = 16 * jnp.finfo(risks.dtype).eps * expected_costs(beliefs=beliefs, costs=jnp.abs(costs))
    risks = risks if where is None else jnp.where(where, risks, jnp.inf)
    return jnp.argmax(risks - slack <= risks.min(axis=-1, keepdims=True), axis=-1)


def zero_one_costs(classes: int) -> Costs:
    """MBR then picks the mode. For one decision about each member of a set, it is Hamming's."""
    return 1 - jnp.eye(classes)


def l1_costs(classes: int) -> Costs:
    """MBR then picks the median."""
    levels = jnp.arange(classes, dtype=float)
    return jnp.abs(levels[:, None] - levels[None])


def l2_costs(classes: int) -> Costs:
    """MBR then picks the class nearest the mean."""
    return jnp.square(l1_costs(classes))


def abstention_costs(risk: float) -> Costs:
    """The classes are wrong and right; the actions abstain and answer. Answering pays above `risk`.

    A right answer gains 1, a wrong one loses `risk / (1 - risk)`, and abstaining does neither.
    """
    return jnp.array([[0, risk / (1 - risk)], [0, -1]], float)


def behavioural_alignment_score(
    *, confidence: Float[Array, "*n"], correct: Shaped[Array, "*n"]
) -> Float[Array, "*n"]:
    """BAS: the gain under `abstention_costs`, averaged over every risk from 0 to 1."""
    return confidence + jnp.where(correct, 0, jnp.log1p(-confidence))


def beliefs_from_counts(counts: Shaped[Array, "*n classes"], smoothing: float = 1.0) -> Beliefs:
    """Each class's share of the samples, with `smoothing` samples more, spread evenly."""
    smoothed = counts + smoothing / counts.shape[-1]
    return smoothed / smoothed.sum(axis=-1, keepdims=True)


def most_confident_of(probs: Float[Array, "*n classes"], k: int) -> Float[Array, "*n classes"]:
    """Confidence@k without the sampling: each class's chance to be the likeliest of `k` draws.

    Of classes that are equally likely, the first wins, as in an argmax.
    """
    order = jnp.argsort(-probs, axis=-1)
    ranked = jnp.take_along_axis(probs, order, axis=-1)
    at_most = jnp.flip(jnp.cumsum(jnp.flip(ranked, -1), axis=-1), -1)
    chances = at_most**k - (at_most - ranked) ** k
    return jnp.take_along_axis(chances, jnp.argsort(order, axis=-1), axis=-1)
