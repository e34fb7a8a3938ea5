"""One pass of Tunix's DPOTrainer over a pairs file; prints when each update ended.

`speed.py` runs this in an environment made from tunix.txt. It imports nothing from catto_jax.
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import transformers
from flax import nnx
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.sft.dpo.dpo_trainer import DPOTrainer, DPOTrainingConfig, TrainingInput

SHAPES = 4  # More would save padding, but each one compiles the whole model again.
Pair = tuple[list[int], list[int], list[int]]  # The prompt's, chosen and rejected tokens.


def load(name: str, dtype: str) -> qwen2.Qwen2:
    """A Llama checkpoint as Tunix's Qwen2, which is the same network when its biases are zero.

    Tunix's Llama3 ignores `rope_theta` and cannot compute in bfloat16 from float32 weights.
    """
    source = transformers.AutoConfig.from_pretrained(name)
    config = qwen2.ModelConfig(
        num_layers=source.num_hidden_layers,
        vocab_size=source.vocab_size,
        embed_dim=source.hidden_size,
        hidden_dim=source.intermediate_size,
        num_heads=source.num_attention_heads,
        head_dim=source.head_dim,
        num_kv_heads=source.num_key_value_heads,
        rope_theta=source.rope_parameters["rope_theta"],
        norm_eps=source.rms_norm_eps,
        use_tied_embedding=source.tie_word_embeddings,
        dtype=jnp.dtype(dtype),
    )
    heads = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    biases = {
        f"model.layers.{layer}.self_attn.{kind}_proj.bias": np.zeros(count * config.head_dim)
        for layer in range(config.num_layers)
        for kind, count in heads.items()
    }
    weights = Path(transformers.utils.cached_file(name, "model.safetensors")).resolve()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.safetensors").symlink_to(weights)
        safetensors.numpy.save_file(biases, Path(folder, "biases.safetensors"))
        return qwen2_params.create_model_from_safe_tensors(folder, config, dtype=jnp.float32)


def read_pairs(path: str, name: str, max_length: int) -> Iterator[Pair]:
    """TRL's tokens: each sequence is cut at the limit, and a prompt that fills it is dropped."""
    template = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template
    with open(path, encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            prompt = template(row["prompt"], add_generation_prompt=True)["input_ids"]
            chosen = template(row["prompt"] + row["chosen"])["input_ids"]
            rejected = template(row["prompt"] + row["rejected"])["input_ids"]
            start = len(os.path.commonprefix([prompt, chosen, rejected]))
            if start < max_length:
                yield prompt[:start], chosen[start:max_length], rejected[start:max_length]


def pad(pairs: list[Pair], prompt_width: int, response_width: int) -> TrainingInput:
    """Pads prompts on the left and responses on the right.

    A prompt that is too long runs on into both responses, where its log-probability cancels out
    of the loss. So a row need not be as wide as the longest prompt plus the longest response.
    """
    width = prompt_width + response_width
    ids = np.full((2, len(pairs), width), -1, np.int32)
    for row, (prompt, *responses) in enumerate(pairs):
        start = max(prompt_width - len(prompt), 0)
        for side, response in enumerate(responses):
            ids[side, row, start : start + len(prompt) + len(response)] = prompt + response
    parts = {"prompt": ids[0, :, :prompt_width]}
    parts["chosen"], parts["rejected"] = ids[:, :, prompt_width:]
    return TrainingInput(
        **{f"{name}_ids": part.clip(min=0) for name, part in parts.items()},
        **{f"{name}_mask": (part >= 0).astype(np.int32) for name, part in parts.items()},
    )


def shapes(groups: list[list[Pair]]) -> list[tuple[int, int]]:
    """Each micro-batch's prompt and response widths, from SHAPES choices that pad little."""
    needs = np.array([max(len(p) + max(len(c), len(r)) for p, c, r in group) for group in groups])
    responses = np.array([max(max(len(c), len(r)) for _, c, r in group) for group in groups])

    def rounded(widths: list[int]) -> np.ndarray:
        return np.array(widths)[np.searchsorted(widths, needs)]

    widths = sorted(set(needs))
    while len(widths) > SHAPES:
        fewer = (widths[:i] + widths[i + 1 :] for i in range(len(widths) - 1))
        widths = min(fewer, key=lambda kept: rounded(kept).sum())
    longest = {width: responses[rounded(widths) == width].max() for width in widths}
    return [(width - longest[width], longest[width]) for width in rounded(widths)]


def train(trainer: DPOTrainer, groups: list[list[Pair]], accumulation: int) -> list[float]:
    """The time at which each update's weights were ready. Every shape is compiled beforehand."""
    for part in (trainer.optimizer, trainer.grad_accumulator):  # Or the first shape compiles twice.
        nnx.update(part, jax.device_put(nnx.state(part), jax.devices()[0]))
    sizes = shapes(groups)
    # Empty pairs have no gradient, so whole updates of them leave the weights as they were.
    blanks = [pad([([], [], [])] * len(groups[0]), *size) for size in sorted(set(sizes))]
    blanks += blanks[:1] * (-len(blanks) % accumulation)
    ends: list[float] = []

    def feed() -> Iterator[TrainingInput]:
        yield from blanks
        for count, (group, size) in enumerate(zip(groups, sizes, strict=True), start=1):
            yield pad(group, *size)
            if count % accumulation == 0:
                jax.block_until_ready(nnx.state(trainer.model))
                ends.append(time.time())

    def refuse_compiling(event: str, seconds: float, **details: object) -> None:
        if ends and event.endswith("backend_compile_duration"):
            sys.exit(f"Tunix compiled inside a timed update: {details}")

    jax.monitoring.register_event_duration_secs_listener(refuse_compiling)
    trainer.train(feed())
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train_data", "dtype"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("batch_size", "micro_batch", "max_length", "max_steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    accumulation = args.batch_size // args.micro_batch
    pairs = itertools.cycle(read_pairs(args.train_data, args.model, args.max_length))
    groups = [
        list(itertools.islice(pairs, args.micro_batch))
        for _ in range(args.max_steps * accumulation)
    ]
    model = load(args.model, args.dtype)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-7, weight_decay=0.0))
    # By default there are no checkpoints, logging backends or rematerialisation.
    config = DPOTrainingConfig(
        eval_every_n_steps=sys.maxsize, gradient_accumulation_steps=accumulation
    )
    ends = train(DPOTrainer(model, nnx.clone(model), optimizer, config), groups, accumulation)
    versions = {name: importlib.metadata.version(name) for name in ("google-tunix", "jax", "flax")}
    print(json.dumps({"ends": ends, "versions": versions}))


if __name__ == "__main__":
    main()
