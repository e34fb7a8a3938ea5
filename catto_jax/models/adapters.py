"""LoRA's weights alone, as a folder that PEFT loads."""

import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from catto_jax.models import portable, stacks
from catto_jax.models.decoder import Weights
from catto_jax.models.families import FAMILIES
from catto_jax.models.hub import ModelFiles
from catto_jax.models.spec import ModelSpec
from catto_jax.models.weights import save_tensors
from catto_jax.runtime import files, hosts

_CONFIG = "adapter_config.json"


class Base(NamedTuple):
    """Where transformers finds the model that an adapter belongs to."""

    name: str
    revision: str | None  # The commit, if it is on the Hub: a later one may have other weights.
    is_multimodal: bool

    @classmethod
    def of(cls, source: ModelFiles) -> "Base":
        kind = files.read_json(source.folder / "config.json")["model_type"]
        is_multimodal = kind == FAMILIES[source.config.model_type].multimodal_type
        if not source.repository:
            place = source.name if "://" in source.name else str(source.folder.absolute())
            return cls(place, None, is_multimodal)
        return cls(source.repository, source.folder.name, is_multimodal)


def export(
    adapters: Weights,
    spec: ModelSpec,
    base: Base,
    description: Path,
    folder: Path,
    dtype: str,
    norm: Float[Array, " embed"] | None = None,
) -> None:
    """Copies the files in `description` too, but for those that would make it a whole model's.

    `norm` takes the place of the base model's last norm, to hold a temperature.
    """
    layers = list(range(spec.trunk_layers, spec.architecture.layers))
    stack = "model.language_model.layers" if base.is_multimodal else "model.layers"
    tensors, modules = {}, set()
    for path, stacked in adapters.items():
        module, _, side = path.partition(".")[2].partition(".lora_")
        modules.add(module)
        own = stacks.layers_of(spec, path)
        for layer, values in zip(own, hosts.to_numpy(stacked.astype(dtype)), strict=True):
            tensors[f"base_model.model.{stack}.{layer}.{module}.lora_{side.upper()}.weight"] = (
                values
            )

    targets: dict[str, Any] = {
        "target_modules": sorted(module.rpartition(".")[2] for module in modules),
        "layers_to_transform": layers if spec.trunk_layers else None,
    }
    if base.is_multimodal:  # The vision tower has projections of the same names.
        numbers, names = "|".join(map(str, layers)), "|".join(map(re.escape, sorted(modules)))
        targets = {"target_modules": rf"{re.escape(stack)}\.({numbers})\.({names})"}
    if norm is not None:
        targets["modules_to_save"] = [name := stack.removesuffix("layers") + "norm"]
        tensors[f"base_model.model.{name}.weight"] = hosts.to_numpy(norm.astype(dtype))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": spec.lora_rank,
        "lora_alpha": int(spec.lora_alpha) if spec.lora_alpha.is_integer() else spec.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    with files.staged(folder) as scratch:
        left_out = shutil.ignore_patterns("config.json", "generation_config.json")
        shutil.copytree(description, scratch, ignore=left_out)
        portable.rewrite_tokenizer(description, scratch)
        files.write_json(scratch / _CONFIG, config | targets)
        save_tensors(tensors, scratch / "adapter_model.safetensors", like=scratch / _CONFIG)
