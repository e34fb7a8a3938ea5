import functools
import gc
import importlib.metadata
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import network_guard

os.environ["JAX_PLATFORMS"] = os.environ.get("CATTO_TEST_PLATFORM", "cpu")
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Each of these two halves the time to compile. Later versions of XLA refuse the second.
QUICK = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
if QUICK and importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers and child processes share what compiles.
    COMPILED = tempfile.TemporaryDirectory(prefix="catto-compiled-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = COMPILED.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
network_guard.install()
# Child processes find sitecustomize.py there, which installs it in them.
PYTHON_PATHS = [str(Path(network_guard.__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PYTHON_PATHS))

import huggingface_hub
import jax
import pytest

from catto_jax.cli.main import main
from catto_jax.reports import page

import endpoint
import tiny


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test that uses the fixture `smollm` may reach the Hub."""
    if "smollm" not in item.fixturenames:
        return (yield)
    with network_guard.downloading():
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def _room_for_compiled_code():
    """Linux allows a process 65,530 mappings, and XLA crashes when its programs have taken all."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _undrawn_runs(request, monkeypatch):
    """Rendering its report's pictures is half of a tiny run, so only tests marked `draws` do."""

    def write_report(*args, **kwargs):
        with mock.patch.object(page.plots, "data_uri", lambda _: ""):
            page.write_report(*args, **kwargs)

    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("catto_jax.training.run.write_report", write_report)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(family)` is the folder of a tiny model, which tests must not change."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda family="llama3": tiny.write_model(root / family, family))


@pytest.fixture(scope="session")
def smollm():
    try:
        for name in (tiny.REAL_MODEL, tiny.REAL_MODEL.removesuffix("-Instruct")):
            huggingface_hub.snapshot_download(name, allow_patterns="model.safetensors")
    except network_guard.NetworkRefused:
        raise
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {type(error).__name__}")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", endpoint.KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with endpoint.Endpoint() as running:
        yield running
        running.shutdown()


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def golden():
    """`golden(library)` is what that library gave on the simulated predictions."""
    return lambda name: json.loads((Path(__file__).parent / f"golden/{name}.json").read_text())


@pytest.fixture
def file(tmp_path):
    """`file(rows)` is a JSON Lines file of them."""
    return lambda rows, name="p.jsonl": tiny.write_jsonl(tmp_path / name, rows)


class Catto:
    """Runs commands in this process, with flags given as keywords."""

    def __init__(self, capsys):
        self._capsys, self.log = capsys, ""

    def __call__(self, command, *arguments, **flags):
        code, output = self._run(command, *arguments, *tiny.flags(**flags))
        assert code == 0, self.log
        return json.loads(output)

    def refusal(self, command, *arguments, **flags):
        """The one message with which the command fails."""
        code, output = self._run(command, *arguments, *tiny.flags(**flags))
        assert (code, output) == (1, "")
        assert self.log.count("catto: ") == 1
        return self.log.partition("catto: ")[2]

    def _run(self, *argv):
        self._capsys.readouterr()
        code = main(argv)
        output, self.log = self._capsys.readouterr()
        return code, output


@pytest.fixture
def catto(capsys):
    return Catto(capsys)


@pytest.fixture
def run_flags(model, tmp_path):
    """The flags of a short run that learns fast. Runs that keep them share compiled code."""
    return {
        "model": model(),
        "train_data": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.random_pairs(20)),
        "output_dir": tmp_path / "run",
        "dtype": "float32",
        "learning_rate": 3e-3,
        "warmup_steps": 0,
        "lr_scheduler_type": "constant",
        "batch_size": 6,
        "max_steps": 4,
    }
