"""The objective: a tuple of terms, which is compiled, and their weights, which are not."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from catto_jax.training.pairs import Pairs, PerPair
from catto_jax.training.probes import Program, program_of
from catto_jax.training.standard_terms import simpo
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import NO_INPUTS, StageInputs

Metrics = dict[str, Float[Array, ""]]
Programs = tuple[Program, ...]

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


class Coefficients(NamedTuple):
    """The objective's numbers in one update. They are traced, so changing them compiles nothing."""

    used: tuple[bool, ...]  # One for each program.
    weights: tuple[float, ...]
    settings: tuple[Mapping[str, float], ...]
    beta: float  # Scales the logged rewards.
    reference_free: bool  # Whether a reward is SimPO's, and not DPO's.
    margin_scale: float  # Of the logged `z`.


class Objective:
    """The terms that a stage uses, and what they need.

    `spare` programs are compiled in but skipped, so that the runs of a sweep share their code.
    """

    def __init__(
        self,
        terms: Iterable[Term],
        beta: float,
        inputs: StageInputs = NO_INPUTS,
        spare: Iterable[Program] = (),
        margin_scale: float = 1.0,
    ) -> None:
        self._terms = {program_of(term, inputs): term for term in terms if term.is_used}
        self.terms = tuple(self._terms.values())
        # In one order whatever is spare, so that sums round alike.
        self.programs: Programs = tuple(
            sorted({*self._terms, *spare}, key=lambda each: (each.name, each.digest))
        )
        self.reads_reference = any(each.reads_reference for each in self._terms)
        self.rejected_readers = [each.name for each in self._terms if each.reads_rejected]
        self.reads_rejected = bool(self.rejected_readers)
        self._beta, self._reference_free = beta, any(t.function is simpo for t in self.terms)
        self._margin_scale = margin_scale

    def weights_at(self, done: int) -> dict[str, float]:
        return {term.name: term.weight_at(done) for term in self.terms}

    def coefficients(self, weights: Mapping[str, float]) -> Coefficients:
        """A term that `weights` does not name is skipped."""
        own = {program: program for program in self._terms if program.name in weights}
        return Coefficients(
            used=tuple(each in own for each in self.programs),
            weights=tuple(weights[each.name] if each in own else 0.0 for each in self.programs),
            settings=tuple(own.get(each, each).settings for each in self.programs),
            beta=float(self._beta),
            reference_free=self._reference_free,
            margin_scale=float(self._margin_scale),
        )

    def named(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Of `pair_metrics`' values, those that mean something in this run, as they are logged."""
        found = {
            f"{each.name}_loss": float(metrics["terms"][self.programs.index(each)])
            for each in self._terms
        }
        sides = [found.get(f"calibration_{side}_loss") for side in ("chosen", "rejected")]
        if sides != [None, None]:
            found["calibration_loss"] = sum(each or 0.0 for each in sides)
        names: list[str] = []
        if self.reads_rejected and (self.reads_reference or self._reference_free):
            names += _REWARDS
        names += ["logps/chosen", "logps/rejected"] if self.reads_rejected else ["logps/chosen"]
        return found | {name: float(metrics[name]) for name in names}


def pair_metrics(
    programs: Sequence[Program],
    coefficients: Coefficients,
    pairs: Pairs,
    present: Bool[Array, " pairs"],
) -> Metrics:
    """This batch's share of each logged mean, `loss` among them.

    Means run over all the update's pairs, also those that are packed in other batches. So the
    shares of an update's batches add up to the same means however the pairs were packed.
    """

    def share(values: PerPair) -> Float[Array, ""]:
        return jnp.where(present, values.astype(jnp.float32), 0).mean()

    def computed(program: Program, settings: Mapping[str, Any]) -> Float[Array, ""]:
        return share(program.function(pairs, **settings))

    terms = jnp.array(
        [
            jax.lax.cond(used, functools.partial(computed, each, settings), lambda: jnp.float32(0))
            for each, used, settings in zip(
                programs, coefficients.used, coefficients.settings, strict=True
            )
        ],
        jnp.float32,
    )
    chosen, rejected = (
        coefficients.beta
        * jnp.where(coefficients.reference_free, side.logp / side.length, side.logp - side.ref_logp)
        for side in (pairs.chosen, pairs.rejected)
    )
    rewards = (chosen, rejected, chosen - rejected, (1 + jnp.sign(chosen - rejected)) / 2)
    return {
        "loss": sum((w * terms[i] for i, w in enumerate(coefficients.weights)), jnp.float32(0)),
        "terms": terms,
        **{name: share(values) for name, values in zip(_REWARDS, rewards, strict=True)},
        "logps/chosen": share(pairs.chosen.logp),
        "logps/rejected": share(pairs.rejected.logp),
    }
