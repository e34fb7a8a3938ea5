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
from trl.experimental import cpo

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import tiny  # noqa: E402

LOGGED = ["loss", "grad_norm", "learning_rate", "logps/chosen", "logps/rejected"]
LOGGED += [f"rewards/{name}" for name in ("chosen", "rejected", "margins")]
VERSIONS = {module.__name__: module.__version__ for module in (torch, transformers, trl)}
LOSS_TYPES = {
    "sigmoid": {"loss_type": "sigmoid"},
    "ipo": {"loss_type": "ipo"},
    "hinge": {"loss_type": "hinge"},
    "robust": {"loss_type": "robust", "label_smoothing": 0.1},
    "sigmoid_norm": {"loss_type": "sigmoid_norm"},
    "apo_zero": {"loss_type": "apo_zero"},
    "simpo": {"loss_type": "simpo"},
    "simpo_smoothed": {"loss_type": "simpo", "label_smoothing": 0.1},
}


def load(folder):
    # Only eager attention applies Gemma 2's soft-cap.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def settings(folder, **extra):
    return {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        **tiny.TRAINING,
        **extra,
    }


def dpo_trainer(folder, family, **extra):
    return trl.DPOTrainer(
        load(folder),
        ref_model=load(folder),
        args=trl.DPOConfig(**settings(folder, **extra)),
        train_dataset=Dataset.from_list(tiny.pairs_for(family)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )


def simpo_trainer(folder, family, **extra):
    """It is fed DPOTrainer's tokens, as its own have a second EOS after a chat's last turn."""
    trainer = cpo.CPOTrainer(
        load(folder),
        args=cpo.CPOConfig(**settings(folder, cpo_alpha=0, **extra)),
        train_dataset=Dataset.from_list(tiny.pairs_for(family)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    rows = []
    for tokens in dpo_trainer(folder, family).train_dataset:
        prompt, row = tokens["prompt_ids"], {}
        for side in ("chosen", "rejected"):
            whole = (prompt + tokens[f"{side}_ids"])[: tiny.TRAINING["max_length"]]
            row[f"{side}_input_ids"], row[f"{side}_attention_mask"] = whole, [1] * len(whole)
            row[f"{side}_labels"] = [-100] * len(prompt) + whole[len(prompt) :]
        rows.append(row)
    trainer.train_dataset = Dataset.from_list(rows)
    return trainer


def five_updates(trainer):
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return {name: [line[name] for line in lines] for name in LOGGED}


def loss_types(folder):
    """Each case's flags beside those of `tiny.TRAINING`, and what TRL logged."""
    cases = {}
    for name, flags in LOSS_TYPES.items():
        make = simpo_trainer if flags["loss_type"] == "simpo" else dpo_trainer
        cases[name] = {"flags": flags, "logged": five_updates(make(folder, "llama3", **flags))}
    return {"versions": VERSIONS, "simpo_gamma": cpo.CPOConfig.simpo_gamma, "cases": cases}


def write_json(name, value):
    (HERE / name).write_text(json.dumps(value, indent=1) + "\n")


def main():
    logits = {}
    updates = {"versions": VERSIONS}
    with tempfile.TemporaryDirectory() as scratch:
        for family in tiny.FAMILIES:
            folder = tiny.write_model(Path(scratch, family), family)
            with torch.no_grad():
                logits[family] = load(folder)(torch.tensor([tiny.TOKENS])).logits[0].numpy()
            if family != "gemma3_multimodal":
                updates[family] = five_updates(dpo_trainer(folder, family))
        write_json("trl_loss_types.json", loss_types(Path(scratch, "llama3")))
    save_file(logits, HERE / "logits.safetensors")
    write_json("trl_updates.json", updates)


if __name__ == "__main__":
    main()
