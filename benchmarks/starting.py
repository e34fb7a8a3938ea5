"""How soon a run on many pairs makes its first update, at the start and after a stop.

The model is tiny, so that the figures are those of the data. See docs/speed.md.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from catto_jax.experiments.check.random_inputs import random_weights
from catto_jax.models import hub, weights
from catto_jax.models.decoder import Model
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Runs the command, and then prints how many bytes other processes sent it outside the updates.
COUNTING = """
import sys
from jax.experimental import multihost_utils as exchange
from catto_jax.cli.main import main
sizes = []
def counted(send):
    return lambda *args, **more: sizes.append((got := send(*args, **more)).nbytes) or got
exchange.process_allgather = counted(exchange.process_allgather)
exchange.broadcast_one_to_all = counted(exchange.broadcast_one_to_all)
code = main()
print(sum(sizes))
sys.exit(code)
"""


def write_model(folder: Path) -> None:
    tokenizer, description = hub.load_tokenizer(TOKENIZER), folder.with_name("description")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (config, tokenizer):
        part.save_pretrained(description)
    source = hub.open_files(str(description))
    spec = ModelSpec(source.architecture, make_mesh("", source.architecture))
    weights.export(Model(spec, random_weights(spec)), source, folder, "float32")


def write_pairs(path: Path, data: Path, count: int) -> None:
    lines = data.read_text(encoding="utf-8").strip().split("\n")
    with path.open("w") as many:
        for number in range(count):
            row = json.loads(lines[number % len(lines)])
            row["prompt"][-1]["content"] += f" ({number})"
            print(json.dumps(row), file=many)


def train(scratch: Path, processes: int, steps: int) -> dict[str, float]:
    """Until the update `steps` is logged, and the most that any process holds or receives."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", COUNTING, "train", f"--model={scratch}/model"]
    command += [f"--train_data={scratch}/pairs.jsonl", f"--output_dir={scratch}/run"]
    command += [f"--max_steps={steps}", "--batch_size=8", "--max_length=512", "--nosave_model"]
    command += ["--lr_scheduler_type=constant"]  # So that each restart may add an update.
    command += [f"--num_processes={processes}", f"--coordinator_address={address}"]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")}
    began, metrics = time.perf_counter(), scratch / "run" / "metrics.jsonl"
    children = [
        subprocess.Popen([*command, f"--process_id={i}"], env=env, stdout=subprocess.PIPE)
        for i in range(processes)
    ]
    while not metrics.exists() or metrics.read_text().count("\n") < steps:
        if os.waitid(os.P_PID, children[0].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            sys.exit("catto train failed")
        time.sleep(0.1)
    seconds = time.perf_counter() - began
    received = [int(child.stdout.read().split()[-1]) for child in children]
    peaks = [os.wait4(child.pid, 0)[2].ru_maxrss * 1024 for child in children]
    return {"seconds": seconds, "peak_gb": max(peaks) / 1e9, "received_mb": max(received) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="chat pairs, as JSON Lines")
    parser.add_argument("--pairs", type=int, default=10**6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model((scratch := Path(name)) / "model")
        write_pairs(scratch / "pairs.jsonl", args.data, args.pairs)
        result = {"file_gb": (scratch / "pairs.jsonl").stat().st_size / 1e9}
        result["start"] = train(scratch, 1, 1)
        for steps, processes in enumerate((1, 2, 4), 2):
            result[f"restart on {processes}"] = train(scratch, processes, steps)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
