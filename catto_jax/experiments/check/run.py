"""The tests on a model's first layers, and then the measurements on all of it."""

import dataclasses
import logging
import math
from typing import Any

import jax
import transformers

from catto_jax.experiments.check import gaps, speed
from catto_jax.experiments.settings import CheckSettings
from catto_jax.inference.language_model import spec_on_devices
from catto_jax.models.architecture import Architecture, read_architecture
from catto_jax.models.decoder import Decoder
from catto_jax.models.hub import architecture_of
from catto_jax.models.sharding import describe_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stacks import stacks_of
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError, first_line

_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}
_TESTED_LAYERS, _TESTED_VOCABULARY = 2, 32768  # At most: the plain forms hold all their logits.

_log = logging.getLogger(__name__)


def check(settings: CheckSettings) -> dict[str, Any]:
    """Writes the result, and then raises if a test failed."""
    with hosts.sharing_errors():
        output = files.output_file(settings.output)
        arch = architecture_of(settings.model) if settings.model else _llama()
        spec = spec_on_devices(arch, settings)
    tests = _tests(_first_layers(spec))
    failed = [name for name, each in tests.items() if not each["passed"]]
    result: dict[str, Any] = {
        "output": str(output),
        "jax": jax.__version__,
        "device": spec.mesh.devices.flat[0].device_kind,
        "chips": spec.mesh.size,
        "mesh": describe_mesh(spec.mesh),
        "dtype": spec.dtype,
        "attention": spec.attention,
        "parameters": Decoder(spec).parameters(),
        "passed": not failed,
        "tests": tests,
    }

    def save() -> None:
        hosts.on_leader(lambda: files.write_json(output, {"format_version": 1} | result))

    save()  # Also if a measurement then runs out of memory.
    if failed:
        other = "`dtype='float32'`" if spec.attention == "blocked" else "`attention='blocked'`"
        raise UserError(
            f"These devices fail the test of {' and '.join(failed)}; {output} has the details. Do "
            f"not train with these settings. Try {other}."
        )
    _log.info("Timing updates.")
    row_length = settings.row_length or (512 if spec.on_cpu else 4096)
    result["training"] = speed.of_training(spec, row_length, settings.peak_tflops)
    _log.info("Timing samples.")
    result["sampling"] = speed.of_sampling(spec)
    save()
    return result


def _llama() -> Architecture:
    """Small enough to train on one CPU, or on one chip of 16 GiB."""
    width, heads = (512, 8) if jax.default_backend() == "cpu" else (2048, 16)
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=8,
        num_attention_heads=heads,
        num_key_value_heads=4,
        vocab_size=32768,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    return read_architecture(config, "The default model")


def _first_layers(spec: ModelSpec) -> ModelSpec:
    """With the first of each shape that has its own keys."""
    owners = (each.layers[0] for each in stacks_of(spec) if each.shape.lender is None)
    arch = spec.architecture
    arch = arch.of_layers(sorted({*range(arch.layers)[:_TESTED_LAYERS], *owners}))
    short = dataclasses.replace(arch, vocab_size=min(arch.vocab_size, _TESTED_VOCABULARY))
    return dataclasses.replace(spec, architecture=short)


def _tests(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    tests = {"attention": gaps.of_attention, "head": gaps.of_head, "update": gaps.of_update}
    tests |= {"sampling": gaps.of_sampling}
    tests |= {"experts": gaps.of_experts} if spec.architecture.experts else {}
    found: dict[str, dict[str, Any]] = {}
    for name, test in tests.items():
        _log.info("Testing: %s.", name)
        try:
            gap = test(spec)
            found[name] = {"passed": gap < _TOLERANCES[spec.dtype]}
            found[name] |= {"gap": gap} if math.isfinite(gap) else {"error": "not finite"}
        except Exception as error:  # Pallas, Triton and Mosaic share no base class.
            if hosts.means_lost(error):
                raise
            found[name] = {"passed": False, "error": first_line(error)[:300]}
    return found
