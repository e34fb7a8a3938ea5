"""Training speed of this checkout beside another, in turns, in one run. See docs/speed.md."""

import argparse
import json
import statistics
from pathlib import Path

from speed import BATCH_SIZE, time_catto

RECIPES = {
    "catto": "--calibration=absolute",
    "sft": "--dpo_weight=0 --calibration=none --sft_weight=1",
}


def compare(args: argparse.Namespace, workload: str, recipe: str) -> dict[str, float]:
    checkouts = {"other": args.other.resolve(), "this": Path(__file__).resolve().parents[1]}
    data, flags = args.data / f"{workload}_pairs.jsonl", f"{RECIPES[recipe]} --nosave_model"
    timings: dict[str, list] = {name: [] for name in checkouts}
    for turn in range(args.repeats):
        for name in sorted(checkouts, reverse=turn % 2 == 1):  # Neither always goes first.
            timing = time_catto(args, data, args.pairs // BATCH_SIZE, flags, checkouts[name])
            timings[name].append(timing)
    found = {
        f"{name}_{figure}": statistics.median(getattr(timing, figure) for timing in own)
        for name, own in timings.items()
        for figure in ("pairs_per_second", "start_up_seconds", "peak_gb")
    }
    return found | {"ratio": found["this_pairs_per_second"] / found["other_pairs_per_second"]}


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
    results = {f"{w}, {r}": compare(args, w, r) for w in args.workloads for r in args.recipes}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
