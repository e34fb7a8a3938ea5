"""TPU slices and GPU clusters, by name."""

import math
import os
import re
from typing import NamedTuple

from catto_jax.runtime.errors import UserError

GIB = 2**30
GPUS_A_NODE = 8

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")
_NODES = ("1x1", "1x2", "1x4", *(f"{nodes}x{GPUS_A_NODE}" for nodes in range(1, 129)))


class Tpu(NamedTuple):
    prefix: str  # In libtpu's names.
    grids: tuple[str, ...]
    cores: int  # Of a chip. A slice's name counts these.
    gib: float  # Of a device's memory, what the compiler may use.
    devices: int = 1  # That JAX makes of a chip.


class Gpu(NamedTuple):
    description: str
    capability: int
    multiprocessors: int
    lanes: int  # Of float32 arithmetic, in each multiprocessor.
    shared_kib: int  # Of each multiprocessor.
    cache_mib: int
    ghz: float
    bandwidth_gb: int
    gib: float
    grids: tuple[str, ...] = _NODES
    cores: int = 1
    devices: int = 1


_KINDS: dict[str, Tpu | Gpu] = {
    "v4": Tpu("v4", _CUBES, 2, 30.75),
    "v5e": Tpu("v5e", _FLAT, 1, 15.75),
    "v5p": Tpu("v5", _CUBES, 2, 95.0),
    "v6e": Tpu("v6e", _FLAT, 1, 31.25),
    "tpu7x": Tpu("tpu7x", _CUBES, 2, 94.75, devices=2),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 164, 40, 1.41, 2039, 79.25),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 8, 108, 64, 164, 40, 1.41, 1555, 39.39),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 228, 50, 1.98, 3352, 79.1),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 228, 50, 1.98, 4800, 139.8),
}
_OTHER_NAMES = {"v5litepod": "v5e", "v7x": "tpu7x", "a100-80gb": "a100"}


class Topology(NamedTuple):
    kind_name: str
    grid: tuple[int, ...]  # A slice's chips along each axis; or nodes, and the GPUs of each.

    @property
    def kind(self) -> Tpu | Gpu:
        return _KINDS[self.kind_name]

    @property
    def name(self) -> str:
        return f"{self.kind_name}-{self.chips * self.kind.cores}"

    @property
    def chips(self) -> int:
        return math.prod(self.grid)

    @property
    def device_bytes(self) -> float:
        """JAX takes only a share of a GPU's memory."""
        if isinstance(self.kind, Tpu):
            return self.kind.gib * GIB
        share = os.getenv("XLA_CLIENT_MEM_FRACTION") or os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION")
        return self.kind.gib * GIB * float(share or 0.75)

    def larger(self) -> list["Topology"]:
        """Those of its kind with more chips, and a power of two of them, from the smallest."""
        family = _family(self.kind_name)
        return [each for each in family if each.chips > self.chips and each.chips.bit_count() == 1]


def find_topology(name: str) -> Topology:
    kind, _, count = re.sub(r"\s", "", name).lower().rpartition("-")
    if (kind := _OTHER_NAMES.get(kind, kind)) not in _KINDS:
        raise UserError(
            f"`topology={name!r}`: name one of {', '.join(_KINDS)} and its count, as v5e-256 or "
            "h100-8."
        )
    known = {each.name: each for each in _family(kind)}
    if f"{kind}-{count}" not in known:
        first = f"{', '.join(list(known)[:5])}, and so on in nodes of {GPUS_A_NODE} up to 1024"
        choices = first if isinstance(_KINDS[kind], Gpu) else ", ".join(known)
        raise UserError(f"`topology={name!r}` is not known. Choose from {choices}.")
    return known[f"{kind}-{count}"]


def _family(kind: str) -> list[Topology]:
    return [Topology(kind, tuple(map(int, grid.split("x")))) for grid in _KINDS[kind].grids]
