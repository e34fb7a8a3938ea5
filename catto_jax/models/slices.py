"""TPU slices by name, as devices that can be compiled for but not run on."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from catto_jax.runtime.errors import UserError

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")


class _Generation(NamedTuple):
    prefix: str  # In libtpu's names.
    grids: tuple[str, ...]
    cores: int  # A slice's name counts these, not chips.
    gib: float  # Of a chip's memory, what the compiler may use.


_GENERATIONS = {
    "v4": _Generation("v4", _CUBES, 2, 30.75),
    "v5e": _Generation("v5e", _FLAT, 1, 15.75),
    "v5p": _Generation("v5", _CUBES, 2, 95.0),
    "v6e": _Generation("v6e", _FLAT, 1, 31.25),
}


class Slice(NamedTuple):
    generation: str
    grid: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * _GENERATIONS[self.generation].cores}"

    @property
    def chips(self) -> int:
        return math.prod(self.grid)

    @property
    def chip_bytes(self) -> float:
        return _GENERATIONS[self.generation].gib * 2**30

    def family(self) -> list["Slice"]:
        """Its generation's slices, from the smallest."""
        grids = _GENERATIONS[self.generation].grids
        return [Slice(self.generation, tuple(map(int, grid.split("x")))) for grid in grids]


def find_slice(name: str) -> Slice:
    name = re.sub("^v5litepod", "v5e", name.strip().lower())
    if (generation := name.partition("-")[0]) not in _GENERATIONS:
        raise UserError(
            f"--topology={name}: name a slice of {', '.join(_GENERATIONS)}, as v5e-256."
        )
    slices = {each.name: each for each in Slice(generation, ()).family()}
    if name not in slices:
        raise UserError(f"--topology={name} is not known. Choose from {', '.join(slices)}.")
    return slices[name]


def compile_only_devices(wanted: Slice, count: int) -> list[Any]:
    """The devices of `count` such slices. libtpu is told not to look for a cloud around it."""
    if not importlib.util.find_spec("libtpu"):
        raise UserError(
            "`catto plan` needs the TPU compiler, but no TPU. Run `make plan ARGS='...'`, or "
            "pip install 'jax[tpu]' in an environment of its own."
        )
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=wanted.name.replace("v5e", "v5litepod"),
        JAX_PLATFORMS="cpu",
    )
    jax.config.update("jax_platforms", "cpu")
    generation, cubic = _GENERATIONS[wanted.generation], len(wanted.grid) == 3
    # Links wrap around in whole cubes of 64 chips, and along a flat slice's sides of 16.
    wrap = [wanted.chips >= 64] * 3 if cubic else [*(side == 16 for side in wanted.grid), False]
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{generation.prefix}:{'x'.join(map(str, wanted.grid))}",
        chip_config_name="megacore" if cubic else "default",
        chips_per_host_bounds=(2, 2, 1) if wanted.chips > 1 else (1, 1, 1),
        num_slices=count,
        wrap=tuple(wrap),
    ).devices
