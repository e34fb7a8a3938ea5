"""What goes wrong around a run. Each fault gives one message, and loses nothing.

Damaged caches and checkpoints, and two runs on one folder, are in tests/training/test_run.py.
"""

import contextlib
import http.server
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import types

import huggingface_hub
import pytest

from catto_jax.cli.main import main
from catto_jax.experiments.table.models import model_source
from catto_jax.models.adapters import Base
from catto_jax.models.hub import open_files
from catto_jax.training import loop

import tiny


@contextlib.contextmanager
def room_for(size):
    """The system refuses to write more of any file, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_at_each_stage_of_a_run(catto, run_flags, tmp_path):
    flags, run = run_flags | {"save_steps": 2}, run_flags["output_dir"]
    catto("train", **flags | {"output_dir": tmp_path / "unbroken"})
    with room_for(5000):
        assert "Could not write in" in catto.refusal("train", **flags)
    catto("train", **flags | {"max_steps": 2})
    with room_for(20_000):
        assert "Could not write a checkpoint" in catto.refusal("train", **flags)
    assert catto("train", **flags)["step"] == 4 and "Resuming after update 2" in catto.log
    assert tiny.logged(run) == tiny.logged(tmp_path / "unbroken")

    assert len({path.stat().st_mode for path in (run / "model").iterdir()}) == 1
    whole = (run / "model/model.safetensors").read_bytes()
    with room_for(20_000):
        assert "free space" in catto.refusal("train", **flags, export_dtype="bfloat16")
    assert (run / "model/model.safetensors").read_bytes() == whole
    assert not list(run.glob(".*partial"))


def test_a_full_disk_leaves_the_earlier_output(catto, file, tmp_path):
    calibrator = {"format_version": 1, "method": "temperature", "params": {"temperature": 2}}
    flags = {
        "calibrator": file([calibrator], "c.json"),
        "output": file([{"earlier": 1}], "o.jsonl"),
    }
    flags["predictions"] = file([{"logits": [0, n]} for n in range(100)])
    with room_for(1000):
        assert "free space" in catto.refusal("apply", **flags)
    assert tiny.read_jsonl(flags["output"]) == [{"earlier": 1}]
    assert not list(tmp_path.glob(".*partial"))


@pytest.mark.parametrize("flag", ["output_dir", "cache_dir"])
def test_a_folder_that_cannot_be_written(catto, run_flags, flag):
    place = run_flags["train_data"] / "inside"  # Permissions would not stop root.
    assert str(run_flags["train_data"]) in catto.refusal("train", **run_flags | {flag: place})
    assert not (run_flags["output_dir"] / "metrics.jsonl").exists()


def test_ctrl_c_saves_the_update_in_hand(catto, run_flags, monkeypatch, capsys, request):
    update = loop.Logs.update
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(self, line):
        if line["step"] == 3:
            os.kill(os.getpid(), signal.SIGINT)
        update(self, line)

    monkeypatch.setattr(loop.Logs, "update", interrupted)
    assert main(["train", *tiny.flags(**run_flags)]) == 130
    assert "Stopped by Ctrl-C, with update 3 saved" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert catto("train", **run_flags)["step"] == 4 and "Resuming after update 3" in catto.log


class GatedHub(http.server.BaseHTTPRequestHandler):
    """As the Hub does, it lists a gated model's files for anyone, and refuses to give them."""

    def do_GET(self):
        if not self.path.startswith("/api/"):
            return self.do_HEAD()
        listing = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        about = {"id": "org/model", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(json.dumps(listing if "/tree/" in self.path else about).encode())

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(("answers", "words"), [(True, "is gated"), (False, "and the network")])
def test_a_gated_model_and_no_network(catto, run_flags, monkeypatch, tmp_path, answers, words):
    hub = http.server.HTTPServer(("127.0.0.1", 0), GatedHub)
    download, address = huggingface_hub.snapshot_download, f"http://127.0.0.1:{hub.server_port}"
    ours = {"endpoint": address, "cache_dir": tmp_path / "hub", "token": False}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k | ours)
    )
    with hub:
        threading.Thread(target=hub.serve_forever if answers else hub.server_close).start()
        try:
            message = catto.refusal("train", **run_flags | {"model": "org/model"})
        finally:
            if answers:
                hub.shutdown()
    assert words in message and not run_flags["output_dir"].exists()


def test_a_disk_too_small_for_the_model_is_told_before_the_download(
    catto, run_flags, monkeypatch, tmp_path
):
    snapshot, asked = tmp_path / "commit", []
    shutil.copytree(run_flags["model"], snapshot, ignore=shutil.ignore_patterns("*.safetensors"))

    def hub(repository, allow_patterns, dry_run=False, **_):
        if dry_run:
            return [types.SimpleNamespace(file_size=10**15, will_download=True)]
        asked.extend(allow_patterns)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    message = catto.refusal("train", **run_flags | {"model": "org/model"})
    assert "needs 1000000.0 GB" in message and "hf://org/model" in message
    assert asked and "model.safetensors" not in asked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "more"),
    [(20_000, {}), (12_000, {"lora_rank": 1, "max_steps": 40})],
    ids=["in a checkpoint", "in the logs"],
)
def test_a_full_disk_is_one_line_of_the_real_process(run_flags, room, more):
    limited = (
        f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({room}, {room}));"
        "from catto_jax.cli.main import main; raise SystemExit(main())"
    )
    command = [sys.executable, "-c", limited, "train", *tiny.flags(**run_flags | more)]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(run_flags["output_dir"].with_name("c"))}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    *progress, message = done.stderr.splitlines()
    assert done.returncode == 1 and message.startswith("catto: Could not write")
    assert "(File too large)" in message
    assert len([line for line in progress if not line.startswith("Update ")]) == 2, progress


def test_writes_that_a_failed_checkpoint_never_started_print_nothing():
    script = (
        "from catto_jax.cli import process; process.hide_repeated_errors()\n"
        "async def write_fragment(): ...\n"
        "write_fragment()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_truncated_checkpoint_is_described_in_words(catto, run_flags):
    catto("train", **run_flags | {"max_steps": 2})
    for path in (run_flags["output_dir"] / "checkpoints/2/weights").rglob("d/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    message = catto.refusal("train", **run_flags)
    assert "checkpoints/2 cannot be read" in message and "<" not in message


def test_a_model_read_in_parts_keeps_its_name_on_the_hub(run_flags, monkeypatch, tmp_path):
    snapshot = shutil.copytree(run_flags["model"], tmp_path / "commit")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    assert Base.of(open_files("hf://org/model@v1"))[:2] == ("org/model", "commit")
    with model_source("hf://org/model", tmp_path) as source:
        assert source == "hf://org/model"
