"""Checks folded exports in plain transformers and PEFT. `make check-exports`.

python tests/golden/check_folded.py PEER_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import exported

import tiny

PEER = """
import json, sys, warnings
import peft, torch, transformers
warnings.filterwarnings("error", module="peft")  # As of a weight that it does not find.
tokens, temperature, cases = json.load(sys.stdin)

def logits(kind, folder):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens])).logits[0].detach()

worst, plain = 0, transformers.AutoModelForCausalLM
for name, (start, whole, adapter) in cases.items():
    wanted = (logits(plain, start) / temperature).log_softmax(-1)
    found = logits(plain, whole), logits(peft.AutoPeftModelForCausalLM, adapter)
    gaps = [(each.log_softmax(-1) - wanted).abs().max().item() for each in found]
    print(f"{name:<12} whole {gaps[0]:.1e}  adapter {gaps[1]:.1e}")
    worst = max(worst, *gaps)
sys.exit(not worst < 1e-3)
"""


def main(peer_python, root):
    families = ("llama2", "llama3", "gemma3", "qwen3")
    starts = {name: tiny.write_model(root / name / "start", name) for name in families}
    cases = {
        name: [str(each) for each in (start, *exported.write_folded(start, root / name))]
        for name, start in (starts | {"smollm2": tiny.REAL_MODEL}).items()
    }
    jobs = json.dumps([tiny.TOKENS, exported.TEMPERATURE, cases])
    return subprocess.run([peer_python, "-c", PEER], input=jobs, text=True).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], Path(scratch)))
