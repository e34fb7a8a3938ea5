"""One pass of TRL's DPOTrainer over a pairs file; prints when each update ended.

`speed.py` runs this in the peers' environment. It imports nothing from catto_jax.
"""

import argparse
import json
import tempfile
import time

import peft
import torch
import transformers
import trl
from datasets import Dataset


class Stopwatch(transformers.TrainerCallback):
    """Notes the wall-clock time at the end of each update."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.ends.append(time.time())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train_data", "dtype"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("batch_size", "micro_batch", "max_length", "max_steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lora_rank", type=int, default=0)
    args = parser.parse_args()

    with open(args.train_data, encoding="utf-8") as lines:
        pairs = Dataset.from_list([json.loads(line) for line in lines])
    stopwatch, adapters = Stopwatch(), None
    if args.lora_rank:  # On what catto_jax adapts: every nn.Linear of a layer, so no expert.
        targets = r".*(self_attn|mlp)\.\w+_proj"
        adapters = peft.LoraConfig(r=args.lora_rank, lora_alpha=16, target_modules=targets)
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.DPOConfig(
            output_dir=scratch,
            model_init_kwargs={"dtype": args.dtype if adapters else "float32"},
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.batch_size // args.micro_batch,
            max_length=args.max_length,
            max_steps=args.max_steps,
            learning_rate=5e-7,
            bf16=args.dtype == "bfloat16",
            gradient_checkpointing=False,  # TRL's default, True, is slower.
            train_sampling_strategy="sequential",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        trl.DPOTrainer(
            args.model,
            args=config,
            train_dataset=pairs,
            callbacks=[stopwatch],
            peft_config=adapters,
        ).train()
    versions = {module.__name__: module.__version__ for module in (trl, transformers, torch)}
    print(json.dumps({"ends": stopwatch.ends, "versions": versions}))


if __name__ == "__main__":
    main()
