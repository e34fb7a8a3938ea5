"""Our sampling beside transformers', and our semantic entropy beside lm-polygraph's.

An answer ends at its first full stop, so lengths are mixed. Only tokens up to that end count.
See docs/speed.md. With `--time` this file times one library, in that library's environment.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

NEW_TOKENS, ENTAILMENT = 96, "cross-encoder/nli-MiniLM2-L6-H768"


class Workload(NamedTuple):
    questions: int
    samples: int
    counts: str
    target: float


WORKLOADS = {
    "sampling": Workload(32, 8, "tokens", 5.0),
    "entropy": Workload(16, 10, "questions", 3.0),
}


def stops_among(tokenizer: Any, stop: str) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [tokenizer.eos_token_id, *(i for i, text in enumerate(texts) if stop and stop in text)]


def catto(args: argparse.Namespace, questions: list[str], samples: int) -> Callable[[], int]:
    import numpy as np

    import catto_jax
    from catto_jax.data.tokens import Exchange
    from catto_jax.inference.decoding import Decoding
    from catto_jax.inference.sampler import Sampler

    model = catto_jax.load(args.model, dtype=args.dtype)
    chats = [[{"role": "user", "content": question}] for question in questions]
    if args.workload == "entropy":
        how = {"estimator": "semantic_entropy", "similarity": ENTAILMENT, "num_samples": samples}
        rows = [{"prompt": chat} for chat in chats]
        how |= {"max_new_tokens": NEW_TOKENS, "stop": args.stop, "temperature": 1.0}
        return lambda: len(catto_jax.generate(model, rows, **how))
    vocabulary = np.arange(model.spec.architecture.vocab_size)
    stops = np.isin(vocabulary, stops_among(model.encoder.tokenizer, args.stop))
    sampler = Sampler(model.for_sampling(), stops)
    prompts = model.encoder.prompts([Exchange(chat, (), {}, "") for chat in chats])
    seeds = np.arange(2 * len(chats), dtype=np.uint32).reshape(-1, 2)

    def generate() -> int:
        batches = sampler.run(prompts, seeds, [Decoding(NEW_TOKENS, samples, temperature=1.0)])
        return sum(len(s.tokens) for batch in batches for (each,) in batch.values() for s in each)

    return generate


def peer(args: argparse.Namespace, questions: list[str], samples: int) -> Callable[[], int]:
    import polygraph_peer
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    questions = sorted(questions, key=len)  # So that batches hold less padding.
    batches = [questions[i : i + args.batch] for i in range(0, len(questions), args.batch)]
    if args.workload == "entropy":
        entropies = polygraph_peer.semantic_entropy(
            model, tokenizer, ENTAILMENT, samples, NEW_TOKENS, args.stop
        )
        return lambda: sum(len(entropies(batch)) for batch in batches)
    stops = stops_among(tokenizer, args.stop)
    how = {"do_sample": True, "top_k": 0, "num_return_sequences": samples, "eos_token_id": stops}

    def of_batch(batch: list[str]) -> int:
        chats = [[{"role": "user", "content": question}] for question in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        whole = model.generate(**inputs, **how, max_new_tokens=NEW_TOKENS)
        ends = torch.isin(whole[:, inputs["input_ids"].shape[1] :], torch.tensor(stops)).long()
        return int((ends.cumsum(1) - ends == 0).sum())

    return lambda: sum(map(of_batch, batches))


def time_one(args: argparse.Namespace) -> list[float]:
    """Each call's rate. Ours is called twice, as the first call compiles."""
    work, rates = WORKLOADS[args.workload], []
    lines = args.data.read_text(encoding="utf-8").split("\n")[: work.questions]
    questions = [json.loads(line)["question"] for line in lines]
    generate = (catto if args.time == "catto" else peer)(args, questions, work.samples)
    for _ in range(1 + (args.time == "catto")):
        began, count = time.perf_counter(), generate()
        rates.append(count / (seconds := time.perf_counter() - began))
        print(f"{args.time}: {count} {work.counts} in {seconds:.0f} s", file=sys.stderr)
    return rates


def main() -> None:
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="a Python with peers.txt and lm-polygraph installed")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines of questions")
    parser.add_argument("--workload", choices=WORKLOADS, default="sampling")
    parser.add_argument("--stop", default=".", help="if empty, the model ends each answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16" if native else "float32")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 16], help="the peer's")
    parser.add_argument("--time", choices=("catto", "peer"))
    parser.add_argument("--batch", type=int)
    args = parser.parse_args()
    if args.time:
        print(json.dumps(time_one(args)))
        return
    from catto_jax.cli import process

    def rates(python: str, library: str, batch: int = 0) -> list[float]:
        command = [python, __file__, *sys.argv[1:], f"--time={library}", f"--batch={batch}"]
        env = os.environ | {"GLIBC_TUNABLES": process.tunables(process.best_malloc())}
        return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])

    first, ours = rates(sys.executable, "catto")
    theirs = {batch: rates(args.peer_python, "peer", batch)[0] for batch in args.batches}
    ratio = ours / max(theirs.values())
    result = {"dtype": args.dtype, "catto": ours, "catto_with_compiling": first}
    print(json.dumps(result | {"peer_by_batch": theirs, "ratio": ratio}, indent=1))
    sys.exit(ratio < WORKLOADS[args.workload].target)


if __name__ == "__main__":
    main()
