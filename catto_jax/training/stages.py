"""A run's stages, and what changes from update to update: the rate and the terms' weights."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.tokens import Encoder
from catto_jax.store import Store
from catto_jax.training.objective import Monitor, Objective
from catto_jax.training.programs import Program
from catto_jax.training.settings import AUTO_WARMUP, Rate, TuningSettings
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import NO_INPUTS, StageInputs

_WEIGHTS_LOOKED_AT = 1000  # Of a stage's updates, to describe it.
_LONGEST_WARMUP = 150  # Of one that follows from the run's length.


class StageContext(NamedTuple):
    """A run just before one of a stage's updates."""

    step: int  # Of that update in the run, from 1.
    done: int  # The stage's updates before it.
    pairs: Sequence[Example]
    logps: Callable[[Sequence[Example], str], list[list[float]]]  # `response_logps` of the model.
    folder: Path | None  # The run's, if it has one.


class Stage:
    """Consecutive updates with the same terms. A method whose terms need more subclasses it."""

    example_inputs = NO_INPUTS  # Of the form that `inputs` gives.
    identity: object = None  # What decides its `inputs`, beside the rows and the model.

    def __init__(self, name: str, terms: Sequence[Term], steps: int) -> None:
        self.name, self.terms, self.steps = name, terms, steps

    def check(self, records: Records) -> None:
        """Refuses training data that the stage cannot use."""

    def prepare(
        self, records: Records, pairs: Sequence[Example], encoder: Encoder, store: Store
    ) -> None:
        """Called once the records are tokenised. `pairs` are those that are trained on."""

    def inputs(self, context: StageContext) -> StageInputs:
        return NO_INPUTS


class Schedule:
    """Stages in a row, with the user's `own` terms added in each. Each runs the rate's course anew.

    `spare` programs are compiled into the first. A `rate` takes the place of the settings' course.
    """

    def __init__(
        self,
        settings: TuningSettings,
        stages: Sequence[Stage],
        own: Sequence[Term],
        monitor: Monitor,
        spare: Sequence[Program] = (),
        rate: Rate | None = None,
    ) -> None:
        self.stages, self.own_terms, self.monitor = stages, own, monitor
        self._settings, self._spare, self.rate = settings, spare, rate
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
                self.monitor,
                stage.example_inputs,
                self._spare if stage is self.stages[0] else (),
            )
            for stage in self.stages
            if stage.steps or not self._settings.max_steps
        }

    @functools.cached_property
    def held_out_objective(self) -> Objective:
        """What held-out pairs are measured by: every term but those that need a stage's inputs."""
        stages = [stage for stage in self.objectives if stage.example_inputs is NO_INPUTS]
        terms = {term.name: term for stage in stages for term in stage.terms if term.is_used}
        return Objective([*terms.values(), *self.own_terms], self.monitor)

    @property
    def reads_reference(self) -> bool:
        return any(objective.reads_reference for objective in self.objectives.values())

    @property
    def reads_rejected(self) -> bool:
        return any(objective.reads_rejected for objective in self.objectives.values())

    @property
    def reads_kl(self) -> bool:
        return any(objective.reads_kl for objective in self.objectives.values())

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(objective.columns for objective in self.objectives.values()))

    @property
    def warmup_steps(self) -> int:
        """Unless the settings give it, every stage reaches the full rate within its first tenth."""
        if self._settings.warmup_steps != AUTO_WARMUP:
            return self._settings.warmup_steps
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
        if self.rate:
            return float(self.rate(step - 1))
        settings, (stage, done) = self._settings, self.locate(step)
        share = share_after(settings.lr_scheduler_type, self.warmup_steps, stage.steps, done)
        return float(settings.learning_rate * share)

    def weights(self, step: int) -> dict[str, float]:
        """Of the terms that the update uses."""
        own = {term.name: term.weight_at(step - 1) for term in self.own_terms if term.is_used}
        return self.standard_weights(step) | own

    def standard_weights(self, step: int) -> dict[str, float]:
        terms = self.locate(step)[0].terms
        return {term.name: term.weight_at(step - 1) for term in terms if term.is_used}

    def describe(self) -> str:
        """Each stage's terms, with their largest weights."""

        def of_term(name: str, weights: set[float]) -> str:
            most = f"{'up to ' if len(weights) > 1 else ''}{max(weights):g}"
            return f"{most} × {self.monitor.label(name)}"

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
            "learning rate never reaches `learning_rate`. Leave out `warmup_steps` in a new run."
            for stage in self.stages
            if 0 < stage.steps <= warmup
        ]


def share_after(kind: str, warmup: int, steps: int, done: int) -> float:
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
