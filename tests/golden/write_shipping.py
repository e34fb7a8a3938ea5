"""Writes what PEFT gives with our adapters, and what our model cards print. See `make golden`.

It runs beside catto_jax, and its argument is a Python that has PyTorch and PEFT. Each value is kept
with a hash of what gave it, so a test notices when an adapter or a card's code has changed.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import catto_jax as catto

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import shipped  # noqa: E402
import tiny  # noqa: E402

PEER = """
import contextlib, io, json, sys, warnings
import peft, torch, transformers
warnings.filterwarnings("error", module="peft")  # As of a weight that it does not find.
tokens, adapters, cards = json.load(sys.stdin)
found = {"version": peft.__version__, "adapters": [], "cards": []}
for folder in adapters:
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    table = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    found["adapters"].append(table[range(len(tokens) - 1), tokens[1:]].tolist())
for folder, code in cards:
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    found["cards"].append(float(printed.getvalue().split()[-1]))
print(json.dumps(found))
"""


def main(peer_python, root):
    adapters, cards = {}, {}
    for family, layers in shipped.ADAPTERS:
        folder = adapters[f"{family}/{layers}"] = root / f"{family}-{layers}"
        shipped.write_adapter(tiny.write_model(root / family, family), folder, layers)
    start = tiny.write_talker(root / "talker", "llama3")
    model = catto.load(start, dtype="float32")
    for name in shipped.CARDS:
        cards[name] = shutil.copytree(start, root / f"card-{name}")
        shipped.write_card(model, cards[name], name)

    codes = [(str(folder), shipped.code_of(folder)) for folder in cards.values()]
    jobs = json.dumps([tiny.TOKENS, list(map(str, adapters.values())), codes])
    found = json.loads(subprocess.check_output([peer_python, "-c", PEER], input=jobs, text=True))
    values = {"version": found["version"]}
    for (name, folder), logps in zip(adapters.items(), found["adapters"], strict=True):
        values[name] = [shipped.adapter_digest(folder), [round(each, 6) for each in logps]]
    for name, (_, code), confidence in zip(cards, codes, found["cards"], strict=True):
        values[name] = [shipped.digest(code), round(confidence, 7)]
    lines = ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in values.items())
    (HERE / "peft.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
