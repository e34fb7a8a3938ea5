import importlib.util
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from catto_jax.experiments.plan import traffic
from catto_jax.experiments.plan.topologies import find_topology
from catto_jax.models import sharding
from catto_jax.models.decoder import Decoder
from catto_jax.models.hub import architecture_of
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
        ("Qwen/Qwen3-8B", 8_190_735_360),
        # As transformers counts them. Gemma 4 has a scalar in each layer besides.
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
        ("google/gemma-4-12B-it", 11_907_350_272 + 48),
        ("allenai/Olmo-3-7B-Instruct-SFT", 7_298_011_136),
    ],
)
def test_the_kept_sizes_give_the_published_counts(name, parameters):
    arch = architecture_of(name)
    assert Decoder(ModelSpec(arch, sharding.make_mesh("", arch))).parameters() == parameters


def test_a_token_uses_8_of_128_experts():
    arch = architecture_of("Qwen/Qwen3-30B-A3B")
    active = Decoder(ModelSpec(arch, sharding.make_mesh("", arch))).active_sizes()
    assert sum(active.values()) == 30_532_122_624 - 48 * 120 * 3 * 2048 * 768


def test_names_of_topologies():
    chips = {"V5litepod-16": 16, "v5p-64": 32, "v4-8": 4, "tpu7x-128": 64, " H100-24": 24}
    assert {name: find_topology(name).chips for name in chips} == chips
    assert find_topology("a100-40GB-16").grid == (2, 8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"topology": "v6e-12"}, "Choose from v6e-1, v6e-4"),
        ({"topology": "h100-12"}, "h100-8, h100-16, and so on in nodes of 8"),
        ({"topology": "b200-8"}, "name one of v4"),
        ({"topology": "h100"}, "and its count"),
        ({"topology": "h100-8", "num_slices": 2}, "Count all the GPUs"),
        ({"topology": "h100-8"}, "make plan"),
        ({"topology": "v5e-256", "num_slices": 9}, "at most 2,048 devices"),
    ],
)
def test_what_cannot_be_planned_is_refused_before_the_model_is_sought(
    catto, monkeypatch, flags, words
):
    for package in ("libtpu", "jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, package, None)
    assert words in catto.refusal("plan", model="no/such-model", **flags)


PROGRAM = """
%layer (p: f32[]) -> f32[] {
  %a = ((bf16[4,8]{1,0}, bf16[2]{0}), (bf16[16,8]{1,0}, bf16[8]{0})) all-gather-start(%x, %y), \
replica_groups=mesh['a'=2,'b'=4] {'b'}, dimensions={0}
  %b = f32[4,8]{1,0} reduce-scatter(%x), replica_groups=[2,4]<=[8], dimensions={0}, to_apply=%add
}

%chunk (p: f32[]) -> f32[] {
  %c = f32[10]{0} all-reduce(%x), replica_groups={{0,1},{2,3},{4,5},{6,7}}, to_apply=%add
}

ENTRY %main (p: f32[]) -> f32[] {
  %w = f32[] while(%t), condition=%c, body=%layer, backend_config={"known_trip_count":{"n":"3"}}
  %v = f32[] while(%t), condition=%c, body=%chunk
  %d = pred[80]{0} all-to-all(%x), replica_groups={}
}
"""


def test_the_bytes_sent_are_those_of_a_ring():
    gathered, scattered = (16 * 8 + 8) * 2 * 3 / 4, 16 * 8 * 4 * 3 / 4
    summed, exchanged = 2 * 40 / 2, 80 * 7 / 8
    assert traffic.bytes_sent(PROGRAM, 8, 5) == 3 * (gathered + scattered) + 5 * summed + exchanged


@pytest.mark.parametrize("sizes", [(2, 2, 1, 2), (1, 4, 1, 2), (1, 2, 4, 1)])
def test_tensor_never_crosses_slices(sizes):
    kind = {"platform": "cpu", "device_kind": "cpu"}
    devices = [types.SimpleNamespace(id=i, slice_index=i % 2, **kind) for i in range(8)]
    grid = sharding._arrange(dict(zip(sharding.MESH_AXES, sizes, strict=True)), devices, 2)
    assert grid.shape == sizes
    assert [device.slice_index for device in grid.flat] == [0] * 4 + [1] * 4
    with pytest.raises(UserError, match="multiple of the 2 slices"):
        sharding._arrange({"data": 1, "fsdp": 1, "expert": 1, "tensor": 8}, devices, 2)


def planned(**flags):
    command = [sys.executable, "-m", "catto_jax", "plan", *tiny.flags(**flags)]
    return json.loads(subprocess.check_output(command))


@pytest.mark.slow
def test_a_small_model_fits_two_slices(tmp_path):
    model = tiny.write_model(tmp_path / "m", "gemma2", head_dim=128)
    plan = planned(model=model, topology="v5e-4", num_slices=2, max_length=256, batch_size=10)
    is_real = bool(importlib.util.find_spec("libtpu"))
    wanted = {"mesh": "data=2,fsdp=4,tensor=1", "compiled_for": "tpu" if is_real else "cpu"}
    wanted |= {"fits": True, "passes": 2, "empty_rows": 6 / 16}  # A pair fills a row.
    assert wanted.items() <= plan.items()
    assert ("an estimate" in plan["advice"][0]) != is_real and "idle" in plan["advice"][-2]
    assert plan["gib_sent_per_chip"] > 2 * plan["gib_per_chip"]["gradients"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="no CUDA plugin")
def test_llama_3_8b_compiles_for_eight_h100s_with_little_scratch():
    config = Path(__file__).parents[2] / "configs" / "llama3_8b.cfg"
    plan = planned(flagfile=config, topology="h100-8", remat="always")
    assert plan["compiled_for"] == "gpu" and plan["fits"] and plan["gib_per_chip"]["scratch"] < 7
    # A pass gathers the layers' 6.98 billion weights 2.7 times in bfloat16, and scatters their
    # gradient in float32. The output matrix, of 0.53 billion, goes once each way.
    a_pass = (6.98 * (2.7 * 2 + 4) + 0.53 * 6) * 1e9 * 7 / 8 / 2**30
    assert plan["gib_sent_per_chip"] == pytest.approx(4 * a_pass, rel=0.02)


# Traces the update of each config at full size, and lowers it to Mosaic kernels and StableHLO.
LOWERING = """
import sys
import jax
from catto_jax.cli import flags
from catto_jax.cli.commands import COMMANDS
from catto_jax.data.packing import Shape
from catto_jax.models import hub, sharding
from catto_jax.models.spec import ModelSpec
from catto_jax.experiments.settings import PlanSettings
from catto_jax.experiments.plan import update
from catto_jax.training import step

ModelSpec.platform = "tpu"
for config in sys.argv[1:]:
    given, _ = flags.parse(COMMANDS["plan"], [f"--flagfile={config}", "--topology=v6e-16"])
    options = PlanSettings.of(given)
    arch = hub.architecture_of(options.model)
    mesh = sharding.make_mesh(options.mesh, arch)
    spec = ModelSpec(arch, mesh, "bfloat16", remat=True, attention="splash", max_length=1024)
    shape = Shape(sharding.shard_count(mesh, "rows"), options.row_length, options.row_length)
    arguments = update.abstract_arguments(spec, shape, {}, options)
    traced = step.compiled_gradients(spec).accumulate.trace(*arguments)
    print(traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call"))
"""


@pytest.mark.slow
def test_the_update_of_each_large_config_lowers_for_a_tpu():
    names = ("llama3_8b", "llama3_70b", "gemma2_9b", "gemma3_12b", "qwen3_30b_a3b")
    configs = [Path(__file__).parents[2] / "configs" / f"{name}.cfg" for name in names]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
    env["JAX_PLATFORMS"] = "cpu"
    output = subprocess.check_output([sys.executable, "-c", LOWERING, *configs], env=env)
    kernels = list(map(int, output.split()))
    assert len(kernels) == len(names) and min(kernels) >= 3  # The forward pass, dq, and dk with dv.
