"""Tiny Hugging Face folders with seeded random weights, one for each model family, and tiny data.

The tests and `golden/write.py` both build their models here, so only outputs are committed.
Configs use the older, flat RoPE fields, as the real checkpoints on the Hub do.
"""

import json
import random
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB, HIDDEN, MLP, HEADS, LAYERS = 272, 32, 48, 4, 3
SPECIAL = ["<pad>", "<s>", "</s>", "<turn>"]
MERGES = [("Ġ", letter) for letter in "ABCDt"] + [("h", "e"), ("Ġt", "he"), ("i", "n")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GEMMA3 = {
    "model_type": "gemma3_text",
    "num_key_value_heads": 1,
    "head_dim": 16,
    "query_pre_attn_scalar": 12,
    "sliding_window": 6,
    "sliding_window_pattern": 3,
    "rope_theta": 5000.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
FAMILIES = {
    "llama2": {
        "model_type": "llama",
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama3": {
        "model_type": "llama",
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "pad_token_id": 2,  # The same as EOS, as in SmolLM2.
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "gemma1": {
        "model_type": "gemma",
        "num_key_value_heads": 1,
        "head_dim": 16,
        "hidden_act": "gelu",
    },
    "gemma2": {
        "model_type": "gemma2",
        "num_key_value_heads": 2,
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": _GEMMA3,
    "gemma3_multimodal": _GEMMA3,
}

TOKENS = np.random.RandomState(0).randint(0, VOCAB, 40).tolist()
# For generation: unequal prompts, two with one opening; and so many stops that beams do end.
PROMPTS = [TOKENS[:1], TOKENS[:13], TOKENS[:9] + TOKENS[20:24], TOKENS[5:40], TOKENS[30:35]]
STOPS, NEW_TOKENS, BEAMS = list(range(2, VOCAB, 15)), 14, 3
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_QUESTIONS = [
    "Hi!",
    "What is the capital of France?",
    "Give me a tip on how to sleep well at night.",
]
LOGITS = np.float32(TOKENS) / 60 + np.arange(40, dtype=np.float32) / 5000  # No two tie.
PAIRS = [
    {"prompt": "The sky is", "chosen": " blue in the day.", "rejected": " green."},
    {"prompt": "Count: 1 2", "chosen": " 3 4 5 6 7", "rejected": " 3 5"},
    {
        "prompt": "The cat is i",
        "chosen": "n the house",
        "rejected": "ll, and stays in bed all week",
    },
    {"prompt": "The sky is", "chosen": " wide.", "rejected": " a lid."},
]
CHAT_PAIRS = [
    {
        "prompt": [{"role": "user", "content": pair["prompt"]}],
        "chosen": [{"role": "assistant", "content": pair["chosen"]}],
        "rejected": [{"role": "assistant", "content": pair["rejected"]}],
    }
    for pair in PAIRS
]
# The five updates that TRL ran for the golden files, by the flag names that both share.
TRAINING = {
    "learning_rate": 1e-3,
    "warmup_steps": 2,
    "max_steps": 5,
    "beta": 0.2,
    "weight_decay": 0.1,
    "max_length": 32,
}

# Runs the command, and kills itself just before a file operation whose arguments match.
KILLED_AT = """
import os, re, signal, sys
from catto_jax.cli.main import main
event, pattern, *argv = sys.argv[1:]
def watch(name, args):
    if name == event and re.search(pattern, " ".join(map(str, args))):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
main(argv)
"""


def pairs_for(family):
    return PAIRS if family in ("llama2", "gemma1") else CHAT_PAIRS


def random_pairs(count, seed=0):
    """Plain pairs of unequal lengths, whose prompts begin alike."""
    rng = random.Random(seed)

    def words(most):
        return " " + " ".join(
            rng.choices(["the", "cat", "is", "in", "bed"], k=rng.randint(1, most))
        )

    return [
        {"prompt": f"Story{words(4)}:", "chosen": f"{words(5)}.", "rejected": f"{words(5)}?"}
        for _ in range(count)
    ]


def questions(count):
    return [
        {"id": f"q{i}", "question": f"{i} mod 3?", "choices": ["0", "1", "2"], "answer": i % 3}
        for i in range(count)
    ]


def random_questions(count, seed=0):
    rng = np.random.RandomState(seed)
    sizes = rng.randint(2, 5, count).tolist()
    return [
        {"question": str(rng.randint(10**6)), "choices": list("wxyz"[:n]), "answer": rng.randint(n)}
        for n in sizes
    ]


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(run, name="loss"):
    return [line[name] for line in read_jsonl(run / "metrics.jsonl")]


def _shapes(config):
    size = config.get("head_dim", HIDDEN // HEADS)
    q, kv = HEADS * size, config["num_key_value_heads"] * size
    linear = {
        "self_attn.q_proj": (q, HIDDEN),
        "self_attn.k_proj": (kv, HIDDEN),
        "self_attn.v_proj": (kv, HIDDEN),
        "self_attn.o_proj": (HIDDEN, q),
        "mlp.gate_proj": (MLP, HIDDEN),
        "mlp.up_proj": (MLP, HIDDEN),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
    if "sliding_window" in config:
        norms |= {"pre_feedforward_layernorm": HIDDEN, "post_feedforward_layernorm": HIDDEN}
    if config["model_type"] == "gemma3_text":
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    layer = {f"{name}.weight": shape for name, shape in linear.items()}
    layer |= {f"{name}.weight": (width,) for name, width in norms.items()}
    if config.get("mlp_bias"):
        layer |= {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config.get("tie_word_embeddings", config["model_type"] != "llama"):
        shapes["lm_head.weight"] = (VOCAB, HIDDEN)
    for i in range(LAYERS):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_tokenizer(folder, template=TEMPLATE):
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_talker(folder, family):
    """With tied embeddings, a random model would only repeat its last token."""
    return write_model(folder, family, tie_word_embeddings=False)


def write_model(folder, family, *, seed=0, template=TEMPLATE, **overrides):
    config = _COMMON | FAMILIES[family] | overrides
    weights = {}
    for name, shape in _shapes(config).items():
        noise = np.random.RandomState(zlib.crc32(name.encode()) ^ seed).randn(*shape)
        centre = "norm" in name and config["model_type"] == "llama"
        weights[name] = (centre + 0.2 * noise).astype(np.float32)
    if family == "gemma3_multimodal":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
        config = {"model_type": "gemma3", "text_config": config, "vision_config": vision}
        config["mm_tokens_per_image"] = 4
        weights = {f"language_model.{name}": value for name, value in weights.items()}
        weights["multi_modal_projector.mm_soft_emb_norm.weight"] = np.zeros(8, np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, template)
    return folder
