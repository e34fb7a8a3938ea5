"""A run's memory, traffic and rows on some accelerators, from the model's config alone."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax.data.packing import Example, Shape, assign_rows
from catto_jax.experiments.plan import update
from catto_jax.experiments.plan.devices import compile_only
from catto_jax.experiments.plan.topologies import GIB, Gpu, Topology, find_topology
from catto_jax.experiments.settings import PlanSettings
from catto_jax.models.attention.choice import with_attention
from catto_jax.models.decoder import Decoder
from catto_jax.models.hub import architecture_of
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import describe_mesh, make_mesh, shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.training.memory import bytes_on_a_device, needs_remat
from catto_jax.training.recipe import with_lora

_ESTIMATE = (
    "This is an estimate from a CPU's compiler, which takes more scratch than an accelerator's and "
    "sends about twice the bytes. For the TPU's own, run `make plan ARGS='...'`, or pip install "
    "'jax[tpu]' in an environment of its own."
)

_log = logging.getLogger(__name__)


def plan(settings: PlanSettings) -> dict[str, Any]:
    """Of the run's first stage."""
    wanted = find_topology(settings.topology)
    base = _base_spec(wanted, settings)
    spec = with_lora(base, settings)
    shape = _largest_shape(spec, settings.row_length or 2 * spec.max_length)
    remat = settings.remat == "always"
    if settings.remat == "auto":
        remat = needs_remat(spec, shape, wanted.device_bytes)
    spec = dataclasses.replace(spec, remat=remat)
    stored = {  # Frozen weights keep their files' type, which for published models is bfloat16.
        path: like.update(dtype=jnp.bfloat16) for path, like in Decoder(base).shapes().items()
    }
    passes, empty = _passes_and_empty_share(spec, shape, settings.batch_size)
    states = passes * bytes_on_a_device(update.states_of(spec, shape.targets))
    memory = _held(spec, bytes_on_a_device(stored), states, settings)
    _log.info("Compiling the update for %s. This can take minutes.", wanted.name)
    scratch, sent = update.needs(spec, shape, stored if spec.lora_rank else {}, settings)
    total = sum(memory.values()) + scratch
    memory |= {"scratch": scratch, "total": total, "available": wanted.device_bytes}
    fits = total <= wanted.device_bytes and sent is not None
    return {
        "topology": wanted.name,
        "compiled_for": spec.platform,
        "chips": spec.mesh.size,
        "mesh": describe_mesh(spec.mesh),
        "parameters": Decoder(base).parameters(),
        "active_parameters": sum(Decoder(base).active_sizes().values()),
        "row_length": shape.slots,
        "attention": spec.attention,
        "remat": spec.remat,
        "gib_per_chip": {name: size / GIB for name, size in memory.items()},
        "fits": fits,
        "passes": passes,
        "empty_rows": empty,
        "gib_sent_per_chip": sent and passes * sent / GIB,
        "advice": [
            *[_ESTIMATE] * spec.on_cpu,
            *([] if fits else _remedies(spec, shape, wanted, memory, settings)),
            *_waste(shape, passes, empty, settings),
        ],
    }


def _base_spec(wanted: Topology, settings: PlanSettings) -> ModelSpec:
    devices = compile_only(wanted, settings.num_slices)
    # Slices have a slower network between them. To JAX a GPU node is one.
    slices = wanted.grid[0] if isinstance(wanted.kind, Gpu) else settings.num_slices
    arch = architecture_of(str(settings.model))
    spec = ModelSpec(
        arch,
        make_mesh(settings.mesh, arch, devices, slices),
        "bfloat16" if settings.dtype == "auto" else settings.dtype,
        max_length=min(settings.max_length, arch.context_length),
        stands_in=devices[0].platform == "cpu",
    )
    return spec if spec.stands_in else with_attention(spec, settings.attention)


def _largest_shape(spec: ModelSpec, slots: int) -> Shape:
    """Every slot predicts a response's token."""
    slots = math.ceil(slots / spec.attention_block) * spec.attention_block
    chunk = min(spec.head_chunk, slots)
    return Shape(shard_count(spec.mesh, "rows"), slots, math.ceil(slots / chunk) * chunk)


def _held(spec: ModelSpec, stored: int, states: int, settings: PlanSettings) -> dict[str, float]:
    """What stays on a device between passes.

    `stored` is its share of the starting model, and `states` of an update's last hidden states.
    """
    trainable = bytes_on_a_device(trainable_shapes(spec))
    is_another = not spec.lora_rank or settings.reference_model not in ("", settings.model)
    objective = update.planned_objective(settings)
    is_cached = settings.precompute_ref_log_probs and not objective.reads_kl
    in_loop = objective.reads_reference and not is_cached
    return {
        "weights": trainable + stored * bool(spec.lora_rank),
        "gradients": trainable,
        "optimizer": 2 * trainable,
        "reference": stored * (in_loop and is_another) + states * objective.reads_kl,
    }


def _passes_and_empty_share(spec: ModelSpec, shape: Shape, batch_size: int) -> tuple[int, float]:
    """Of an update whose pairs are all as long as they may be."""
    length = min(spec.max_length, shape.slots // 2) - 1
    responses = (np.zeros(length, np.int32), np.ones(length, np.int32))
    pairs = [Example(np.zeros(1, np.int32), responses)] * batch_size
    used = len(assign_rows(pairs, shape, shared=0))
    passes = math.ceil(used / shape.rows)
    return passes, 1 - used / (passes * shape.rows)


def _remedies(
    spec: ModelSpec,
    shape: Shape,
    wanted: Topology,
    memory: dict[str, float],
    settings: PlanSettings,
) -> Iterator[str]:
    """The least drastic first."""
    state, room = memory["total"] - memory["scratch"], memory["available"]
    if isinstance(wanted.kind, Gpu) and memory["total"] <= 0.9 * wanted.kind.gib * GIB:
        yield "Set XLA_CLIENT_MEM_FRACTION=0.9: JAX takes only 75% of a GPU by default."
    if spec.mesh.shape["data"] > 1:
        yield "Move `mesh`'s data to fsdp, which splits the weights where data copies them."
    if memory["reference"] and not update.planned_objective(settings).reads_kl:
        yield f"`precompute_ref_log_probs` frees {memory['reference'] / GIB:.1f} GiB a chip."
    if state < room:
        if not spec.remat:
            yield "`remat='always'` shrinks the scratch, for about a third more arithmetic."
        yield (
            f"Shrink the scratch with a `row_length` below {shape.slots} (a pair can need twice "
            "`max_length`), or with more tensor in `mesh`."
        )
    if not spec.lora_rank:
        yield "`lora_rank=16` leaves a ninth of the weights', gradients' and optimiser's memory."
    enough = (
        each.name
        for each in wanted.larger()
        if (state + memory["scratch"] / 2) * wanted.chips / each.chips + memory["scratch"] / 2
        < room
    )
    yield f"Try `topology={next(enough, 'v5p-1024')}`."


def _waste(shape: Shape, passes: int, empty: float, settings: PlanSettings) -> Iterator[str]:
    if empty > 0.1:
        yield (
            f"An update has {passes * shape.rows} rows for {settings.batch_size} pairs, so chips "
            "will idle. Raise `batch_size`, or tensor in `mesh`."
        )
    if not settings.row_length:
        yield f"Train with `row_length={shape.slots}`, or longer rows than planned may be chosen."
