"""Writes what transformers' `generate` gives on real weights. Run it with `make golden`."""

import json

import torch
import transformers
from write import HERE, continuations, load, tiny


def truncated():
    logits = torch.tensor(tiny.LOGITS)[None]
    top_k, top_p = transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.6)
    kept = {"0,0.6": top_p(None, logits), "9,1": top_k(None, logits)}
    kept["9,0.6"] = top_p(None, kept["9,1"])
    return {name: each[0].isfinite().nonzero()[:, 0].tolist() for name, each in kept.items()}


def main():
    found = {"version": transformers.__version__, "truncated": truncated()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.REAL_MODEL)
    chats = [[{"role": "user", "content": text}] for text in tiny.REAL_QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    found["real"] = {"prompts": prompts} | continuations(load(tiny.REAL_MODEL), prompts, 20, 4)
    (HERE / "generation.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
