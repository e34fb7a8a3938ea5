"""The real update, compiled from shapes alone."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from catto_jax.data.packing import Batch, Example, Shape
from catto_jax.experiments.plan.traffic import bytes_sent
from catto_jax.models.decoder import Decoder, output_path, trunk_width
from catto_jax.models.head import ReferenceHead
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import shard_count, sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.memory import bytes_on_a_device
from catto_jax.training.objective import Objective
from catto_jax.training.optimizers import AdamW, StepValues
from catto_jax.training.settings import TrainSettings
from catto_jax.training.step import compiled_gradients, compiled_optimizer, state_shapes
from catto_jax.training.unpacking import tabulate

_USED = re.compile(r"Used ([\d.]+)([KMGT]) of [\d.]+G hbm|hbm requirement >= ([\d.]+)([KMGT])")


def planned_objective(settings: TrainSettings) -> Objective:
    return next(iter(schedule_of(settings).objectives.values()))


def states_of(spec: ModelSpec, tokens: int, width: int = 0) -> jax.ShapeDtypeStruct:
    """Hidden states, for so many tokens of each row."""
    size = (shard_count(spec.mesh, "rows"), tokens, width or spec.architecture.hidden_size)
    layout = sharding_for(spec.mesh, size, ("rows", None, None))
    return jax.ShapeDtypeStruct(size, jnp.float32, sharding=layout)


def abstract_arguments(
    spec: ModelSpec, shape: Shape, frozen: dict[str, Any], settings: TrainSettings
) -> tuple[Any, ...]:
    """Those of `add_gradients`, as shapes and layouts."""

    def of_rows(width: int) -> jax.ShapeDtypeStruct:
        layout = sharding_for(spec.mesh, (shape.rows, width), ("rows", None))
        return jax.ShapeDtypeStruct((shape.rows, width), jnp.int32, sharding=layout)

    weights, objective = trainable_shapes(spec), planned_objective(settings)
    batch = Batch(*map(of_rows, [shape.slots] * 3 + [shape.targets] * 3))
    if spec.trunk_layers:
        batch = batch._replace(states=states_of(spec, shape.slots, trunk_width(spec)))
    if objective.reads_kl:
        like = Decoder(spec).shapes()[output_path(spec)].update(dtype=jnp.bfloat16)
        head = ReferenceHead(states_of(spec, shape.targets), like, spec.architecture.logit_cap)
        batch = batch._replace(reference=head)
    token, numbers = np.zeros(1, np.int32), tuple((name, 0.0) for name in objective.columns)
    pairs = [Example(token, (token, token), numbers=numbers)] * settings.batch_size
    table = tabulate(pairs, shape, with_rejected=True, answer_tokens_only=False)
    coefficients = objective.coefficients(objective.weights_at(0))
    return objective.programs, weights, weights, frozen, batch, table, coefficients


def needs(
    spec: ModelSpec, shape: Shape, frozen: dict[str, Any], settings: TrainSettings
) -> tuple[float, float | None]:
    """A device's bytes of scratch, and those sent in a pass: None if memory ran out first."""
    state, apply = state_shapes(spec, AdamW()), compiled_optimizer(spec, AdamW()).apply
    arguments = abstract_arguments(spec, shape, frozen, settings)
    values = StepValues.of(settings, settings.learning_rate)
    held = bytes_on_a_device(arguments[1:4])
    traced = compiled_gradients(spec).accumulate.trace(*arguments)
    lowered = traced.lower(lowering_platforms=("tpu",) if spec.stands_in else None)
    try:
        programs: list[Any] = [lowered.compile()]
        held = 4 * bytes_on_a_device(state.weights)
        programs.append(apply.lower(state, state.weights, 0.0, values).compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        if not (used := _USED.search(str(error))):
            raise UserError(
                f"It does not fit: {str(error)[:300]} Lower `row_length`, or name more chips."
            ) from None
        size, unit = filter(None, used.groups())
        return max(float(size) * 1024 ** (1 + "KMGT".index(unit)) - held, 0), None
    sizes = [program.memory_analysis() for program in programs]
    scratch = max(
        each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes
        for each in sizes
    )
    code = sum(each.generated_code_size_in_bytes for each in sizes)
    chunks = max(shape.targets // spec.head_chunk, 1)
    return scratch + code, bytes_sent(programs[0].as_text(), spec.mesh.size, chunks)
