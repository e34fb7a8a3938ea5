"""The speed and memory of training all weights, and the speed of sampling."""

import dataclasses
import resource
import sys
import time
from typing import Any

import jax
import numpy as np

from catto_jax.experiments.check.random_inputs import random_pairs, random_weights
from catto_jax.experiments.plan.update import planned_objective
from catto_jax.inference.batching import choose_shape, device_batches
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.sampler import Sampler
from catto_jax.models.decoder import Model
from catto_jax.models.sharding import device_bytes, on_every_device, shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import hosts
from catto_jax.training.memory import needs_remat
from catto_jax.training.optimizers import AdamW, StepValues
from catto_jax.training.settings import TrainSettings
from catto_jax.training.step import Update, UpdateInputs
from catto_jax.training.throughput import Meter
from catto_jax.training.unpacking import tabulate

_PAIRS_A_ROW, _PASSES, _TIMED = 4, 2, 3
_PROMPTS, _PROMPT_TOKENS, _SAMPLES, _NEW_TOKENS = 8, 64, 8, 32


def of_training(spec: ModelSpec, row_length: int, peak_tflops: float) -> dict[str, Any]:
    """The default objective on full rows, with no reference pass. The first update is not timed."""
    settings, rows = TrainSettings.of({}), shard_count(spec.mesh, "rows")
    length = max(min(row_length // _PAIRS_A_ROW, spec.architecture.context_length) // 3, 1)
    pairs = random_pairs(spec, rows * _PASSES * max(row_length // (3 * length), 1), [length] * 3)
    spec = dataclasses.replace(spec, max_length=2 * length)
    shape = choose_shape(spec, [pairs], max(row_length, 3))
    remat = hosts.anyone(needs_remat(spec, shape, device_bytes()))
    spec, objective = dataclasses.replace(spec, remat=remat), planned_objective(settings)
    table = tabulate(pairs, shape, with_rejected=True, answer_tokens_only=False)
    table = table._replace(reference=on_every_device(table.reference, spec.mesh))
    work = UpdateInputs(objective, {}, [(b, table) for b in device_batches(spec, pairs, shape)])
    update, values = Update(spec, AdamW()), StepValues.of(settings, settings.learning_rate)
    state, seconds = update.optimizer.start(random_weights(spec)), []
    for _ in range(1 + _TIMED):
        began = time.perf_counter()
        metrics = update.gradient(state.weights, work, objective.weights_at(0))
        state, metrics = jax.block_until_ready(update.apply(state, metrics, values))
        seconds.append(time.perf_counter() - began)
    slots, typical = float(metrics["slots"]), float(np.median(seconds[1:]))
    found = Meter(spec, shape, peak_tflops).read(pairs, len(work.passes), slots, typical, False)
    return {
        "row_length": shape.slots,
        "remat": remat,
        **{name: found[name] for name in ("tokens_per_second", "tflops", "utilisation")},
        "peak_gib": max(hosts.gather(_peak_bytes())) / 2**30,
    }


def of_sampling(spec: ModelSpec) -> dict[str, Any]:
    """New tokens a second, with the prompts' pass. The first of two runs compiles."""
    count = _PROMPTS * shard_count(spec.mesh, "rows")
    prompts = [pair.prompt for pair in random_pairs(spec, count, (_PROMPT_TOKENS,))]
    weights = {path: each.astype(spec.dtype) for path, each in random_weights(spec).items()}
    sampler = Sampler(Model(spec, weights), np.zeros(spec.architecture.vocab_size, bool))
    seeds = np.arange(2 * count, dtype=np.uint32).reshape(count, 2)
    for _ in range(2):
        began = time.perf_counter()
        list(sampler.run(prompts, seeds, [Decoding(_NEW_TOKENS, _SAMPLES, 1.0)]))
    rate = count * _SAMPLES * _NEW_TOKENS / (time.perf_counter() - began)
    return {"sequences": count * _SAMPLES, "tokens_per_second": rate}


def _peak_bytes() -> int:
    """Of the fullest local device so far; on a CPU, of the process."""
    if stats := [each for device in jax.local_devices() if (each := device.memory_stats())]:
        return max(each["peak_bytes_in_use"] for each in stats)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
