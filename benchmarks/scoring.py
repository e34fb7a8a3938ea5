"""Questions a second, by letter, beside lm-evaluation-harness. See docs/speed.md.

With `--time` this file times one library, in that library's environment.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

TARGET = 2.0

Logps = list[list[float]]  # For each question, of each letter.


def catto(args: argparse.Namespace) -> Callable[[], Logps]:
    import catto_jax

    model, data = catto_jax.load(args.model, dtype=args.dtype), f"{args.data}[:{args.questions}]"
    return lambda: [line["logits"] for line in catto_jax.score(model, data)]


def peer(args: argparse.Namespace) -> Callable[[], Logps]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(args.model, dtype=args.dtype, batch_size=args.batch, device="cpu")
    asked = [(model.apply_chat_template(chat), letters) for chat, letters in json.load(sys.stdin)]
    requests = [
        Instance("loglikelihood", {}, (prompt, letter), 0)
        for prompt, letters in asked
        for letter in letters
    ]

    def score() -> Logps:
        found = (logp for logp, _ in model.loglikelihood(requests, disable_tqdm=True))
        return [[next(found) for _ in letters] for _, letters in asked]

    return score


def time_one(args: argparse.Namespace) -> list[float]:
    """Questions a second in each call. Ours is called twice, as the first call compiles."""
    score, rates = (catto if args.time == "catto" else peer)(args), []
    for _ in range(1 + (args.time == "catto")):
        began = time.perf_counter()
        rates.append(len(score()) / (time.perf_counter() - began))
    return rates


def main() -> None:
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="a Python with peers.txt installed")
    parser.add_argument("--data", required=True, help="questions with options")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtype", default="bfloat16" if native else "float32")
    parser.add_argument("--time", choices=("catto", "lm_eval"))
    parser.add_argument("--batch", type=int)
    args = parser.parse_args()
    if args.time:
        print(json.dumps(time_one(args)))
        return
    from catto_jax.cli import process
    from catto_jax.data.readers.sources import read_records
    from catto_jax.data.settings import DataSettings

    questions = read_records(f"{args.data}[:{args.questions}]", DataSettings())
    asked = json.dumps([(each.prompt.as_messages(), each.replies) for each in questions])

    def rates(python: str, *flags: str) -> list[float]:
        env = os.environ | {"GLIBC_TUNABLES": process.tunables(process.best_malloc())}
        command = [python, __file__, *sys.argv[1:], *flags]
        output = subprocess.check_output(command, env=env, input=asked, text=True)
        return json.loads(output.splitlines()[-1])

    def of_peer(dtype: str, batch: int) -> float:
        return rates(args.peer_python, "--time=lm_eval", f"--dtype={dtype}", f"--batch={batch}")[0]

    first, ours = rates(sys.executable, "--time=catto")
    theirs = {(args.dtype, batch): of_peer(args.dtype, batch) for batch in (1, 4, 16)}
    other = "float32" if args.dtype == "bfloat16" else "bfloat16", max(theirs, key=theirs.get)[1]
    theirs[other] = of_peer(*other)
    ratio = ours / max(theirs.values())
    result = {"dtype": args.dtype, "catto": ours, "catto_with_compiling": first}
    result["lm_eval"] = {f"{dtype}, batch {batch}": rate for (dtype, batch), rate in theirs.items()}
    print(json.dumps(result | {"ratio": ratio}, indent=1))
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
