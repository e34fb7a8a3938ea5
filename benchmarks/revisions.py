"""Training, scoring and sampling in this checkout beside another, in turns. See docs/speed.md."""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from speed import BATCH_SIZE, time_catto

from catto_jax.cli import process

RECIPES = {
    "catto": "--calibration=absolute",
    "sft": "--dpo_weight=0 --calibration=none --sft_weight=1",
}

# Public names alone, so that any release runs it. The first call of each compiles.
INFERENCE = """
import json, sys, time
import catto_jax as catto

name, dtype, path = sys.argv[1:]
model = catto.load(name, dtype=dtype)
pairs = [json.loads(line) for line in open(path, encoding="utf-8")][:32]
questions = [{"prompt": pair["prompt"]} for pair in pairs[:16]]
calls = {
    "scored_pairs": lambda: catto.score(model, pairs),
    "sampled_questions": lambda: catto.generate(model, questions, num_samples=8, max_new_tokens=32),
}
rates = {}
for name, call in calls.items():
    for suffix in ("_per_second_with_compiling", "_per_second"):
        began = time.perf_counter()
        rates[name + suffix] = len(call()) / (time.perf_counter() - began)
print(json.dumps(rates))
"""

Figures = dict[str, float]


def training(args: argparse.Namespace, data: Path, recipe: str, checkout: Path) -> Figures:
    flags = f"{RECIPES[recipe]} --nosave_model"
    timing = time_catto(args, data, args.pairs // BATCH_SIZE, flags, checkout)
    return {k: v for k, v in dataclasses.asdict(timing).items() if k != "settings"}


def inference(args: argparse.Namespace, data: Path, checkout: Path) -> Figures:
    env = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": ""}
    env["GLIBC_TUNABLES"] = process.tunables(process.best_malloc())
    command = [sys.executable, "-P", "-c", INFERENCE, args.model, args.dtype, str(data)]
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def compare(args: argparse.Namespace, measure: Callable[[Path], Figures]) -> dict[str, Figures]:
    """By figure: each checkout's median, and this one's over the other's."""
    checkouts = {"other": args.other.resolve(), "this": Path(__file__).resolve().parents[1]}
    found: dict[str, list[Figures]] = {name: [] for name in checkouts}
    for turn in range(args.repeats):
        for name in sorted(checkouts, reverse=turn % 2 == 1):  # Neither always goes first.
            found[name].append(measure(checkouts[name]))
    result = {}
    for figure in found["this"][0]:
        both = {name: statistics.median(x[figure] for x in own) for name, own in found.items()}
        result[figure] = both | {"ratio": both["this"] / both["other"]}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="a checkout of another revision")
    parser.add_argument("--data", type=Path, required=True, help="holds WORKLOAD_pairs.jsonl")
    parser.add_argument("--workloads", nargs="+", default=["choice", "chat"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--pairs", type=int, default=48, help="at least two updates' worth")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    if not (args.other / "catto_jax").is_dir() or args.pairs < 2 * BATCH_SIZE:
        parser.error("--other must hold catto_jax, and --pairs must fill two updates")
    results = {}
    for workload in args.workloads:
        data = args.data / f"{workload}_pairs.jsonl"
        measures = {r: functools.partial(training, args, data, r) for r in args.recipes}
        for name, measure in (
            measures | {"inference": functools.partial(inference, args, data)}
        ).items():
            results[f"{workload}, {name}"] = compare(args, measure)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
