"""The trained model beside its reference on some training pairs, and the temperature between."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float

from catto_jax.data.packing import Batch, Example
from catto_jax.inference.batching import device_batches
from catto_jax.inference.forward import in_groups, require_finite, target_states
from catto_jax.models.decoder import Decoder, Weights
from catto_jax.models.spec import ModelSpec
from catto_jax.reports import drift
from catto_jax.reports.columns import AGREED
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import Job
from catto_jax.training.reference import kept_stats
from catto_jax.training.settings import TrainSettings
from catto_jax.training.trainer import Trainer
from catto_jax.training.unpacking import packed_sides

_PAIRS = 128  # The first that the run trained on, which it remembers least.
_HOTTEST = 100.0
_FIRST_STEP, _TOLERANCE = 0.2, 2e-3  # Of the temperature's logarithm.


class Probe(NamedTuple):
    step: int
    figures: dict[str, float]  # As in a line of the log, and before the temperature.
    temperature: float | None  # None unless `match_confidence` asked for one.


def temperature_of(probe: Probe | None) -> float:
    return probe.temperature if probe and probe.temperature else 1.0


def stored_probe(folder: RunFolder, settings: TrainSettings) -> Probe | None:
    """That of a run with this length, which has a temperature if these settings ask for one."""
    stored = files.read_json(folder.probe) if folder.probe.exists() else {}
    wanted = settings.max_steps, settings.match_confidence
    if (stored.get("step"), bool(stored.get("temperature"))) != wanted:
        return None
    return Probe(*(stored[name] for name in Probe._fields))


def shared_probe(folder: RunFolder, settings: TrainSettings) -> Probe | None:
    """`stored_probe`, as the first process finds it."""
    found = hosts.on_leader(lambda: stored_probe(folder, settings))
    return Probe(*found) if found else None


def lacks_temperature(folder: RunFolder, settings: TrainSettings) -> bool:
    """Whether a run that is to end with one has not fitted it yet."""
    return settings.match_confidence and not stored_probe(folder, settings)


def final_probe(job: Job, trainer: Trainer) -> Probe | None:
    """Once the updates are made. There is none if their log shows all that is wanted."""
    settings, folder = job.settings, job.folder
    last_stage = job.schedule.locate(settings.max_steps)[0]
    if job.schedule.objectives[last_stage].reads_reference and not settings.match_confidence:
        return None
    if folder and (stored := shared_probe(folder, settings)):
        return stored
    probe = _measure(job, trainer)
    if folder:
        record = {"format_version": 1, **probe._asdict()}
        hosts.on_leader(lambda: files.write_json(folder.probe, record))
    return probe


def _measure(job: Job, trainer: Trainer) -> Probe:
    settings, order = job.settings, job.feed.order
    updates = map(order.batch, range(1, min(settings.max_steps, order.steps_to_see_all) + 1))
    # To describe the drift should cost no more than an update. A temperature needs more pairs.
    count = min(_PAIRS, len(order.examples) if settings.match_confidence else settings.batch_size)
    first = itertools.islice(itertools.chain.from_iterable(updates), count)
    pairs = packed_sides(list(first), job.schedule.reads_rejected)
    trainer.reference.fill(job.spec, pairs, trainer.trunk)
    reference = trainer.reference.values(pairs)
    at = _at_temperature(trainer, packed_sides(pairs, with_rejected=False))
    figures = at(1.0) | drift.of_reference(drift.token_figures(drift.chosen(pairs, reference)))
    if job.schedule.reads_rejected:
        figures[AGREED] = drift.agreed_share(pairs, reference)
    if not settings.match_confidence:
        return Probe(settings.max_steps, figures, None)
    temperature = _root(lambda t: at(t)["confidence"] - figures["ref_confidence"])
    return Probe(settings.max_steps, figures, temperature)


def _at_temperature(
    trainer: Trainer, chosen: Sequence[Example]
) -> Callable[[float], dict[str, float]]:
    """The layers run once, and only the head for each temperature."""
    (spec, weights), passes = trainer.current, []
    for group, shape in in_groups(spec, chosen, "confidence"):
        for batch in device_batches(spec, group, shape):
            states = target_states(spec, weights, trainer.trunk(batch))
            passes.append((states.block_until_ready(), batch))
    is_target = np.stack([hosts.to_numpy(batch.owners) >= 0 for _, batch in passes])

    @functools.cache
    def figures(temperature: float) -> dict[str, float]:
        found = [hosts.to_numpy(_scaled(spec, weights, *each, temperature)) for each in passes]
        return drift.token_figures(require_finite(found).swapaxes(0, 1)[:, is_target])

    return figures


@functools.partial(jax.jit, static_argnums=0)
def _scaled(
    spec: ModelSpec, weights: Weights, hidden: Array, batch: Batch, temperature: float
) -> Float[Array, "stats rows targets"]:
    return kept_stats(Decoder(spec).bind(weights).stats(hidden / temperature, None, batch))


def _root(excess: Callable[[float], float]) -> float:
    """The temperature that leaves no excess of confidence. It never sharpens a model."""
    if excess(1.0) <= 0:
        return 1.0
    low, high = 0.0, _FIRST_STEP
    while excess(math.exp(high)) > 0:
        if (low := high) >= math.log(_HOTTEST):
            raise UserError(
                f"No temperature up to {_HOTTEST:g} makes the model as unsure as its reference. "
                "Leave out `match_confidence` to finish the run without one."
            )
        high *= 2
    return math.exp(
        scipy.optimize.brentq(lambda x: excess(math.exp(x)), low, high, xtol=_TOLERANCE)
    )
