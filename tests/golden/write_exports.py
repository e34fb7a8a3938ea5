"""Checks that transformers 4 and 5 load our exports and agree with us. `make check-exports`.

    python tests/golden/write_exports.py PEER_PYTHON FOLDER_WITH_TRANSFORMERS_4

If they do, `exports.json` keeps the settings that they read, for the tests to compare.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

TEXTS = ["Hello, the world in 2024!", " A\n\n  b\tÉté 你好 don't CamelCase 12345 </s><|im_end|> x"]
CHAT = [{"role": "user", "content": " Hi, 1234"}, {"role": "assistant", "content": "Hello."}]
TOLERANCE = 3e-4


def tokenized(tokenizer):
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    return {
        "ids": ids,
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "inputs": sorted(tokenizer(TEXTS[0])),
        "chat": tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"],
        "template": tokenizer.chat_template,
        "special": sorted(set(tokenizer.all_special_ids)),
        "named": [getattr(tokenizer, f"{n}_token", None) for n in ("bos", "eos", "pad", "image")],
        "padding": tokenizer.padding_side,
        "size": len(tokenizer),
    }


def as_peer(root):
    import torch
    import transformers

    failed = False
    for name, ours in json.loads((root / "ours.json").read_text()).items():
        if name.startswith("gemma4") and transformers.__version__.startswith("4."):
            continue
        found = tokenized(transformers.AutoTokenizer.from_pretrained(root / name))
        faults = [f"{k}: {v} for {ours[k]}" for k, v in found.items() if v != ours[k]]
        gap = 0.0
        if "logps" in ours:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                root / name, dtype=torch.float32, attn_implementation="eager"
            )
            tokens = torch.tensor(ours["tokens"])
            with torch.no_grad():
                table = model(tokens[None]).logits[0, :-1].log_softmax(-1)
            logps = table[range(len(table)), tokens[1:]]
            gap = (logps - torch.tensor(ours["logps"])).abs().max().item()
            ends = torch.tensor(model.generation_config.eos_token_id).reshape(-1).tolist()
            faults += [] if set(ends) == set(ours["ends"]) else [f"ends: {ends}"]
        failed |= bool(faults) or gap > TOLERANCE
        print(f"transformers {transformers.__version__}  {name:<27}{gap:.1e}", *faults)
    return failed


def main(python, transformers_4):
    import exported
    import numpy as np

    import catto_jax
    from catto_jax.inference.responses import stop_tokens

    import shipped
    import tiny

    root, ours, read = Path(tempfile.mkdtemp()), {}, {}
    starts = {name: exported.write_start(root / "starts" / name, name) for name in exported.CASES}
    for name, start in (starts | {"smollm2": tiny.REAL_MODEL}).items():
        model = catto_jax.load(start, dtype="float32")
        model.save(root / name)
        ours[name] = tokenized(model.encoder.tokenizer) | {
            "tokens": tiny.TOKENS,
            "logps": shipped.token_logps(model.for_scoring()).tolist(),
            "ends": np.flatnonzero(stop_tokens(model, one_line=False)).tolist(),
        }
        exported.write_adapter(model, root / f"{name}_adapter")
        ours[f"{name}_adapter"] = tokenized(model.encoder.tokenizer)
        if name in starts:
            read[name] = exported.settings(root / name)
    (root / "ours.json").write_text(json.dumps(ours))
    codes = [
        subprocess.call([python, __file__, root], env=os.environ | {"PYTHONPATH": path})
        for path in (transformers_4, "")
    ]
    if any(codes):
        sys.exit(f"They differ. The exports are in {root}.")
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(each)}" for name, each in read.items())
    Path(__file__).with_name("exports.json").write_text(f"{{\n{lines}\n}}\n")
    shutil.rmtree(root)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else as_peer(Path(sys.argv[1])))
