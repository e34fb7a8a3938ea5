"""Our sampler beside transformers' `generate`: 8 samples for each of 32 questions.

Each ends where the model ends it, so their lengths are mixed. Only tokens up to that end count.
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

PROMPTS, SAMPLES, NEW_TOKENS, TARGET = 32, 8, 96, 5.0


def catto(args: argparse.Namespace, chats: list) -> Callable[[], int]:
    import numpy as np

    from catto_jax.data.tokens import Exchange
    from catto_jax.inference.decoding import Decoding
    from catto_jax.inference.language_model import LanguageModel
    from catto_jax.inference.responses import stop_tokens
    from catto_jax.inference.sampler import Sampler
    from catto_jax.inference.settings import ModelSettings

    opened = LanguageModel(ModelSettings(model=args.model, dtype=args.dtype)).open()
    sampler = Sampler(opened.for_sampling(), stop_tokens(opened, one_line=False))
    prompts = opened.encoder.prompts([Exchange(chat, (), {}, "") for chat in chats])
    seeds = np.arange(2 * PROMPTS, dtype=np.uint32).reshape(-1, 2)

    def generate() -> int:
        batches = sampler.run(prompts, seeds, [Decoding(NEW_TOKENS, SAMPLES, temperature=1.0)])
        return sum(len(s.tokens) for batch in batches for (each,) in batch.values() for s in each)

    return generate


def peer(args: argparse.Namespace, chats: list) -> Callable[[], int]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    chats = sorted(chats, key=lambda chat: len(str(chat)))  # So that batches hold less padding.
    settings = {"do_sample": True, "top_k": 0, "num_return_sequences": SAMPLES}

    def of_batch(start: int) -> int:
        inputs = tokenizer.apply_chat_template(
            chats[start : start + args.batch],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        whole = model.generate(**inputs, **settings, max_new_tokens=NEW_TOKENS)
        ends = (whole[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id).long()
        return int((ends.cumsum(1) - ends == 0).sum())

    return lambda: sum(map(of_batch, range(0, PROMPTS, args.batch)))


def time_one(args: argparse.Namespace) -> list[float]:
    """Each call's tokens a second. Ours is called twice, as the first call compiles."""
    lines = args.data.read_text(encoding="utf-8").split("\n")[:PROMPTS]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    generate, rates = (catto if args.time == "catto" else peer)(args, chats), []
    for _ in range(1 + (args.time == "catto")):
        began, tokens = time.perf_counter(), generate()
        rates.append(tokens / (time.perf_counter() - began))
        print(f"{args.time}: {tokens / PROMPTS / SAMPLES:.1f} tokens a sample", file=sys.stderr)
    return rates


def main() -> None:
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="a Python with peers.txt installed")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines of questions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16" if native else "float32")
    parser.add_argument("--time", choices=("catto", "transformers"))
    parser.add_argument("--batch", type=int, default=PROMPTS)
    args = parser.parse_args()
    if args.time:
        print(json.dumps(time_one(args)))
        return
    from catto_jax.cli import process

    def rates(python: str, library: str, batch: int = PROMPTS) -> list[float]:
        command = [python, __file__, *sys.argv[1:], f"--time={library}", f"--batch={batch}"]
        env = os.environ | {"GLIBC_TUNABLES": process.tunables(process.best_malloc())}
        return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])

    first, ours = rates(sys.executable, "catto")
    theirs = {batch: rates(args.peer_python, "transformers", batch)[0] for batch in (4, 32)}
    ratio = ours / max(theirs.values())
    result = {"dtype": args.dtype, "catto": ours, "catto_with_compiling": first}
    print(json.dumps(result | {"transformers_by_batch": theirs, "ratio": ratio}, indent=1))
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
