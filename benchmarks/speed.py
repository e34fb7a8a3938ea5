"""Pairs a second and peak memory of `catto train` beside TRL and Tunix. See docs/speed.md.

All are whole processes, run one after the other on the same pairs in the same order. The first
update holds the compile time and is counted as start-up.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from catto_jax.cli import process

BATCH_SIZE, MAX_LENGTH = 8, 512
MALLOCS = {
    "huge pages": process.tunables(process.HUGE_PAGES),
    "keep freed": process.tunables(process.KEEP_FREED),
    "default": "",
}
TARGETS = {"bfloat16": {"choice": 5.0, "chat": 2.6}, "float32": {"choice": 4.0, "chat": 2.0}}
WITH_LORA, MOST_GB, MOST_TERM_COST = 3.0, 3.5, 0.03


@dataclasses.dataclass(frozen=True)
class Timing:
    settings: str
    pairs_per_second: float
    start_up_seconds: float
    peak_gb: float


def timing(settings: str, began: float, ends: list[float], peak_gb: float) -> Timing:
    """From the time at which each update ended. Start-up leaves out one update's usual time."""
    update = (ends[-1] - ends[0]) / (len(ends) - 1)
    result = Timing(settings, BATCH_SIZE / update, ends[0] - began - update, peak_gb)
    print(result, file=sys.stderr, flush=True)
    return result


def run(command: list[str], watched: Path, env: dict[str, str]) -> tuple[str, list[float], float]:
    """A process's output, the time at which each line appeared in `watched`, and its peak GB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child, times = subprocess.Popen(command, stdout=output, stderr=errors, env=env), []
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            time.sleep(0.05)
            lines = watched.read_bytes().count(b"\n") if watched.exists() else 0
            times += [time.time()] * (lines - len(times))
        output.seek(0), errors.seek(0)
        if ended[1]:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
        return output.read(), times, ended[2].ru_maxrss * 1024 / 1e9


def shared_flags(args: argparse.Namespace, data: Path, updates: int) -> list[str]:
    flags = {"model": args.model, "train_data": data, "dtype": args.dtype, "max_steps": updates}
    flags |= {"batch_size": BATCH_SIZE, "max_length": MAX_LENGTH}
    flags |= {"lora_rank": args.lora_rank} if getattr(args, "lora_rank", 0) else {}
    return [f"--{name}={value}" for name, value in flags.items()]


def time_catto(
    args: argparse.Namespace, data: Path, updates: int, flags: str, checkout: Path | None = None
) -> Timing:
    """The installed package, or the one in a `checkout`."""
    with tempfile.TemporaryDirectory() as scratch:  # A new run's folder holds an empty cache.
        command = [sys.executable, "-P", "-m", "catto_jax", "train", f"--output_dir={scratch}"]
        command += [*shared_flags(args, data, updates), *flags.split(), "--noshuffle"]
        began, env = time.time(), os.environ | {"JAX_COMPILATION_CACHE_DIR": ""}
        env |= {"PYTHONPATH": str(checkout)} if checkout else {}
        _, ends, peak = run(command, Path(scratch, "metrics.jsonl"), env)
    return timing(f"{checkout or 'catto'} {flags}", began, ends, peak)


def time_peer(
    args: argparse.Namespace, peer: str, data: Path, updates: int, micro: int, malloc: str
) -> Timing:
    python = args.tunix_python if peer == "tunix" else args.peer_python
    command = [python, str(Path(__file__).with_name(f"{peer}_peer.py"))]
    command += [*shared_flags(args, data, updates), f"--micro_batch={micro}"]
    began = time.time()
    output, _, peak = run(
        command, Path(os.devnull), os.environ | {"GLIBC_TUNABLES": MALLOCS[malloc]}
    )
    report = json.loads(output.splitlines()[-1])
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return timing(f"{versions}, micro-batch {micro}, malloc: {malloc}", began, report["ends"], peak)


def fastest_trl(args: argparse.Namespace, data: Path) -> tuple[int, str]:
    """Doubles the micro-batch until that clearly hurts, then tries the other malloc settings."""
    speeds: dict[tuple[int, str], float] = {}

    def best_after(micro: int, malloc: str) -> tuple[int, str]:
        speeds[micro, malloc] = time_peer(args, "trl", data, 2, micro, malloc).pairs_per_second
        return max(speeds, key=speeds.__getitem__)

    first, *others = MALLOCS
    if args.micro_batch:
        return args.micro_batch, first
    for micro in (1, 2, 4, 8):
        best = best_after(micro, first)
        if speeds[micro, first] < 0.85 * speeds[best]:
            break
    for malloc in others:
        best = best_after(best[0], malloc)
    return best


def compare(args: argparse.Namespace, workload: str) -> dict:
    data = args.data / f"{workload}_pairs.jsonl"
    updates = len(data.read_text(encoding="utf-8").strip().split("\n")[: args.pairs]) // BATCH_SIZE
    settings = fastest_trl(args, data)
    timings = {"catto": time_catto(args, data, updates, "--calibration=absolute")}
    timings["trl"] = time_peer(args, "trl", data, updates, *settings)
    if args.tunix_python and not args.lora_rank:
        timings["tunix"] = time_peer(args, "tunix", data, updates, *settings)
    if args.term_cost:
        timings["no_term"] = time_catto(args, data, updates, "--calibration=none")
    ours = timings["catto"]
    ratios = {name: ours.pairs_per_second / each.pairs_per_second for name, each in timings.items()}
    least = {"trl": TARGETS[args.dtype][workload], "tunix": 1, "no_term": 1 - MOST_TERM_COST}
    least |= {"trl": WITH_LORA} if args.lora_rank else {}
    most_gb = timings["trl"].peak_gb if args.lora_rank else MOST_GB
    met = {name: ratios[name] >= least[name] for name in least if name in ratios}
    return {
        "pairs": updates * BATCH_SIZE,
        **{name: dataclasses.asdict(each) for name, each in timings.items()},
        "ratios": {name: ratios[name] for name in met},
        "met": met | {"memory": ours.peak_gb <= most_gb},
    }


def main() -> None:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    native = "avx512_bf16" in cpuinfo
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="a Python with peers.txt installed")
    parser.add_argument("--tunix_python", help="a Python with tunix.txt installed")
    parser.add_argument("--micro_batch", type=int, choices=(1, 2, 4, 8), help="skips the search")
    parser.add_argument("--term_cost", action="store_true", help="also run with no term")
    parser.add_argument("--data", type=Path, required=True, help="holds WORKLOAD_pairs.jsonl")
    parser.add_argument("--workloads", nargs="+", default=["choice", "chat"])
    parser.add_argument("--pairs", type=int, help="use only the first so many, at least 16")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora_rank", type=int, default=0, help="train adapters, on both sides")
    parser.add_argument("--dtype", choices=TARGETS, default="bfloat16" if native else "float32")
    args = parser.parse_args()
    for workload in args.workloads:
        if workload not in TARGETS[args.dtype]:
            parser.error(f"--workloads: {workload} is neither choice nor chat")
        if not (args.data / f"{workload}_pairs.jsonl").is_file():
            parser.error(f"--data: {args.data} has no {workload}_pairs.jsonl")
    if args.pairs is not None and args.pairs < 2 * BATCH_SIZE:
        parser.error("--pairs: at least two updates are needed, as the first is start-up")

    name = re.search(r"model name\s*: (.*)", cpuinfo)
    machine = {
        "cpu": name[1] if name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "avx512_bf16": native,
        "dtype": args.dtype,
        "jax": importlib.metadata.version("jax"),
    }
    results = {workload: compare(args, workload) for workload in args.workloads}
    print(json.dumps(machine | results, indent=2))
    sys.exit(not all(all(result["met"].values()) for result in results.values()))


if __name__ == "__main__":
    main()
