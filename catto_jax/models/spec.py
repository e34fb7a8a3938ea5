"""Everything that fixes how a model is computed. Equal specs share compiled code."""

import dataclasses

from jax.sharding import Mesh

from catto_jax.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    mesh: Mesh
    dtype: str = "float32"  # Of the operands of matrix products.
    lora_rank: int = 0
    lora_alpha: float = 0.0  # With no rank there is none.
    trunk_layers: int = 0  # The first layers, which have no adapters and are computed apart.
    remat: bool = False  # Keep only each layer's input for the backward pass.
    attention: str = "blocked"  # A module of `models.attention`.
    max_length: int = 0  # That no sequence passes, if it is known.
    stands_in: bool = False  # The mesh's CPUs stand for accelerators, whose tiles they take.

    def __post_init__(self) -> None:
        assert self.lora_alpha or not self.lora_rank, "Adapters with no alpha would do nothing."

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def attention_block(self) -> int:
        """Slots a side of an attention tile: a CPU's cache wants small ones."""
        return 64 if self.on_cpu and not self.stands_in else 512

    @property
    def head_chunk(self) -> int:
        """The most tokens of a row whose logits exist at one time."""
        return 128 if self.on_cpu and not self.stands_in else 1024
