"""Tiny Hugging Face folders with seeded random weights, one for each model family, and tiny data.

Each file in `golden/families` describes one, with what transformers and TRL computed on it. The
tests and `golden/write.py` both build their models here, so no weights are committed. Configs use
the older, flat RoPE fields, as the real checkpoints on the Hub do.
"""

import base64
import json
import random
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB, HIDDEN, MLP, HEADS, LAYERS = 272, 32, 48, 4, 3
SPECIAL = ["<pad>", "<s>", "</s>", "<turn>"]
MERGES = [("Ġ", letter) for letter in "ABCDt"] + [("h", "e"), ("Ġt", "he"), ("i", "n")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a\n{% endif %}"
)

COMMON = {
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
FAMILY_FOLDER = Path(__file__).parent / "golden" / "families"
FAMILIES = {
    path.stem: json.loads(path.read_text()) for path in sorted(FAMILY_FOLDER.glob("*.json"))
}
TEXT_FAMILIES = [name for name, family in FAMILIES.items() if "outer_config" not in family]

# As each is published: how the text model's names begin, and a tensor of another model.
_MULTIMODAL = {
    "gemma3": ("language_model.model.", "multi_modal_projector.mm_soft_emb_norm.weight"),
    "gemma4": ("model.language_model.", "model.embed_vision.embedding_projection.weight"),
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


def golden_logits(family):
    """What transformers gives for `TOKENS`."""
    return np.frombuffer(base64.b64decode(FAMILIES[family]["logits"]), "<f4").reshape(-1, VOCAB)


def sketch(tensor):
    """Its norm, and its length along two random directions, each of about that size."""
    directions = np.random.RandomState(0).randn(2, tensor.size)
    return [float(f"{x:.7g}") for x in (np.linalg.norm(tensor), *directions @ tensor.ravel())]


def shapes_of(config, layout):
    size = config.get("head_dim", HIDDEN // HEADS)
    q, kv = HEADS * size, config["num_key_value_heads"] * size
    modules = {"q_proj": (q, HIDDEN), "k_proj": (kv, HIDDEN), "v_proj": (kv, HIDDEN)}
    modules |= {"o_proj": (HIDDEN, q), "q_norm": (size,), "k_norm": (size,)}
    modules |= {"gate_proj": (MLP, HIDDEN), "up_proj": (MLP, HIDDEN), "down_proj": (HIDDEN, MLP)}
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
    if not config.get("tie_word_embeddings", layout["tied"]):
        shapes["lm_head.weight"] = (VOCAB, HIDDEN)
    if "other_tensors" in layout:
        return shapes | layout["other_tensors"]
    for name in layout["layer_tensors"]:
        *_, module, kind = f".{name}".split(".")
        shape = modules.get(module, (HIDDEN,))
        for i in range(LAYERS):
            shapes[f"model.layers.{i}.{name}"] = shape[:1] if kind == "bias" else shape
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
    config, layout = COMMON | FAMILIES[family]["config"] | overrides, FAMILIES[family]["layout"]
    weights = {}
    for name, shape in shapes_of(config, layout).items():
        noise = np.random.RandomState(zlib.crc32(name.encode()) ^ seed).randn(*shape)
        centre = layout["neutral_norm"] if "norm" in name or "scal" in name else 0
        weights[name] = (centre + 0.2 * noise).astype(np.float32)
    if outer := FAMILIES[family].get("outer_config"):
        config = outer | {"text_config": config}
        prefix, other = _MULTIMODAL[outer["model_type"]]
        weights = {name.replace("model.", prefix, 1): value for name, value in weights.items()}
        weights[other] = np.zeros(8, np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder, template)
    return folder


def write_reciter(folder, steps, template=TEMPLATE, special=()):
    """A model whose next token follows from its last: `steps` lists the choices after each text.

    A text that is no token becomes one, of which there is room for four.
    """
    write_model(folder, "llama3", template=template, tie_word_embeddings=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = dict.fromkeys(text for last, nexts in steps.items() for text in (last, *nexts))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(
        [text for text in texts if len(text) > 1 and text not in SPECIAL + [*special]]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {text: tokenizer.encode(text, add_special_tokens=False).ids[0] for text in texts}

    weights = load_file(folder / "model.safetensors")
    for name in weights:
        weights[name] /= 32 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    weights["model.norm.weight"][:] = 1
    for axis, (last, nexts) in enumerate(steps.items()):
        weights["model.embed_tokens.weight"][ids[last]] = np.eye(HIDDEN)[axis]
        weights["lm_head.weight"][[ids[text] for text in nexts], axis] += 3
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_stater(folder):
    """It gives a letter and says that it is 90% sure, as DCA asks."""
    stating = "\nProbability: "
    steps = {"\n": ["Answer: "], "Answer: ": "ABC", **{letter: [stating] for letter in "ABC"}}
    return write_reciter(folder, steps | {stating: ["90%"], "90%": ["</s>"]})
