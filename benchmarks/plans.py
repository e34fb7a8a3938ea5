"""Prints the table of docs/pods.md: `catto plan` for each large config. It needs no accelerator."""

import json
import subprocess
import sys
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "configs"
PLANS = [
    ("llama3_8b", "h100-8"),
    ("llama3_8b", "h100-8", "--attention=blocked"),
    ("llama3_8b", "a100-40gb-8"),
    ("qwen3_8b", "h100-8"),
    ("gemma2_9b", "a100-16"),
    ("gemma3_12b", "h100-16"),
    ("gemma4_12b", "h100-16"),
    ("olmo3_7b", "h100-8"),
    ("qwen3_30b_a3b", "h100-16"),
    ("qwen3_30b_a3b", "h100-2", "--lora_rank=16", "--mesh=expert=2"),
    ("llama3_70b", "h100-64"),
    ("llama3_70b", "h200-32"),
    ("llama3_8b", "v6e-16"),
    ("qwen3_8b", "v6e-16"),
    ("gemma2_9b", "v6e-32"),
    ("gemma3_12b", "v6e-32"),
    ("llama3_70b", "tpu7x-64"),
]
HEADS = (
    *("config", "`--topology`", "how", "remat", "scratch", "total", "available", "fits"),
    *("rows in use", "passes", "sent"),
)


def row(config: str, topology: str, *more: str) -> list[str]:
    flags = [f"--flagfile={CONFIGS / config}.cfg", f"--topology={topology}", *more]
    plan = json.loads(subprocess.check_output([sys.executable, "-m", "catto_jax", "plan", *flags]))
    return [
        " ".join(f"`{each}`" for each in (config, *more)),
        topology,
        "estimated" if plan["compiled_for"] == "cpu" else "compiled",
        "yes" if plan["remat"] else "no",
        *(f"{plan['gib_per_chip'][name]:.1f}" for name in ("scratch", "total", "available")),
        "yes" if plan["fits"] else "**no**",
        f"{1 - plan['empty_rows']:.0%}",
        str(plan["passes"]),
        f"{plan['gib_sent_per_chip']:.0f}",
    ]


if __name__ == "__main__":
    print(f"| {' | '.join(HEADS)} |\n{'|---' * len(HEADS)}|")
    for each in PLANS:
        print(f"| {' | '.join(row(*each))} |", flush=True)
