"""From settings to the stages and terms of a run."""

import functools
from collections.abc import Sequence

from catto_jax.training.builtin.monitor import PreferenceMonitor
from catto_jax.training.builtin.rcft import RcftStage
from catto_jax.training.builtin.terms import standard_terms
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.programs import Program
from catto_jax.training.settings import Rate, TrainSettings
from catto_jax.training.stages import Schedule, Stage, share_after


def schedule_of(
    settings: TrainSettings, spare: Sequence[Program] = (), rate: Rate | None = None
) -> Schedule:
    later = [*settings.stages]
    if steps := settings.rcft_steps:
        later.append(
            RcftStage(steps, settings.rcft_weight, settings.rcft_rounds, settings.sft_smoothing)
        )
    steps = settings.max_steps - sum(stage.steps for stage in later)
    ramp = functools.partial(
        share_after, settings.calibration_scheduler_type, settings.calibration_warmup_steps, steps
    )
    fade = functools.partial(share_after, settings.dpo_scheduler_type, 0, steps)
    stages = [Stage("the run", standard_terms(settings, ramp, fade), steps), *later]
    own, monitor = OwnTerms.of(settings).terms, PreferenceMonitor(settings)
    return Schedule(settings, stages, own, monitor, spare, rate)
