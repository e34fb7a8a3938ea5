"""`--report_to=wandb`, with a stand-in for the package and with the real one, offline."""

import contextlib
import importlib.machinery
import importlib.util
import json
import socket
import struct
import sys
import types
from unittest import mock

import pytest

import tiny

KEY = "5ec7e7" + "0" * 34


@pytest.fixture
def stand_in(monkeypatch):
    module = types.ModuleType("wandb")
    module.__spec__ = importlib.machinery.ModuleSpec("wandb", None)
    module.Error, module.Settings = ConnectionError, dict
    module.init = mock.Mock(return_value=mock.Mock(project="first", entity="team"))
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_a_resumed_run_keeps_its_id_and_sends_each_update_once(catto, run_flags, stand_in, file):
    flags = run_flags | {"eval_data": file(tiny.questions(6), "q.jsonl")}
    catto("train", **flags | {"max_steps": 1})
    assert not stand_in.init.called
    for steps in (2, 4):
        catto("train", **flags | {"max_steps": steps}, report_to="wandb")
    first, second = (call.kwargs for call in stand_in.init.call_args_list)
    assert second["id"] == first["id"] and second["resume"] == "allow"
    assert (second["project"], second["entity"]) == ("first", "team")
    run = stand_in.init.return_value
    sent = [call.args[0] for call in run.log.call_args_list]
    losses = [(x["update"], x["train/loss"]) for x in sent if "train/loss" in x]
    assert losses == list(enumerate(tiny.logged(run_flags["output_dir"]), 1))
    assert [x["update"] for x in sent if "eval/q/ece" in x] == [0, 1, 2, 4]
    assert run.finish.call_args_list == [mock.call(exit_code=0)] * 2


def test_only_the_leading_process_logs(run_flags, stand_in, monkeypatch):
    from catto_jax.training.job import Job
    from catto_jax.training.logs import Logs
    from catto_jax.training.settings import TrainSettings

    monkeypatch.setattr("catto_jax.runtime.hosts.is_leader", lambda: False)
    with contextlib.ExitStack() as held:
        logs = Logs(Job(TrainSettings(**run_flags, report_to="wandb")), 0, {}, held)
        logs.evaluation(0, {"q": {"ece": 0.1}})
    assert not stand_in.init.called


def test_a_refused_login_is_one_message(catto, run_flags, stand_in):
    stand_in.init.side_effect = stand_in.Error("No API key configured.")
    assert "wandb login" in catto.refusal("train", **run_flags, report_to="wandb")


def test_a_missing_package_is_named_before_any_work(catto, run_flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "[wandb] extra" in catto.refusal("train", **run_flags, report_to="wandb")
    for flags in (
        {"report_to": "wandb", "grid": "seed=0,1"},
        {"grid": "report_to=wandb,tensorboard"},
    ):
        assert "[wandb] extra" in catto.refusal("sweep", **run_flags | flags)
    assert not run_flags["output_dir"].exists()


def records(path):
    """Those of an offline run's file: a header, then LevelDB's blocks of record pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        at += room if (room := -at % 2**15) < 7 else 0
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """W&B's core is a compiled child process, which the network guard cannot watch."""
    if not importlib.util.find_spec("wandb"):
        pytest.skip("wandb is not installed")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("this needs a machine with only loopback: see docs/development.md")
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true", "API_KEY": KEY}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    sys.modules["wandb"].teardown()


@pytest.mark.slow
def test_the_real_package_offline(catto, run_flags, offline, tmp_path):
    catto("sweep", **run_flags | {"max_steps": 2}, grid="seed=0,1", report_to="wandb")
    first, other = (run_flags["output_dir"] / f"seed={seed}" for seed in (0, 1))
    catto("train", flagfile=first / "flags.cfg", max_steps=4)

    def logged(run):
        found = [
            each for path in sorted(run.glob("wandb/offline-*/*.wandb")) for each in records(path)
        ]
        ids = {each.run.run_id for each in found if each.HasField("run")}
        items = [item for each in found for item in each.history.item]
        return ids, [
            json.loads(x.value_json) for x in items if "train/loss" in (x.key, *x.nested_key)
        ]

    (ids, losses), (other_ids, _) = logged(first), logged(other)
    assert ids == {json.loads((first / "wandb.json").read_text())["id"]} != other_ids
    assert losses == pytest.approx(tiny.logged(first)) and len(losses) == 4
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in written if KEY.encode() in path.read_bytes()]
