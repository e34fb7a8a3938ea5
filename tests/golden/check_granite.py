"""Checks Granite's published mixture against transformers, in float32. `make check-exports`.

python tests/golden/check_granite.py PEER_PYTHON
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import catto_jax as catto
from catto_jax.data.examples import usable_pairs
from catto_jax.data.readers.sources import read_records
from catto_jax.data.settings import DataSettings
from catto_jax.inference.forward import token_stats
from catto_jax.store import NO_STORE

MODEL, TOLERANCE, NEW_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 1e-3, 16
PAIRS = Path(__file__).parents[1] / "oracle" / "chat.jsonl"
QUESTION = "Give me a tip on how to sleep well at night."
PEER = """
import json, sys, torch, transformers
name, sequences, prompt, new = json.load(sys.stdin)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
logps = []
for ids, count in sequences:
    with torch.no_grad():
        table = model(torch.tensor([ids[:-1]])).logits[0, -count:].log_softmax(-1)
    logps.append(table[range(count), ids[-count:]].tolist())
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
asked = tokenizer(prompt, return_tensors="pt")
written = model.generate(**asked, max_new_tokens=new, do_sample=False)[0, len(asked.input_ids[0]) :]
print(json.dumps([logps, tokenizer.decode(written, skip_special_tokens=True)]))
"""


def main(peer_python):
    model = catto.load(MODEL, dtype="float32")
    records = read_records(str(PAIRS), DataSettings())
    pairs, _ = usable_pairs(PAIRS.name, records, model.encoder, 512, NO_STORE, 0)
    ours = [
        x.target_logp for own in token_stats(model.for_scoring(), pairs, "scoring") for x in own
    ]
    (line,) = catto.generate(model, [QUESTION], max_new_tokens=NEW_TOKENS, temperature=0)
    sequences = [([*x.prompt.tolist(), *y.tolist()], len(y)) for x in pairs for y in x.responses]
    jobs = json.dumps([MODEL, sequences, line["prompt"], NEW_TOKENS])
    theirs, text = json.loads(
        subprocess.check_output([peer_python, "-c", PEER], input=jobs.encode())
    )
    gaps = [a - np.array(b) for a, b in zip(ours, theirs, strict=True)]
    of_token, of_sum = np.abs(np.concatenate(gaps)).max(), max(abs(each.sum()) for each in gaps)
    print(f"{sum(map(len, gaps))} tokens: {of_token:.1e} in a token, {of_sum:.1e} in a response")
    print(repr(line["text"]), repr(text), sep="\n")
    return max(of_token, of_sum) > TOLERANCE or line["text"].strip() != text.strip()


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1])))
