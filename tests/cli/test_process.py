"""What the command line sets up for its process, and how it joins others."""

import os
import socket
import sys

import jax
import pytest

from catto_jax.cli import cluster, main, process
from catto_jax.experiments.plan.topologies import Topology

import tiny

OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
FLAGS = ["--model=m", "--data=d", "--output=o"]
PAIR = ["--coordinator_address=127.0.0.1:1", "--num_processes=2", "--process_id=1"]


@pytest.fixture
def environment_of(monkeypatch):
    """The variables with which a command that was typed begins its work."""

    def start(*flags, **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(sys, "argv", ["catto", "score", *FLAGS, *flags])
        monkeypatch.setattr(cluster, "run_together", lambda *_: {})
        for name in ("restart_with_tuned_malloc", "hide_repeated_errors"):
            monkeypatch.setattr(process, name, lambda: None)
        assert main.main() == 0
        return variables

    return start


@pytest.mark.parametrize("launch", [PAIR, ["--detect_cluster"]])
def test_hosts_have_no_compile_cache_unless_they_are_given_one(environment_of, launch):
    name = "JAX_COMPILATION_CACHE_DIR"
    assert environment_of(XDG_CACHE_HOME="/home")[name] == "/home/catto_jax/compiled"
    assert name not in environment_of(*launch)
    assert environment_of(*launch, **{name: "/shared"})[name] == "/shared"


def test_jax_never_sees_both_names_of_its_share_of_a_gpu(environment_of):
    assert OLD not in environment_of(**{OLD: "0.5", NEW: "0.9"})
    assert environment_of(**{OLD: "0.5"})[OLD] == "0.5"


@pytest.mark.parametrize("variables", [{NEW: "0.9"}, {OLD: "0.9"}, {OLD: "0.5", NEW: "0.9"}])
def test_a_plan_reads_that_share_by_either_name(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    gpu = Topology("h100", (1,))
    assert gpu.device_bytes == pytest.approx(0.9 * gpu.kind.gib * 2**30)


@pytest.mark.parametrize(
    "error", [RuntimeError("Failed to recognize coordinator address"), socket.gaierror("unknown")]
)
def test_a_coordinator_that_has_no_name_yet_is_worth_a_restart(
    monkeypatch, capsys, run_flags, error
):
    def initialize(**_):
        raise error

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert main.main(["train", *tiny.flags(**run_flags), *PAIR]) == 75
    assert "Could not join" in capsys.readouterr().err
