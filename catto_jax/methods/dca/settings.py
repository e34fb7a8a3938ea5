"""The settings of `dca`."""

from collections.abc import Mapping
from typing import Any, Self

from catto_jax.inference.settings import num_samples_setting
from catto_jax.methods.settings import MethodSettings
from catto_jax.runtime.settings import setting
from catto_jax.training.settings import TuningSettings

# What worked at 1.7B. The second part's rate would ruin a model that had no adapters.
_RECIPE: dict[str, Any] = {"temperature": 0.0, "batch_size": 8, "num_train_epochs": 10.0}
_RECIPE |= {"warmup_steps": 5, "format_steps": 16}
_ADAPTERS: dict[str, Any] = {"lora_rank": 16, "lora_alpha": 32.0, "lora_layers": 1}
_ADAPTERS |= {"learning_rate": 2e-3, "format_learning_rate": 1e-3}


class DcaSettings(MethodSettings, TuningSettings):
    num_samples: int = num_samples_setting(1)
    over_options: bool = setting(False, "Take C_i over the options, not the whole vocabulary.")
    align_to: str = setting(
        "internal",
        "The number to learn: C_i, or C_i after Platt scaling on the training answers.",
        one_of=("internal", "calibrated"),
    )
    loss: str = setting(
        "auto",
        "The paper's; or ours, a cross-entropy against numbers near the target. auto is ours, with "
        f"these defaults: {', '.join(f'`{k}={v}`' for k, v in (_RECIPE | _ADAPTERS).items())}.",
        one_of=("auto", "dpo", "soft_targets"),
    )
    target_spread: float = setting(
        15.0, "The soft targets' standard deviation, in points.", above=0
    )
    format_steps: int = setting(0, "Updates that first teach the answer's format.", at_least=0)
    format_learning_rate: float = setting(1e-4, "The rate of those updates.", above=0)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in keywords.items() if value is not None}
        if str(given.get("loss", "auto")).lower() != "auto":
            return super().of(keywords)
        if "beta" in given:  # Only DPO reads it.
            return super().of(given | {"loss": "dpo"})
        defaults = _RECIPE | (_ADAPTERS if given.get("lora_rank", 1) else {})
        if (defaults | given).get("lora_layers") and given.get("output_dir"):
            defaults["cache_states"] = True
        if given.get("num_samples", 1) != 1:  # Greedy samples would all be alike.
            del defaults["temperature"]
        settings = super().of(defaults | given | {"loss": "soft_targets"})
        object.__setattr__(settings, "_given", given)
        return settings

    def in_a_folder_of_dpo(self) -> Self:
        """There, `auto` is the loss that it was begun with."""
        given = vars(self).get("_given")
        return self if given is None else self.of(given | {"loss": "dpo"})
