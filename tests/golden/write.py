"""Writes the golden files from transformers and TRL. Run it with `make golden`.

Given names of files in `families`, it fills in only those. Each needs only its "config".
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from safetensors.numpy import load_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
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


def continuations(model, prompts, new, beams, **settings):
    """What `generate` gives, one prompt at a time."""

    def tokens(prompt, beams):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": new, "num_beams": beams, "do_sample": False, **settings}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return whole[0, len(prompt) :].tolist()

    return {name: [tokens(p, n) for p in prompts] for name, n in (("greedy", 1), ("beam", beams))}


def layout(config, folder):
    """Which weights transformers expects, so that `tiny` needs to know no family."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(tiny.COMMON | config))
    parsed = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(parsed)
    found = {"tied": parsed.tie_word_embeddings, "neutral_norm": model.model.norm.weight[0].item()}
    alike = found | {"layer_tensors": list(model.model.layers[0].state_dict())}
    model.save_pretrained(folder)  # In the layout that the family is published in.
    saved = {name: each.shape for name, each in load_file(folder / "model.safetensors").items()}
    if saved == tiny.shapes_of(tiny.COMMON | config, alike):
        return alike
    common = ("lm_head.weight", "model.embed_tokens.weight", "model.norm.weight")
    held = [name for name in model.state_dict() if name not in saved and name not in common]
    others = {name: shape for name, shape in saved.items() if name not in common}
    return found | {"other_tensors": others, "names_in_memory": held}


def balance(model):
    """transformers' balance loss of `tiny.TOKENS`, as the mean of each layer's own."""
    found = model(torch.tensor([tiny.TOKENS]), output_router_logits=True).router_logits
    sizes = model.config.num_local_experts, model.config.num_experts_per_tok
    return sum(load_balancing_loss_func((each,), *sizes).item() for each in found) / len(found)


def write_family(name, scratch):
    family, folder = tiny.FAMILIES[name], scratch / name
    family |= {"versions": VERSIONS, "layout": layout(family["config"], folder)}
    tiny.write_model(folder, name)
    if name in tiny.TEXT_FAMILIES:
        family["updates"] = five_updates(dpo_trainer(folder, name))
        talker = load(tiny.write_talker(folder / "talker", name))
        family["generation"] = continuations(
            talker, tiny.PROMPTS, tiny.NEW_TOKENS, tiny.BEAMS, eos_token_id=tiny.STOPS
        )
    if "num_experts_per_tok" in family["config"]:
        family["balance"] = balance(load(folder))
    with torch.no_grad():
        logits = load(folder)(torch.tensor([tiny.TOKENS])).logits[0].numpy()
    family["logits"] = base64.b64encode(logits.astype("<f4").tobytes()).decode()
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in family.items()]
    (tiny.FAMILY_FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(names):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or tiny.FAMILIES:
            write_family(name, Path(scratch))
        if not names:
            found = loss_types(Path(scratch, "llama3"))
            (HERE / "trl_loss_types.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
