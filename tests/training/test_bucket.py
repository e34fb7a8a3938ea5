"""A run whose folder is in a bucket. A file system in memory stands in for Google's."""

import json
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
