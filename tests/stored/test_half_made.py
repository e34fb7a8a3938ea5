"""Runs that a release left half made go on to the losses that it gave unbroken."""

import json
import shutil
from pathlib import Path

import pytest

import tiny

UNBROKEN = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("half_made_*/unbroken.json"))
}


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Makes a copy of a release's files the current folder, and returns what it gave."""

    def enter(release):
        monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(release), tmp_path / "stored"))
        tiny.write_stater(Path("model"))
        return UNBROKEN[release]

    return enter


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [(r, n) for r in UNBROKEN for n in UNBROKEN[r]])
def test_a_half_made_run_resumes_to_the_releases_losses(catto, copy_of, release, name):
    """Those of 0.2.0 leave the warm-up and the cross-entropy's mean to that release's defaults."""
    then = copy_of(release)[name]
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
def test_the_releases_dca_folder_is_checked_before_anything_is_written(
    catto, copy_of, name, change
):
    flags = copy_of("half_made_0.1.0")[name]["flags"]

    def contents():
        return {p: p.read_bytes() for p in Path(name).rglob("[!.]*") if p.is_file()}

    before = contents()
    assert f"--{min(change)} was" in catto.refusal("dca", **flags | change)
    assert contents() == before
