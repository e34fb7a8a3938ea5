"""How fast an update was, and how much of the devices it used."""

from collections.abc import Sequence

from catto_jax.data.packing import Example, Shape
from catto_jax.models.decoder import Decoder, is_matrix
from catto_jax.models.spec import ModelSpec
from catto_jax.models.stacks import layers_of

# A chip's dense bfloat16 TFLOP/s as its maker gives them, by the start of JAX's name for it.
_PEAKS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "TPU7x": 1153,  # Half of a chip, which is one device.
    "NVIDIA A100": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}


class Meter:
    def __init__(self, spec: ModelSpec, shape: Shape, peak_tflops: float) -> None:
        arch, kind = spec.architecture, spec.mesh.devices.flat[0].device_kind
        known = (peak for name, peak in _PEAKS.items() if kind.startswith(name))
        self._peak = spec.mesh.size * (peak_tflops or next(known, 0))
        self._capacity, self._head = shape.rows * shape.slots, arch.vocab_size * arch.hidden_size
        self._per_weight = 4 if spec.lora_rank else 6  # Frozen weights get no gradient.
        self._layers = 0  # The weights above the trunk that a token is multiplied by.
        for path, size in Decoder(spec).active_sizes().items():
            if is_matrix(path):
                layers = layers_of(spec, path)
                self._layers += size // len(layers) * sum(i >= spec.trunk_layers for i in layers)

    def read(
        self, pairs: Sequence[Example], passes: int, slots: float, seconds: float, reference: bool
    ) -> dict[str, float | None]:
        """Only useful products count: not padding, recomputation, attention or a frozen trunk.

        Args:
            pairs: The update's.
            passes: The batches that they took.
            slots: How many slots of those held a token.
            seconds: The update's time.
            reference: Whether the reference model ran in it.
        """
        tokens, targets = sum(p.tokens for p in pairs), sum(p.targets for p in pairs)
        products = slots * self._layers + targets * self._head
        tflops = (self._per_weight + 2 * reference) * products / seconds / 1e12
        return {
            "tokens": tokens,
            "passes": passes,
            "padding": 1 - slots / (passes * self._capacity),
            "pairs_per_second": len(pairs) / seconds,
            "tokens_per_second": tokens / seconds,
            "tflops": tflops,
            "utilisation": tflops / self._peak if self._peak else None,
        }
