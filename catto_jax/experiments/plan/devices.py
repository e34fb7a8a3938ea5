"""Devices that can be compiled for but not run on."""

import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from catto_jax.experiments.plan.topologies import GIB, Gpu, Topology, Tpu
from catto_jax.runtime.errors import UserError

_MOST_SIMULATED = 2048
_CUDA_PLUGINS = ("jax_cuda12_plugin", "jax_cuda13_plugin")


def compile_only(wanted: Topology, num_slices: int) -> list[Any]:
    """No accelerator is opened, and no cloud is asked. Without libtpu, CPUs stand for TPUs."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    if isinstance(kind := wanted.kind, Gpu):
        if num_slices > 1:
            raise UserError("`num_slices` is for TPUs. Count all the GPUs in `topology`.")
        return _gpus(wanted, kind)
    if importlib.util.find_spec("libtpu"):
        return _tpus(wanted, kind, num_slices)
    return _simulated(wanted.chips * kind.devices * num_slices)


def _gpus(wanted: Topology, kind: Gpu) -> list[Any]:
    if not any(map(importlib.util.find_spec, _CUDA_PLUGINS)):
        raise UserError(
            f"To plan for {wanted.name} takes JAX's CUDA plugin, but no GPU. Run `make plan "
            "ARGS='...'`, or pip install 'jax[cuda12]' (5 GB) in an environment of its own."
        )
    limits = {
        "core_count": kind.multiprocessors,
        "fpus_per_core": kind.lanes,
        "clock_rate_ghz": kind.ghz,
        "device_memory_size": int(kind.gib * GIB),
        "memory_bandwidth": kind.bandwidth_gb * 10**9,
        "l2_cache_size": kind.cache_mib * 2**20,
        "shared_memory_per_core": kind.shared_kib * 1024,
        "shared_memory_per_block_optin": (kind.shared_kib - 1) * 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 2**10,
        "threads_per_core_limit": 2**11,
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
        "cuda_compute_capability": f"{{major: {kind.capability}}}",
    }
    config = (  # XLA's GpuTargetConfigProto.
        f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in limits.items())}}} "
        f'platform_name: "CUDA" device_description_str: "{kind.description}" '
        "dnn_version_info {major: 9 minor: 8} runtime_version {major: 12 minor: 8}"
    )
    grid = "x".join(map(str, (1, *wanted.grid)))
    return topologies.get_topology_desc(
        platform="cuda", topology=grid, target_config=config
    ).devices


def _tpus(wanted: Topology, kind: Tpu, num_slices: int) -> list[Any]:
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=wanted.name.replace("v5e", "v5litepod"),
    )
    cubic = len(wanted.grid) == 3
    # Links wrap around in whole cubes of 64 chips, and along a flat slice's sides of 16.
    wrap = [wanted.chips >= 64] * 3 if cubic else [*(side == 16 for side in wanted.grid), False]
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{kind.prefix}:{'x'.join(map(str, wanted.grid))}",
        chip_config_name="megacore" if kind.cores > kind.devices else "default",
        chips_per_host_bounds=(2, 2, 1) if wanted.chips > 1 else (1, 1, 1),
        num_slices=num_slices,
        wrap=tuple(wrap),
    ).devices


def _simulated(count: int) -> list[Any]:
    if count > _MOST_SIMULATED:
        raise UserError(
            f"Without libtpu at most {_MOST_SIMULATED:,} devices are simulated, and these are "
            f"{count:,}. Plan for fewer slices: more of them along `data` need no more memory."
        )
    jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()
