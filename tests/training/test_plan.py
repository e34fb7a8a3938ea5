import importlib.util
import json
import math
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from catto_jax.models import sharding
from catto_jax.models.decoder import Decoder
from catto_jax.models.hub import architecture_of
from catto_jax.models.slices import find_slice
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError

import tiny


@pytest.mark.parametrize(
    ("name", "parameters"),
    [  # As the Hub counts them; for Gemma 3, the text model alone.
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8_030_261_248),
        ("meta-llama/Meta-Llama-3-70B-Instruct", 70_553_706_496),
        ("google/gemma-2-9b-it", 9_241_705_984),
        ("google/gemma-3-12b-it", 11_766_034_176),
    ],
)
def test_the_kept_sizes_give_the_published_counts(name, parameters):
    arch = architecture_of(name)
    shapes = Decoder(ModelSpec(arch, sharding.make_mesh("", arch))).shapes()
    assert sum(math.prod(like.shape) for like in shapes.values()) == parameters


def test_names_of_slices():
    assert [find_slice(name).chips for name in ("V5litepod-16", "v5p-64", "v4-8")] == [16, 32, 4]
    with pytest.raises(UserError, match="Choose from v6e-1, v6e-4"):
        find_slice("v6e-12")


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 4, 2)])
def test_tensor_never_crosses_slices(sizes):
    kind = {"platform": "cpu", "device_kind": "cpu"}
    devices = [types.SimpleNamespace(id=i, slice_index=i % 2, **kind) for i in range(8)]
    grid = sharding._arrange(dict(zip(sharding.MESH_AXES, sizes, strict=True)), devices, 2)
    assert grid.shape == sizes
    assert [device.slice_index for device in grid.flat] == [0] * 4 + [1] * 4
    with pytest.raises(UserError, match="multiple of the 2 slices"):
        sharding._arrange({"data": 1, "fsdp": 1, "tensor": 8}, devices, 2)


def test_without_the_compiler_it_says_how_to_get_it(catto, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert "make plan" in catto.refusal("plan", model=model(), topology="v5e-4")


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
def test_a_small_model_fits_two_slices(tmp_path):
    model = tiny.write_model(tmp_path / "m", "gemma2", head_dim=128)
    flags = tiny.flags(model=model, topology="v5e-4", num_slices=2, max_length=256)
    output = subprocess.check_output([sys.executable, "-m", "catto_jax", "plan", *flags])
    wanted = {"mesh": "data=2,fsdp=4,tensor=1", "attention": "splash", "fits": True}
    assert wanted.items() <= json.loads(output).items()


# Traces the update of each config at full size, and lowers it to Mosaic kernels and StableHLO.
LOWERING = """
import sys
import jax
from catto_jax.options import flagfile
from catto_jax.data.packing import Shape
from catto_jax.models import hub, sharding
from catto_jax.models.spec import ModelSpec
from catto_jax.options import PlanOptions
from catto_jax.training import plan, step

ModelSpec.platform = "tpu"
for config in sys.argv[1:]:
    options = flagfile.parse(PlanOptions, [f"--flagfile={config}", "--topology=v6e-16"])
    arch = hub.architecture_of(options.model)
    mesh = sharding.make_mesh(options.mesh, arch)
    spec = ModelSpec(arch, mesh, "bfloat16", remat=True, attention="splash", max_length=1024)
    shape = Shape(sharding.shard_count(mesh, "rows"), options.row_length, options.row_length)
    arguments = plan.abstract_arguments(spec, shape, {}, options)
    traced = step.compiled_gradients(spec).accumulate.trace(*arguments)
    print(traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call"))
"""


@pytest.mark.slow
def test_the_update_of_each_large_config_lowers_for_a_tpu():
    names = ("llama3_8b", "llama3_70b", "gemma2_9b", "gemma3_12b")
    configs = [Path(__file__).parents[2] / "configs" / f"{name}.cfg" for name in names]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
    env["JAX_PLATFORMS"] = "cpu"
    output = subprocess.check_output([sys.executable, "-c", LOWERING, *configs], env=env)
    kernels = list(map(int, output.split()))
    assert len(kernels) == 4 and min(kernels) >= 3  # The forward pass, dq, and dk with dv.
