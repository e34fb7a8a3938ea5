"""Runs that release 0.1.0 left half made go on to the losses that it gave unbroken."""

import json
import shutil
from pathlib import Path

import pytest

import tiny

STORED = Path(__file__).parent / "half_made_0.1.0"
UNBROKEN = json.loads((STORED / "unbroken.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    tiny.write_stater(Path("model"))


@pytest.mark.slow
@pytest.mark.parametrize("name", UNBROKEN)
def test_a_half_made_run_resumes_to_the_releases_losses(catto, name):
    then = UNBROKEN[name]
    printed = catto(then["command"], **then["flags"])
    assert "Resuming after update" in catto.log
    for run, losses in then["losses"].items():
        assert tiny.logged(Path(name, run)) == pytest.approx(losses, abs=1e-4)
    assert then["printed"].keys() <= printed.keys()
    assert printed.get("pairs") == then["printed"].get("pairs")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("dca_in_format", {"format_steps": 5}),
        ("dca_in_format", {"format_learning_rate": 0.1}),
        ("dca_in_format", {"seed": 1}),
        ("dca_in_dpo", {"format_steps": 2}),
    ],
)
def test_the_releases_dca_folder_is_checked_before_anything_is_written(catto, name, change):
    def contents():
        return {p: p.read_bytes() for p in Path(name).rglob("[!.]*") if p.is_file()}

    before = contents()
    assert f"--{min(change)} was" in catto.refusal("dca", **UNBROKEN[name]["flags"] | change)
    assert contents() == before
