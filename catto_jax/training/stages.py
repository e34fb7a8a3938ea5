"""A run's stages, and what changes from update to update: the rate and the terms' weights."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.tokens import Encoder
from catto_jax.options import TrainOptions
from catto_jax.options.training import AUTO_WARMUP
from catto_jax.training.objective import Objective
from catto_jax.training.probes import Program
from catto_jax.training.standard_terms import standard_terms
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import NO_INPUTS, StageInputs

Rate = Callable[[int], Any]  # From the number of updates made so far.

_WEIGHTS_LOOKED_AT = 1000  # Of a stage's updates, to describe it.
_LONGEST_WARMUP = 150  # Of one that follows from the run's length.


class Moment(NamedTuple):
    """A run just before one of a stage's updates."""

    step: int  # Of that update in the run, from 1.
    done: int  # The stage's updates before it.
    pairs: Sequence[Example]
    logps: Callable[[Sequence[Example], str], list[list[float]]]  # `response_logps` of the model.
    folder: Path | None  # The run's, if it has one.


class Stage:
    """Consecutive updates with the same terms. A method whose terms need more subclasses it."""

    example_inputs = NO_INPUTS  # Of the form that `inputs` gives.

    def __init__(self, name: str, terms: Sequence[Term], steps: int) -> None:
        self.name, self.terms, self.steps = name, terms, steps

    def check(self, records: Records) -> None:
        """Refuses training data that the stage cannot use."""

    def prepare(
        self, records: Records, pairs: Sequence[Example], encoder: Encoder, cache: Path | None
    ) -> None:
        """Called once the records are tokenised. `pairs` are those that are trained on."""

    def inputs(self, moment: Moment) -> StageInputs:
        return NO_INPUTS


class Schedule:
    """The stage that the flags describe, then any `later` ones. Each runs the rate's course anew.

    The user's `own` terms are added in every stage. `options.max_steps` counts all the updates.
    """

    def __init__(
        self,
        options: TrainOptions,
        own: Sequence[Term] = (),
        later: Sequence[Stage] = (),
        spare: Sequence[Program] = (),
        rate: Rate | None = None,
    ) -> None:
        self._options, self.own_terms, self._spare, self._rate = options, own, spare, rate
        steps = options.max_steps - sum(stage.steps for stage in later)
        ramp = functools.partial(
            _share, options.calibration_scheduler_type, options.calibration_warmup_steps, steps
        )
        fade = functools.partial(_share, options.dpo_scheduler_type, 0, steps)
        self.stages = [Stage("the run", standard_terms(options, ramp, fade), steps), *later]
        taken = {term.name for stage in self.stages for term in stage.terms if term.is_used}
        for term in own:
            if term.name in taken:
                raise term.fault("has the name of a built-in term of this run. Give it another.")

    @functools.cached_property
    def objectives(self) -> dict[Stage, Objective]:
        """Of the stages that have updates. Until the run's length is known, the first has some."""
        return {
            stage: Objective(
                [*stage.terms, *self.own_terms],
                self._options.beta,
                stage.example_inputs,
                self._spare if stage is self.stages[0] else (),
                self._options.margin_scale,
            )
            for stage in self.stages
            if stage.steps or not self._options.max_steps
        }

    @functools.cached_property
    def held_out_objective(self) -> Objective:
        """What held-out pairs are measured by: every term but those that need a stage's inputs."""
        stages = [stage for stage in self.objectives if stage.example_inputs is NO_INPUTS]
        terms = {term.name: term for stage in stages for term in stage.terms if term.is_used}
        return Objective([*terms.values(), *self.own_terms], self._options.beta)

    @property
    def reads_reference(self) -> bool:
        return any(objective.reads_reference for objective in self.objectives.values())

    @property
    def reads_rejected(self) -> bool:
        return any(objective.reads_rejected for objective in self.objectives.values())

    @property
    def warmup_steps(self) -> int:
        """Unless the options give it, every stage reaches the full rate within its first tenth."""
        if self._options.warmup_steps != AUTO_WARMUP:
            return self._options.warmup_steps
        return min([_LONGEST_WARMUP, *(stage.steps // 10 for stage in self.stages if stage.steps)])

    def locate(self, step: int) -> tuple[Stage, int]:
        """The stage of an update, and how many of that stage's updates come before it."""
        done = step - 1
        for stage in self.stages:
            if done < stage.steps:
                return stage, done
            done -= stage.steps
        raise IndexError(step)

    def learning_rate(self, step: int) -> float:
        if self._rate:
            return float(self._rate(step - 1))
        options, (stage, done) = self._options, self.locate(step)
        share = _share(options.lr_scheduler_type, self.warmup_steps, stage.steps, done)
        return float(options.learning_rate * share)

    def weights(self, step: int) -> dict[str, float]:
        """Of the terms that the update uses."""
        own = {term.name: term.weight_at(step - 1) for term in self.own_terms if term.is_used}
        return self.standard_weights(step) | own

    def standard_weights(self, step: int) -> dict[str, float]:
        terms = self.locate(step)[0].terms
        return {term.name: term.weight_at(step - 1) for term in terms if term.is_used}

    def with_options(self, options: TrainOptions) -> "Schedule":
        return Schedule(options, self.own_terms, self.stages[1:], rate=self._rate)

    def describe(self) -> str:
        """Each stage's terms, with their largest weights."""

        def of_term(name: str, weights: set[float]) -> str:
            kind = f" ({self._options.calibration})" if name.startswith("calibration_") else ""
            return f"{'up to ' if len(weights) > 1 else ''}{max(weights):g} × {name}{kind}"

        texts, first = [], 1
        for stage in self.objectives:
            steps = range(first, first + stage.steps, math.ceil(stage.steps / _WEIGHTS_LOOKED_AT))
            found = [self.weights(step) for step in steps]
            terms = (of_term(name, {each[name] for each in found}) for name in found[0])
            texts.append(" + ".join(terms) or "no loss")
            first += stage.steps
        return ", then ".join(texts)

    def warnings(self) -> list[str]:
        warmup = self.warmup_steps
        return [
            f"The warm-up ({warmup} updates) outlasts {stage.name} ({stage.steps}), so the "
            "learning rate never reaches --learning_rate. Leave out --warmup_steps in a new run."
            for stage in self.stages
            if 0 < stage.steps <= warmup
        ]


def _share(kind: str, warmup: int, steps: int, done: int) -> float:
    """As in transformers: with a warm-up, the first update's share is 0.

    Optax's schedules compute in float32, and a resumed run must repeat these numbers exactly.
    """
    if done < warmup:
        return done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    shares = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1.0,
    }
    return shares[kind]
