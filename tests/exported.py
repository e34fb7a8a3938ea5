"""The models whose exports `golden/write_exports.py` gives to transformers 4 and 5."""

import dataclasses
import json
import string
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, processors

import catto_jax
from catto_jax.models import adapters, weights
from catto_jax.training.export import export
from catto_jax.training.settings import ExportSettings

import tiny

TEMPERATURE = 1.7
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
LIKE_GEMMA_3 = {
    "tokenizer_class": "GemmaTokenizer",
    "add_bos_token": True,
    "additional_special_tokens": ["<turn>"],
    "extra_special_tokens": {"image_token": "<unk>"},
}
# Each has a family, changes to its config and, for a SentencePiece tokenizer, its settings.
CASES = {name: (name, {}, None) for name in tiny.FAMILIES} | {
    "linear": ("llama2", {"rope_scaling": {"type": "linear", "factor": 4.0}}, None),
    "yarn": ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8, "attention_factor": 1.3}}, None),
    "no_window": ("mistral", {"sliding_window": None}, None),
    "llama_pieces": ("llama2", {}, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
    "mistral_pieces": ("mistral", {}, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "gemma_pieces": ("gemma3", {"eos_token_id": [2, 3]}, LIKE_GEMMA_3),
}


def write_start(folder, name):
    family, changes, pieces = CASES[name]
    tiny.write_model(folder, family, **changes)
    if pieces:
        texts = [*tiny.SPECIAL, "<unk>", "<mask>", "▁", *string.ascii_letters, "▁t", "he", "▁A"]
        merges = [("▁", "t"), ("h", "e"), ("▁", "A")]
        vocabulary = {text: i for i, text in enumerate(texts)}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Replace("▁", " ")
        tokenizer.add_special_tokens(texts[:6])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        tokenizer.save(str(folder / "tokenizer.json"))
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | pieces))
    return folder


def write_adapter(model, folder):
    """One with no weights, for its tokenizer."""
    spec = dataclasses.replace(model.spec, lora_rank=1, lora_alpha=1.0)
    with tempfile.TemporaryDirectory() as scratch:
        weights.save_description(model.source, model.encoder.tokenizer, Path(scratch))
        adapters.export({}, spec, adapters.Base.of(model.source), Path(scratch), folder, "float32")


def write_folded(start, folder):
    """The model and its adapter with `TEMPERATURE` folded in, from a run that changes nothing."""
    quick = {"lora_rank": 2, "max_steps": 1, "batch_size": 4, "dtype": "float32"}
    catto_jax.train(start, tiny.PAIRS, output_dir=folder / "run", learning_rate=0, **quick)
    stored = {"format_version": 1, "method": "temperature", "params": {"temperature": TEMPERATURE}}
    (folder / "temperature.json").write_text(json.dumps(stored))
    folding = {"run_dir": folder / "run", "calibrator": folder / "temperature.json", "fold": True}
    for name in ("whole", "adapter"):
        export(ExportSettings(**folding, output=folder / name, adapter=name == "adapter"))
    return folder / "whole", folder / "adapter"


def settings(folder):
    """Those of an export that the two versions of transformers would write otherwise."""
    config, tokenizer = (
        json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json")
    )
    kept = ("rope_theta", "rope_scal", "rope_local", "torch_", "tokenizer_class", "model_input")
    kept += ("num_experts", "global_head_dim", "num_global")
    return {
        name: value
        for name, value in (config | tokenizer).items()
        if name.startswith(kept) or name.endswith("special_tokens")
    }
