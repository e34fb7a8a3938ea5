"""Whether a run fits a TPU slice: the real update, compiled from the model's config alone."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from catto_jax.data.packing import Batch, Example, Shape
from catto_jax.models.attention.choice import with_attention
from catto_jax.models.decoder import Decoder
from catto_jax.models.hub import architecture_of
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import describe_mesh, make_mesh, shard_count, sharding_for
from catto_jax.models.slices import Slice, compile_only_devices, find_slice
from catto_jax.models.spec import ModelSpec
from catto_jax.options import PlanOptions, TrainOptions
from catto_jax.runtime.errors import UserError
from catto_jax.training.job import with_lora
from catto_jax.training.memory import bytes_on_a_device, needs_remat
from catto_jax.training.objective import Objective
from catto_jax.training.optimizers import AdamW, Settings
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.stages import Schedule
from catto_jax.training.step import compiled_gradients, compiled_optimizer, state_shapes
from catto_jax.training.unpacking import tabulate

_GIB = 2**30
_USED = re.compile(r"Used ([\d.]+)([KMGT]) of [\d.]+G hbm|hbm requirement >= ([\d.]+)([KMGT])")

_log = logging.getLogger(__name__)


def plan(options: PlanOptions) -> dict[str, Any]:
    """Of the run's first stage."""
    wanted, arch = find_slice(options.topology), architecture_of(options.model)
    mesh = make_mesh(options.mesh, arch, compile_only_devices(wanted, options.num_slices))
    limit = min(options.max_length, arch.context_length)
    dtype = "bfloat16" if options.dtype == "auto" else options.dtype
    base = with_attention(ModelSpec(arch, mesh, dtype, max_length=limit), options.attention)
    spec = with_lora(base, options)
    shape = _largest_shape(spec, options.row_length or 2 * limit)
    short = needs_remat(spec, shape, wanted.chip_bytes)
    spec = dataclasses.replace(
        spec, remat={"auto": short, "always": True}.get(options.remat, False)
    )

    objective = planned_objective(options)
    state = state_shapes(spec, AdamW())
    frozen = _as_stored(Decoder(base).shapes())
    is_another = not spec.lora_rank or options.reference_model not in ("", options.model)
    holds_reference = (
        objective.reads_reference and is_another and not options.precompute_ref_log_probs
    )
    trainable = bytes_on_a_device(state.weights)
    memory: dict[str, float] = {
        "weights": trainable + (bytes_on_a_device(frozen) if spec.lora_rank else 0),
        "gradients": trainable,
        "optimizer": 2 * trainable,
        "reference": bytes_on_a_device(frozen) if holds_reference else 0,
    }
    _log.info("Compiling the update for %s. This takes a few minutes.", wanted.name)
    scratch, kernel = _compile(spec, shape, frozen if spec.lora_rank else {}, options)
    total = sum(memory.values()) + scratch
    memory |= {"scratch": scratch, "total": total, "available": wanted.chip_bytes}
    fits = total <= wanted.chip_bytes and kernel is not None
    return {
        "topology": wanted.name,
        "chips": mesh.size,
        "mesh": describe_mesh(mesh),
        "parameters": sum(math.prod(like.shape) for like in frozen.values()),
        "row_length": shape.slots,
        "attention": kernel or spec.attention,
        "remat": spec.remat,
        "gib_per_chip": {name: size / _GIB for name, size in memory.items()},
        "fits": fits,
        "advice": [
            *([] if fits else _remedies(spec, shape, wanted, memory)),
            *_waste(shape, options),
        ],
    }


def planned_objective(options: TrainOptions) -> Objective:
    own = OwnTerms.read(options.terms).weighted(options.term_weights)
    return next(iter(Schedule(options, own.terms).objectives.values()))


def _largest_shape(spec: ModelSpec, slots: int) -> Shape:
    """Every slot predicts a response's token."""
    slots = math.ceil(slots / spec.attention_block) * spec.attention_block
    chunk = min(spec.head_chunk, slots)
    return Shape(shard_count(spec.mesh, "rows"), slots, math.ceil(slots / chunk) * chunk)


def _as_stored(shapes: dict[str, Any]) -> dict[str, Any]:
    """Frozen weights keep their files' type, which for published models is bfloat16."""
    return {path: like.update(dtype=jnp.bfloat16) for path, like in shapes.items()}


def abstract_arguments(
    spec: ModelSpec, shape: Shape, frozen: dict[str, Any], options: PlanOptions
) -> tuple[Any, ...]:
    """Those of `add_gradients`, as shapes and layouts."""

    def of_rows(width: int) -> jax.ShapeDtypeStruct:
        layout = sharding_for(spec.mesh, (shape.rows, width), ("rows", None))
        return jax.ShapeDtypeStruct((shape.rows, width), jnp.int32, sharding=layout)

    weights, objective = trainable_shapes(spec), planned_objective(options)
    batch = Batch(*map(of_rows, [shape.slots] * 3 + [shape.targets] * 3))
    if spec.trunk_layers:
        size = (shape.rows, shape.slots, spec.architecture.hidden_size)
        layout = sharding_for(spec.mesh, size, ("rows", None, None))
        batch = batch._replace(states=jax.ShapeDtypeStruct(size, jnp.float32, sharding=layout))
    token, count = np.zeros(1, np.int32), options.batch_size
    pairs = [Example(token, (token, token))] * count
    table = tabulate(pairs, shape, with_rejected=True, answer_tokens_only=False)
    coefficients = objective.coefficients(objective.weights_at(0))
    return objective.programs, weights, weights, frozen, batch, table, coefficients


def _compile(
    spec: ModelSpec, shape: Shape, frozen: dict[str, Any], options: PlanOptions
) -> tuple[float, str | None]:
    """The bytes needed beside the arguments; and the attention found, or None if memory ran out."""
    state, apply = state_shapes(spec, AdamW()), compiled_optimizer(spec, AdamW()).apply
    arguments = abstract_arguments(spec, shape, frozen, options)
    settings = Settings.of(options, options.learning_rate)
    held = bytes_on_a_device(arguments[1:4])
    try:
        programs: list[Any] = [compiled_gradients(spec).accumulate.lower(*arguments).compile()]
        held = 4 * bytes_on_a_device(state.weights)
        programs.append(apply.lower(state, state.weights, 0.0, settings).compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if not (used := _USED.search(str(error))):
            raise UserError(
                f"It does not fit: {str(error)[:300]} Lower --row_length, or name a larger slice."
            ) from None
        size, unit = filter(None, used.groups())
        return max(float(size) * 1024 ** (1 + "KMGT".index(unit)) - held, 0), None
    sizes = [program.memory_analysis() for program in programs]
    scratch = max(
        each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in sizes
    )
    code = sum(each.generated_code_size_in_bytes for each in sizes)
    return scratch + code, "splash" if "splash_mha" in programs[0].as_text() else "blocked"


def _remedies(
    spec: ModelSpec, shape: Shape, wanted: Slice, memory: dict[str, float]
) -> Iterator[str]:
    """The least drastic first."""
    state, room = memory["total"] - memory["scratch"], memory["available"]
    if spec.mesh.shape["data"] > 1:
        yield "Move --mesh's data to fsdp, which splits the weights where data copies them."
    if memory["reference"]:
        yield f"--precompute_ref_log_probs frees {memory['reference'] / _GIB:.1f} GiB a chip."
    if state < room:
        if not spec.remat:
            yield "--remat=always shrinks the scratch, for about a third more arithmetic."
        yield (
            f"Shrink the scratch with a --row_length below {shape.slots} (a pair can need twice "
            "--max_length), or with more tensor in --mesh."
        )
    if not spec.lora_rank:
        yield "--lora_rank=16 leaves a ninth of the weights', gradients' and optimiser's memory."
    enough = (
        each.name
        for each in wanted.family()
        if (state + memory["scratch"] / 2) * wanted.chips / each.chips + memory["scratch"] / 2
        < room
    )
    yield f"Try --topology={next(enough, 'v5p-1024')}."


def _waste(shape: Shape, options: PlanOptions) -> Iterator[str]:
    if shape.rows > options.batch_size:
        yield (
            f"Each pass has {shape.rows} rows for {options.batch_size} pairs, so chips will idle. "
            "Raise --batch_size, or tensor in --mesh."
        )
    if not options.row_length:
        yield f"Train with --row_length={shape.slots}, or longer rows than planned may be chosen."
