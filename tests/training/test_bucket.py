"""A run whose folder is in a bucket. A file system in memory stands in for Google's."""

import json
import os
import subprocess
import sys
import uuid

import pytest

from catto_jax.runtime import files
from catto_jax.training import checkpoints

import tiny


def test_a_run_resumes_and_exports_from_a_bucket(catto, run_flags, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "REMOTE", ("memory://",))
    local = checkpoints._for_orbax  # Orbax reaches buckets by its own means.
    monkeypatch.setattr(
        checkpoints,
        "_for_orbax",
        lambda path: local(tmp_path / "orbax" if files.is_remote(path) else path),
    )
    flags = run_flags | {"eval_data": tiny.write_jsonl(tmp_path / "q.jsonl", tiny.questions(3))}
    wanted = catto("train", **flags)

    name = f"memory://{uuid.uuid4().hex}/run"
    catto("train", **flags | {"output_dir": name, "max_steps": 2, "profile_steps": 1})
    result = catto("train", **flags | {"output_dir": name})
    assert "Resuming after update 2" in catto.log
    assert (result["eval"], result["model"]) == (wanted["eval"], f"{name}/model")

    run = files.shared_path(name)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    assert [line["loss"] for line in lines] == pytest.approx(tiny.logged(flags["output_dir"]))
    for pattern in ("cache/tokens/*", "cache/reference/*/*", "tensorboard/*", "profile/**/*.pb"):
        assert list(run.glob(pattern)), pattern
    assert f"--output_dir={name}\n" in (run / "flags.cfg").read_text()

    catto("export", run_dir=name, output=tmp_path / "exported")
    exported = (tmp_path / "exported" / "model.safetensors").read_bytes()
    assert exported == (run / "model" / "model.safetensors").read_bytes()
    assert "not a catto run" in catto.refusal("train", **flags | {"output_dir": f"{name}/model"})


def test_a_model_trains_from_a_bucket_and_is_never_on_the_disk(
    catto, run_flags, monkeypatch, tmp_path
):
    monkeypatch.setattr(files, "REMOTE", ("memory://",))
    catto("train", **run_flags | {"output_dir": tmp_path / "local"})
    name, copied, copy = f"memory://{uuid.uuid4().hex}/model", [], files.copy
    copy(run_flags["model"], files.shared_path(name))
    monkeypatch.setattr(files, "copy", lambda a, b: copied.append(a.name) or copy(a, b))
    catto("train", **run_flags | {"model": name, "max_steps": 2})
    assert "config.json" in copied and not [each for each in copied if "safetensors" in each]
    assert f"--model={name}\n" in (run_flags["output_dir"] / "flags.cfg").read_text()

    catto("train", **run_flags)  # It is the same model, wherever its files are.
    assert "Resuming after update 2" in catto.log
    assert tiny.logged(run_flags["output_dir"]) == tiny.logged(tmp_path / "local")

    weights = files.shared_path(name) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    flags = run_flags | {"model": name, "output_dir": tmp_path / "other"}
    assert "is damaged" in catto.refusal("train", **flags)
    assert "no config.json" in catto.refusal("train", **flags | {"model": f"{name}s"})


IN_RANGES = """
import sys
from pathlib import Path
import numpy as np
from catto_jax.inference.language_model import LanguageModel
from catto_jax.models import stored
from catto_jax.inference.settings import ModelSettings
from catto_jax.runtime import files

files.REMOTE, lengths, read = ("memory://",), [], stored._range
stored._range = lambda *where: lengths.append(where[2]) or read(*where)
files.copy(Path(sys.argv[1]), files.shared_path("memory://b/model"))
remote, local = (
    LanguageModel(ModelSettings(model=name, mesh="fsdp=2,tensor=2")).weights
    for name in ("memory://b/model", sys.argv[1])
)
for path, weight in local.items():
    assert remote[path].sharding.is_equivalent_to(weight.sharding, weight.ndim)
    np.testing.assert_array_equal(remote[path], weight)
print(sum(lengths))
"""


def test_each_byte_of_a_remote_model_is_read_for_one_device(model):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    read = subprocess.check_output([sys.executable, "-c", IN_RANGES, model()], env=env)
    assert int(read) == (model() / "model.safetensors").stat().st_size
