"""Writes the golden files from transformers and TRL. Run it with `make golden`."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from safetensors.numpy import save_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import tiny  # noqa: E402

LOGGED = ["loss", "grad_norm", "learning_rate", "logps/chosen", "logps/rejected"]
LOGGED += [f"rewards/{name}" for name in ("chosen", "rejected", "margins")]


def load(folder):
    # Only eager attention applies Gemma 2's soft-cap.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def trl_updates(folder, family):
    config = trl.DPOConfig(
        output_dir=str(folder / "run"),
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **tiny.TRAINING,
    )
    trainer = trl.DPOTrainer(
        load(folder),
        ref_model=load(folder),
        args=config,
        train_dataset=Dataset.from_list(tiny.pairs_for(family)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return {name: [line[name] for line in lines] for name in LOGGED}


def main():
    logits = {}
    updates = {"versions": {m.__name__: m.__version__ for m in (torch, transformers, trl)}}
    with tempfile.TemporaryDirectory() as scratch:
        for family in tiny.FAMILIES:
            folder = tiny.write_model(Path(scratch, family), family)
            with torch.no_grad():
                logits[family] = load(folder)(torch.tensor([tiny.TOKENS])).logits[0].numpy()
            if family != "gemma3_multimodal":
                updates[family] = trl_updates(folder, family)
    save_file(logits, HERE / "logits.safetensors")
    (HERE / "trl_updates.json").write_text(json.dumps(updates, indent=1) + "\n")


if __name__ == "__main__":
    main()
