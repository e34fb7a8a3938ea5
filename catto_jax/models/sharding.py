"""The device mesh, and the one table that says where each array lives on it."""

import functools
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from catto_jax.models.architecture import Architecture
from catto_jax.runtime.errors import UserError

Axes = tuple[str | None, ...]

MESH_AXES = ("data", "fsdp", "expert", "tensor")

_WIDEST_POOL = 8  # By default. Each device along `expert` holds the tokens of all the others.

# Arrays name only these logical axes. A new layout changes this table and no layer.
TABLE: dict[str | None, tuple[str, ...]] = {
    "rows": ("data", "fsdp", "expert"),
    "embed": ("fsdp", "expert"),
    "experts": ("expert",),
    "expert_embed": ("fsdp",),  # The hidden size, in an expert's weights.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    None: (),
}


def shard_count(mesh: Mesh, axis: str | None) -> int:
    """Into how many parts the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in TABLE[axis])


def sharding_for(mesh: Mesh, shape: tuple[int, ...], axes: Axes) -> NamedSharding:
    """An array's layout. An axis that does not divide, such as one key-value head, is copied."""
    parts = [
        TABLE[axis] if axis and size % shard_count(mesh, axis) == 0 else None
        for size, axis in zip(shape, axes, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*parts))


def constrain(x: Array, mesh: Mesh, *axes: str | None) -> Array:
    """Tells the compiler the logical axes of an intermediate value."""
    return jax.lax.with_sharding_constraint(x, sharding_for(mesh, x.shape, axes))


def on_every_device(x: Any, mesh: Mesh) -> Array:
    """Of an array that all processes have. `device_put` would stop to compare theirs."""
    if isinstance(x, jax.Array):
        return x
    return jax.make_array_from_callback(x.shape, sharding_for(mesh, (), ()), x.__getitem__)


def in_stored_order(x: Array, mesh: Mesh, axes: Axes) -> Array:
    """Keeps a layer's weight, and its gradient, in the order of the stack that they belong to.

    A GPU gathers along an array's slowest axis. To get one, XLA would transpose whole stacks of
    weights and gradients in every pass, and hold both copies.
    """
    if mesh.size == 1 or mesh.devices.flat[0].platform != "gpu":
        return x
    keep = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(x.ndim))))
    parts = sharding_for(mesh, x.shape, axes).spec  # The compiler cannot split that constraint.
    return jax.shard_map(keep, mesh=mesh, in_specs=parts, out_specs=parts)(x)


def device_bytes() -> float:
    devices = jax.local_devices()
    if stats := devices[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / len(devices)


def make_mesh(
    text: str, architecture: Architecture, devices: Sequence[Any] = (), slices: int = 0
) -> Mesh:
    """The mesh that `mesh` describes, on these devices or all.

    If it is empty: as much `expert` and `fsdp` within a slice as suit, and `data` for the rest.
    `slices` is for devices that stand for others, and do not tell their own.
    """
    devices = devices or jax.devices()
    count, slices = len(devices), slices or _slices_of(devices)
    experts, width = architecture.experts, math.gcd(count // slices, architecture.hidden_size)
    pool = math.gcd(width, experts.total, _WIDEST_POOL) if experts else 1
    default = f"data={count // width},fsdp={width // pool}" + f",expert={pool}" * (pool > 1)
    sizes = _parse(text or default, count)
    if (needed := math.prod(sizes.values())) != count:
        raise UserError(
            f"`mesh={text!r}` needs {needed} device(s), but JAX sees {count}. "
            f"Make the sizes multiply to {count}, as in `mesh={default!r}`."
        )
    mesh = Mesh(_arrange(sizes, devices, slices), MESH_AXES, (AxisType.Auto,) * len(MESH_AXES))
    if experts and experts.total % sizes["expert"]:
        fitting = [n for n in range(1, count + 1) if experts.total % n == count % n == 0]
        raise UserError(
            f"`mesh={text!r}`: expert={sizes['expert']} does not divide the model's "
            f"{experts.total} experts. On {count} devices it can be {', '.join(map(str, fitting))}."
        )
    for axis, what, size in (
        ("embed", "hidden size", architecture.hidden_size),
        ("heads", "number of attention heads", architecture.heads),
        ("mlp", "MLP size", architecture.mlp_size),
        ("mlp", "size of an expert", experts.size if experts else 0),
    ):
        if size % shard_count(mesh, axis):
            split = "×".join(name for name in TABLE[axis] if sizes[name] > 1)
            raise UserError(
                f"`mesh={text!r}`: {split}={shard_count(mesh, axis)} does not divide the model's "
                f"{what} ({size}). Choose a size that does, as in `mesh={default!r}`."
            )
    return mesh


def describe_mesh(mesh: Mesh) -> str:
    """As `mesh` takes it."""
    shown = (each for each in mesh.shape.items() if each != ("expert", 1))
    return ",".join(f"{axis}={size}" for axis, size in shown)


def _slices_of(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})


def _arrange(sizes: dict[str, int], devices: Sequence[Any], slices: int) -> np.ndarray:
    """The slow network between slices carries `data` if it can, then `fsdp`, and no other."""
    data = math.gcd(sizes["data"], slices)
    across = (data, slices // data, 1, 1)
    if sizes["fsdp"] % across[1]:
        raise UserError(f"`mesh`: data × fsdp must be a multiple of the {slices} slices or nodes.")
    within = [size // parts for size, parts in zip(sizes.values(), across, strict=True)]
    if _slices_of(devices) == 1:
        whole = list(sizes.values())
        return mesh_utils.create_device_mesh(whole, devices, allow_split_physical_axes=True)
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def _parse(text: str, devices: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.lower().replace(" ", "").split(","):
        match = re.fullmatch(r"(\w+)=([1-9]\d*|-1)", part)
        if not match or match[1] not in MESH_AXES or match[1] in sizes or text.count("-") > 1:
            raise UserError(
                f"`mesh={text!r}`: cannot read {part!r}. Give each of {', '.join(MESH_AXES)} at "
                "most once, with a positive size, as in `mesh='fsdp=4,tensor=2'`."
            )
        sizes[match[1]] = int(match[2])
    rest = max(devices // abs(math.prod(sizes.values())), 1)
    return {axis: rest if sizes.get(axis) == -1 else sizes.get(axis, 1) for axis in MESH_AXES}
