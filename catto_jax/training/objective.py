"""The objective: a tuple of terms, which is compiled, and their weights, which are not."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from catto_jax.training.pairs import Pairs, PerPair
from catto_jax.training.programs import Program, program_of
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import NO_INPUTS, StageInputs

Metrics = dict[str, Float[Array, ""]]
Programs = tuple[Program, ...]


class Monitor(Protocol):
    """What a run logs beside the values of its terms, and what it makes of that log."""

    @property
    def lead(self) -> str:
        """The term with whose gradient those of the others are compared."""

    def figures(self, terms: Sequence[Term]) -> jax.tree_util.Partial:
        """From pairs, and the mask of their chosen answers' tokens, to each pair's figures."""

    def logged(self, objective: "Objective", means: Mapping[str, float]) -> dict[str, float]:
        """Of the means of the terms and of those figures, the ones that mean something here."""

    def held_out(self, objective: "Objective", means: Mapping[str, float]) -> dict[str, float]:
        """Likewise for a held-out set, whose reference values are always known."""

    def at_reference(self, figures: dict[str, Any]) -> dict[str, Any]:
        """As they are, but for rounding, while the model equals its reference."""

    def label(self, term: str) -> str: ...

    def warnings(self, history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """By kind of fault."""


class Coefficients(NamedTuple):
    """The objective's numbers in one update. They are traced, so changing them compiles nothing."""

    used: tuple[bool, ...]  # One for each program.
    weights: tuple[float, ...]
    settings: tuple[Mapping[str, float], ...]
    figures: jax.tree_util.Partial  # The monitor's, with its numbers.


class Objective:
    """The terms that a stage uses, and what they need.

    `spare` programs are compiled in but skipped, so that the runs of a sweep share their code.
    """

    def __init__(
        self,
        terms: Iterable[Term],
        monitor: Monitor,
        inputs: StageInputs = NO_INPUTS,
        spare: Iterable[Program] = (),
    ) -> None:
        by_program = {program_of(term, inputs): term for term in terms if term.is_used}
        self.terms, self.used = tuple(by_program.values()), tuple(by_program)
        self.columns = frozenset(name for each in self.used for name in each.columns)
        spare = (each for each in spare if self.columns.issuperset(each.columns))
        # In one order whatever is spare, so that sums round alike. Of two equal programs the set
        # keeps the first, which has this run's settings.
        self.programs: Programs = tuple(
            sorted({*self.used, *spare}, key=lambda each: (each.name, each.digest))
        )
        self.reads_reference = any(each.reads_reference for each in self.used)
        self.reads_kl = any("kl" in each.fields for each in self.used)
        self.rejected_readers = [each.name for each in self.used if each.reads_rejected]
        self.reads_rejected = bool(self.rejected_readers)
        self._monitor = monitor

    def weights_at(self, done: int) -> dict[str, float]:
        return {term.name: term.weight_at(done) for term in self.terms}

    def coefficients(self, weights: Mapping[str, float]) -> Coefficients:
        """A term that `weights` does not name is skipped."""
        own = {program for program in self.used if program.name in weights}
        return Coefficients(
            used=tuple(each in own for each in self.programs),
            weights=tuple(weights[each.name] if each in own else 0.0 for each in self.programs),
            settings=tuple(each.settings for each in self.programs),
            figures=self._monitor.figures(self.terms),
        )

    def named(self, metrics: Mapping[str, Any], held_out: bool = False) -> dict[str, float]:
        """Of `pair_metrics`' values, those that mean something in this run, as they are logged."""
        means = {
            f"{each.name}_loss": float(metrics["terms"][self.programs.index(each)])
            for each in self.used
        }
        figures = {name: float(value) for name, value in metrics.items() if not value.ndim}
        pick = self._monitor.held_out if held_out else self._monitor.logged
        return means | pick(self, figures | means)


def pair_metrics(
    programs: Sequence[Program],
    coefficients: Coefficients,
    pairs: Pairs,
    present: Bool[Array, " pairs"],
    answers: Int[Array, "pairs 2"],
) -> Metrics:
    """This batch's share of each logged mean, `loss` among them.

    Means run over all the update's pairs, also those that are packed in other batches. So the
    shares of an update's batches add up to the same means however the pairs were packed.
    `answers` is the span of each chosen response in which the two differ.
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
    place = jnp.arange(pairs.chosen.mask.shape[1])[None]
    in_answer = pairs.chosen.mask & (answers[:, :1] <= place) & (place < answers[:, 1:])
    return {
        "loss": sum((w * terms[i] for i, w in enumerate(coefficients.weights)), jnp.float32(0)),
        "terms": terms,
        **{name: share(values) for name, values in coefficients.figures(pairs, in_answer).items()},
    }
