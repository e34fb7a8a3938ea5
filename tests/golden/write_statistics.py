"""Writes entropies, KLs and their gradients from transformers' whole logits. See `make golden`."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from write import HERE, VERSIONS, dpo_trainer, load

sys.path.insert(0, str(HERE.parent))
import tiny

FAMILIES = ("llama2", "gemma2")  # One untied, and one tied with a soft-cap.


def statistics(policy, reference, prompt, response):
    tokens = torch.tensor([(prompt + response)[: tiny.TRAINING["max_length"]]])
    ours, theirs = (
        each(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for each in (policy, reference)
    )
    ours, theirs = (torch.distributions.Categorical(logits=x) for x in (ours, theirs.detach()))
    return {
        "entropy": ours.entropy(),
        "ref_entropy": theirs.entropy(),
        "ref_confidence": theirs.probs.max(-1).values,
        "kl": torch.distributions.kl_divergence(ours, theirs),
    }


def of_family(family, root):
    folder = tiny.write_model(root / family, family)
    policy, reference = load(folder), load(tiny.write_model(root / "other", family, seed=1))
    responses = [
        statistics(policy, reference, row["prompt_ids"], row[f"{side}_ids"])
        for row in dpo_trainer(folder, family).train_dataset
        for side in ("chosen", "rejected")
    ]
    terms = {
        "exact_kl": [x["kl"].mean() for x in responses],
        "held_entropy": [(x["entropy"] - x["ref_entropy"]).square().mean() for x in responses],
    }
    for name in responses[0]:  # With a weight for each place, so that every token must be right.
        terms[f"by_place_{name}"] = [x[name] @ torch.arange(len(x[name])).cos() for x in responses]
    found = {}
    for name, values in terms.items():
        loss, gradients = torch.stack(values).mean(), {}
        if loss.requires_grad:
            names, weights = zip(*policy.named_parameters(), strict=True)
            both = zip(names, torch.autograd.grad(loss, weights, retain_graph=True), strict=True)
            gradients = {name: tiny.sketch(each.numpy()) for name, each in both}
        found[name] = {"loss": loss.item(), "gradients": gradients}
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {family: of_family(family, Path(scratch)) for family in FAMILIES}
    (HERE / "statistics.json").write_text(json.dumps({"versions": VERSIONS} | found) + "\n")
