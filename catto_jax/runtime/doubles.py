"""Double precision for the figures that get published."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def in_double_precision() -> Iterator[None]:
    """Within it JAX computes in float64, and on the CPU unless JAX_PLATFORMS leaves that out."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    device = jax.local_devices(backend="cpu" if has_cpu else None)[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield
