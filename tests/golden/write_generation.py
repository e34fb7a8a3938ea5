"""Writes what transformers' `generate` gives, one prompt at a time. Run it with `make golden`."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from write import HERE, load, tiny


def continuations(model, prompts, new, beams, **settings):
    def tokens(prompt, beams):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": new, "num_beams": beams, "do_sample": False, **settings}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return whole[0, len(prompt) :].tolist()

    return {name: [tokens(p, n) for p in prompts] for name, n in (("greedy", 1), ("beam", beams))}


def truncated():
    logits = torch.tensor(tiny.LOGITS)[None]
    top_k, top_p = transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.6)
    kept = {"0,0.6": top_p(None, logits), "9,1": top_k(None, logits)}
    kept["9,0.6"] = top_p(None, kept["9,1"])
    return {name: each[0].isfinite().nonzero()[:, 0].tolist() for name, each in kept.items()}


def main():
    found = {"version": transformers.__version__, "truncated": truncated()}
    with tempfile.TemporaryDirectory() as scratch:
        for family in ("llama3", "gemma1", "gemma2", "gemma3"):
            model = load(tiny.write_talker(Path(scratch, family), family))
            found[family] = continuations(
                model, tiny.PROMPTS, tiny.NEW_TOKENS, tiny.BEAMS, eos_token_id=tiny.STOPS
            )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.REAL_MODEL)
    chats = [[{"role": "user", "content": text}] for text in tiny.REAL_QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    found["real"] = {"prompts": prompts} | continuations(load(tiny.REAL_MODEL), prompts, 20, 4)
    (HERE / "generation.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
