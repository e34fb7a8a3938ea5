"""How training scales: full rows, and memory against length. See docs/speed.md."""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np

from catto_jax.data.examples import usable_pairs
from catto_jax.data.order import Order
from catto_jax.data.packing import Shape, pack
from catto_jax.data.readers.sources import read_records
from catto_jax.experiments.plan.update import abstract_arguments
from catto_jax.experiments.settings import PlanSettings
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.language_model import LanguageModel
from catto_jax.store import NO_STORE
from catto_jax.training.step import compiled_gradients

MAX_LENGTH = 512


def row_fill(model: LanguageModel, data: Path, options: PlanSettings) -> dict[int, float]:
    """By batch size, the share of slots that hold a token, over one epoch."""
    records = read_records(str(data), options)
    pairs, _ = usable_pairs(str(data), records, model.encoder, MAX_LENGTH, NO_STORE, seed=0)

    def of_size(size: int) -> float:
        order = Order(pairs, size, seed=0)
        groups = [order.batch(step + 1) for step in range(order.steps_to_see_all)]
        shape = choose_shape(model.spec, groups)
        used = [
            np.where(batch.owners >= 0, batch.sources + 1, 0).max(axis=1)
            for group in groups
            for batch in pack(group, shape)
        ]
        return float(np.mean(used) / shape.slots)

    return {size: of_size(size) for size in (8, 64)}


def scratch_gb(model: LanguageModel, options: PlanSettings) -> dict[int, float]:
    """By row length, what the compiler sets aside for a pass, beside the weights and gradients."""

    def of_length(length: int) -> float:
        spec = dataclasses.replace(model.spec, max_length=length)
        arguments = abstract_arguments(spec, Shape(1, length, length), {}, options)
        program = compiled_gradients(spec).accumulate.lower(*arguments).compile()
        return program.memory_analysis().temp_size_in_bytes / 1e9

    return {length: of_length(length) for length in (512, 1024, 2048, 4096)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="chat pairs, as JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    options = PlanSettings(model=args.model, topology="none")
    model = LanguageModel(options).open()
    result = {"row_fill": row_fill(model, args.data, options)}
    result["scratch_gb"] = scratch_gb(model, options)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
