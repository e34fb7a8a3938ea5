"""The settings of `dca`."""

from catto_jax.inference.settings import num_samples_setting
from catto_jax.methods.settings import MethodSettings
from catto_jax.runtime.settings import setting
from catto_jax.training.settings import TuningSettings


class DcaSettings(MethodSettings, TuningSettings):
    num_samples: int = num_samples_setting(1)
    over_options: bool = setting(False, "Take C_i over the options, not the whole vocabulary.")
    align_to: str = setting(
        "internal",
        "The number to learn: C_i, or C_i after Platt scaling on the training answers.",
        one_of=("internal", "calibrated"),
    )
    loss: str = setting(
        "dpo",
        "The paper's; or ours, a cross-entropy against numbers near the target.",
        one_of=("dpo", "soft_targets"),
    )
    target_spread: float = setting(
        15.0, "The soft targets' standard deviation, in points.", above=0
    )
    format_steps: int = setting(0, "Updates that first teach the answer's format.", at_least=0)
    format_learning_rate: float = setting(1e-4, "The rate of those updates.", above=0)
