import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from catto_jax.experiments.plan import traffic

import tiny

# The device count is fixed when JAX starts, so these runs share one process of their own.
SCRIPT = """
import json, sys
from catto_jax.cli.main import main
print(json.dumps([main(argv) for argv in json.loads(sys.argv[1])]))
"""


def on_eight_devices(*runs, command="train"):
    commands = json.dumps([[command, *tiny.flags(**flags)] for flags in runs])
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, commands],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora_rank", "meshes"),
    [
        ("gemma2", 0, ["data=2,fsdp=2,tensor=2", "fsdp=8"]),
        ("gemma3", 4, ["fsdp=2,tensor=4"]),  # One key-value head, which cannot be split.
        ("qwen3_moe", 0, ["expert=4,fsdp=2", "data=2,expert=2,tensor=2"]),
    ],
)
def test_meshes_and_accumulation_give_the_same_run(
    catto, run_flags, model, family, lora_rank, meshes, tmp_path
):
    flags = run_flags | {"model": model(family), "lora_rank": lora_rank, "batch_size": 12}
    flags |= {"router_balance_weight": 0.1} if "moe" in family else {}
    flags["eval_data"] = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.questions(9))
    one, accumulated, moved = (tmp_path / name for name in ("one", "accumulated", "moved"))
    catto("train", **flags | {"output_dir": one, "row_length": 768})
    catto("train", **flags | {"output_dir": accumulated, "row_length": 64})
    assert set(tiny.logged(one, "passes")) == {1} and min(tiny.logged(accumulated, "passes")) > 3

    catto("train", **flags | {"output_dir": moved, "row_length": 64, "max_steps": 2})
    runs = [flags | {"output_dir": tmp_path / f"mesh{i}", "mesh": m} for i, m in enumerate(meshes)]
    runs.append(flags | {"output_dir": moved, "mesh": meshes[0]})
    codes, log = on_eight_devices(*runs)
    assert not any(codes) and "on 8 × cpu" in log and "Resuming after update 2" in log

    assert np.ptp(tiny.logged(one)) > 0.01
    for other in (accumulated, *(run["output_dir"] for run in runs)):
        assert tiny.logged(other) == pytest.approx(tiny.logged(one), abs=1e-4)
        ours, theirs = (load_file(run / "model" / "model.safetensors") for run in (one, other))
        assert max(np.abs(ours[name] - theirs[name]).mean() for name in ours) < 1e-5
        ours, theirs = (tiny.read_jsonl(run / "eval" / "held" / "4.jsonl") for run in (one, other))
        np.testing.assert_allclose(*([x["logits"] for x in run] for run in (ours, theirs)), 0, 1e-3)


def test_a_mesh_that_does_not_divide_the_model_is_refused(run_flags, model):
    runs = {"mesh": "tensor=8"}, {"mesh": "expert=8", "model": model("mixtral")}
    codes, log = on_eight_devices(*(run_flags | each for each in runs))
    assert codes == [1, 1] and "does not divide the model's number of attention heads (4)" in log
    assert "4 experts. On 8 devices it can be 1, 2, 4." in log
    assert not run_flags["output_dir"].exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "decoding"),
    [
        ("llama3", "data=2,fsdp=2,tensor=2", {"num_samples": 3}),
        ("llama3", "data=2,fsdp=2,tensor=2", {"num_beams": 2}),
        ("gemma4_experts", "fsdp=2,expert=2,tensor=2", {"num_samples": 3}),
    ],
)
def test_a_mesh_generates_what_one_device_does(
    catto, model, file, family, mesh, decoding, tmp_path
):
    rows = [{"prompt": pair["prompt"]} for pair in tiny.random_pairs(5)]
    flags = {"model": model(family), "data": file(rows), "dtype": "float32", "max_new_tokens": 6}
    one, many = (flags | decoding | {"output": tmp_path / name} for name in ("one", "many"))
    catto("generate", **one)
    assert on_eight_devices(many | {"mesh": mesh}, command="generate")[0] == [0]
    ours, theirs = (tiny.read_jsonl(each["output"]) for each in (many, one))
    assert [line["text"] for line in ours] == [line["text"] for line in theirs]


# A CPU's compiler goes on to widen every transfer to float32, so these read the program as the
# partitioner leaves it.
PARTITION = """
import sys
from catto_jax.data.packing import Shape
from catto_jax.experiments.plan import update
from catto_jax.models import hub, sharding
from catto_jax.models.spec import ModelSpec
from catto_jax.training.settings import TrainSettings
from catto_jax.training import step

arch = hub.architecture_of(sys.argv[1])
mesh = sharding.make_mesh(sys.argv[2], arch)
spec = ModelSpec(arch, mesh, "bfloat16")
shape = Shape(sharding.shard_count(mesh, "rows"), 64, 256)
arguments = update.abstract_arguments(spec, shape, {}, TrainSettings())
traced = step.compiled_gradients(spec).accumulate.trace(*arguments)
traced.lower(lowering_platforms=("cuda",)).compile()
"""
VOCABULARY = 4096


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tensor"), [("llama3", 1), ("qwen3", 2)])
def test_the_partitioned_update_sends_nothing_wasteful(tmp_path, family, tensor):
    model = tiny.write_model(tmp_path / "model", family, vocab_size=VOCABULARY)
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    env["JAX_COMPILATION_CACHE_DIR"] = ""
    env["XLA_FLAGS"] = f"--xla_dump_to={tmp_path} --xla_dump_hlo_pass_re=spmd-partitioning"
    command = [sys.executable, "-c", PARTITION, model, f"fsdp=-1,tensor={tensor}"]
    subprocess.check_call(command, env=env)
    (dump,) = tmp_path.glob("*accumulate*after_spmd-partitioning*")
    sent = list(traffic.transfers(dump.read_text(), 4))

    by_token = [each for each in sent if {VOCABULARY, VOCABULARY // tensor} & {*each.shape}]
    assert sorted((each.kind, each.dtype, each.loops) for each in by_token) == [
        ("all-gather", "bf16", ()),  # The output matrix,
        ("all-reduce", "f32", ()),  # and its gradient. Never logits.
    ]
    gathered_in_layers = [each for each in sent if each.kind == "all-gather" and each.loops]
    assert gathered_in_layers
    assert {(each.dtype, len(each.shape)) for each in gathered_in_layers} == {("bf16", 2)}
