import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
STAND_INS = Path(__file__).with_name("stand_ins")
# The launchers see these and the stand-ins alone, so that no real cloud tool can run.
TOOLS = """awk base64 bash cat chmod cp date dirname env flock gzip mkdir mktemp rm sed setpriv
setsid sleep tail tar touch tr true"""
POD = ["--name=pod", "--zone=z", "--tpu_type=v5p-16"]
REQUIRED = {
    "local": [],
    "tpu_vm": [*POD, "--runtime_version=r", "--poll_seconds=0"],
    "xpk": [*POD, "--cluster=c", "--image=i"],
    "jobset": ["--name=pod", "--image=i", "--accelerator=tpu7x", "--topology=2x2x4"],
    "slurm": ["--gpus_per_node=2", "--time=60"],
}


class Stage:
    """A folder in which launchers run against the stand-ins, which read and write its files."""

    def __init__(self, root):
        self.root, self.work, self._processes = root, root / "my work", []
        for folder in (self.work, root / "bin", root / "calls", root / "tmp"):
            folder.mkdir()
        for tool in filter(None, map(shutil.which, TOOLS.split())):
            (root / "bin" / Path(tool).name).symlink_to(tool)
        (root / "the project").symlink_to(LAUNCH.parent)
        self.environment = {
            "PATH": f"{STAND_INS}:{root / 'bin'}",
            "STAGE": str(root),
            "HOME": str(root),
            "TMPDIR": str(root / "tmp"),
        }
        self.write(plan="", after_create="WAITING_FOR_RESOURCES\nACTIVE")

    def write(self, **files):
        for name, text in files.items():
            (self.root / name).write_text(f"{text}\n")

    def read(self, name):
        path = self.root / name
        return os.fsdecode(path.read_bytes()) if path.exists() else ""

    def words(self, name):
        return self.read(name).split("\0")[:-1]

    def spawn(self, *command):
        with (self.root / "output").open("ab") as output:
            process = subprocess.Popen(
                # A shell cannot trap SIGINT if it was ignored, as it is in a background job.
                ["env", "--default-signal=INT", *command],
                cwd=self.work,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def start(self, launcher, *options, flags=("--model=m",)):
        script = self.root / "the project" / "launch" / f"{launcher}.sh"
        return self.spawn(script, *REQUIRED[launcher], *options, "--", *flags)

    def run(self, launcher, *options, **keywords):
        return self.start(launcher, *options, **keywords).wait(60)

    def calls(self, having="pid"):
        """The starts of catto, each as "turn-process"."""
        return sorted(path.parent.name for path in self.root.glob(f"calls/*/{having}"))

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.read("output")
            time.sleep(0.01)

    def wait_for(self, *calls):
        self.wait_until(lambda: all(self.read(f"calls/{call}/pid") for call in calls))

    def pid(self, call):
        return int(self.read(f"calls/{call}/pid"))

    def alive(self):
        return [call for call in self.calls() if Path(f"/proc/{self.pid(call)}/cwd").exists()]

    def close(self):
        self.write(release="")
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


@pytest.fixture
def stage(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the stand-in hosts need Linux")
    with contextlib.closing(Stage(tmp_path)) as stage:
        yield stage
        print(stage.read("output"))
