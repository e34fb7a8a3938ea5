"""How far PEFT with an exported adapter, and a model card's lines, are from our own figures."""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import catto_jax as catto
from catto_jax.training.export import export
from catto_jax.training.settings import ExportSettings

# Runs a card as it stands, and then has its functions score further questions.
PEER = """
import json, sys
code, rows = json.load(sys.stdin)
exec(code, names := {})
asked = [({"question": row["question"]}, row["choices"]) for row in rows]
print(json.dumps({
    "example": {"question": names["question"]["question"], "choices": names["options"]},
    "confidence": [names["confidence"], *(names["ask"](*each)[1] for each in asked)],
    "logits": [names["scores"](*each).tolist() for each in asked],
}))
"""


def sums(count: int, seed: int) -> list[dict]:
    draw, rows = np.random.RandomState(seed), []
    for a, b, right in zip(*draw.randint(1, 9, (2, count)), draw.randint(0, 4, count), strict=True):
        choices = [f"It is {a + b + i - right}." for i in range(4)]
        rows.append({"question": f"What is {a} + {b}?", "choices": choices, "answer": int(right)})
    return rows


def gaps(
    flags: argparse.Namespace, root: Path, method: str, adapter: bool, **training: object
) -> dict:
    run = catto.train(
        flags.model,
        sums(16, seed=0),
        eval_data={"sums": sums(24, seed=1)},
        output_dir=root / "run",
        **{"dtype": "float32", "batch_size": 4, "max_steps": 4, "warmup_steps": 0},
        **{"lora_rank": 8, "learning_rate": 1e-3} | training,
    )
    calibrator, rows = str(root / "calibrator.json"), sums(4, seed=2)
    catto.calibrate(root / "run/eval/sums/4.jsonl", method=method, output=calibrator)
    folder = root / "shipped"
    settings = {"run_dir": str(root / "run"), "output": str(folder), "calibrator": calibrator}
    export(ExportSettings(**settings, adapter=adapter))

    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    command = [str(Path(flags.peer_python).absolute()), "-c", PEER]
    printed = subprocess.check_output(
        command, input=json.dumps([code, rows]), text=True, cwd=folder
    )
    theirs = json.loads(printed.splitlines()[-1])

    def ours(model: object, questions: list[dict], field: str, **more: object) -> np.ndarray:
        asking = {"answer_by": training.get("answer_by"), "dtype": "float32"}
        return np.array([line[field] for line in catto.score(model, questions, **asking, **more)])

    logits = ours(run.model, rows, "logits")
    confidence = ours(run.model, [theirs["example"], *rows], "confidence", calibrator=calibrator)
    return {
        "log_probability_gap": np.abs(logits - theirs["logits"]).max(),
        "confidence_gap": np.abs(confidence - theirs["confidence"]).max(),
        "training_moved_log_probabilities": np.abs(
            logits - ours(flags.model, rows, "logits")
        ).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True, help="One with PyTorch and PEFT.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    cases = {
        "adapter": ("vector", True, {}),
        "adapter, last 2 layers, by text": (
            "temperature",
            True,
            {"lora_layers": 2, "answer_by": "text"},
        ),
        "merged, last 2 layers": ("platt", False, {"lora_layers": 2}),
    }
    for name, (method, adapter, training) in cases.items():
        with tempfile.TemporaryDirectory() as root:
            found = gaps(flags, Path(root), method, adapter, **training)
        print(json.dumps({"case": name, "method": method} | found), flush=True)


if __name__ == "__main__":
    main()
