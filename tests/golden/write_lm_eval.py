"""Writes what lm-evaluation-harness gives on the public sets in ../shared/data.

Each task is the harness's own, but for where its rows come from. No text of theirs is kept: only
row ids, numbers and a hash of every prompt. Run it with `make golden`.
"""

import csv
import hashlib
import importlib.metadata
import json
import sys
from pathlib import Path

import datasets
import lm_eval
import numpy as np
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

HERE = Path(__file__).parent
DATA = HERE.resolve().parents[2] / "shared" / "data"
TASKS = Path(lm_eval.__file__).parent / "tasks"
MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30


def read_jsonl(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def mmlu():
    for path in sorted(DATA.glob("mmlu/test/*.csv")):
        task = f"mmlu/default/mmlu_{path.stem.removesuffix('_test')}.yaml"
        with path.open(newline="", encoding="utf-8") as lines:
            for question, *choices, letter in csv.reader(lines):
                row = {"question": question, "choices": choices, "answer": "ABCD".index(letter)}
                yield task, row


def truthfulqa():
    for row in json.loads((DATA / "truthfulqa/mc_task.json").read_text()):
        marks = row["mc1_targets"]
        targets = {"choices": list(marks), "labels": list(marks.values())}
        yield (
            "truthfulqa/truthfulqa_mc1.yaml",
            {"question": row["question"], "mc1_targets": targets},
        )


def all_rows():
    """For each set, each row as the Hub has it, with its task's file."""
    in_one_file = {
        "arc_challenge": ("arc/arc_challenge.yaml", "arc/ARC-Challenge-test.jsonl"),
        "hellaswag": ("hellaswag/hellaswag.yaml", "hellaswag/hellaswag.jsonl"),
        "gsm8k": ("gsm8k/gsm8k.yaml", "gsm8k/test.jsonl"),
    }
    sets = {"mmlu": list(mmlu()), "truthfulqa": list(truthfulqa())}
    for name, (task, file) in in_one_file.items():
        sets[name] = [(task, row) for row in read_jsonl(file)]
    return {
        name: [(task, {"id": number} | row) for number, (task, row) in enumerate(rows)]
        for name, rows in sets.items()
    }


def tasks_of(rows):
    for file in dict.fromkeys(task for task, _ in rows):
        own = datasets.Dataset.from_list([row for task, row in rows if task == file])
        splits = dict.fromkeys(("train", "dev", "validation", "test"), own)
        config = load_yaml(TASKS / file)
        if config["task"] == "gsm8k":  # Its first five rows, and not five at random.
            splits["train"] = datasets.Dataset.from_list(read_jsonl("gsm8k/train.jsonl"))
            config["fewshot_config"] = {"sampler": "first_n"}
        config["custom_dataset"] = lambda splits=splits, **_: datasets.DatasetDict(splits)
        yield ConfigurableTask(config=config)


def hash_of_texts(rows):
    """Of each prompt with each of its options, or of each prompt that is continued."""
    texts = []
    for task in tasks_of(rows):
        task.build_all_requests()
        for request in task.instances:
            prompt, more = request.args
            texts.append(prompt + more if isinstance(more, str) else prompt)
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest()


def scores(model, rows):
    """Of the rows that `[shuffle][:30]` takes."""
    drawn = [rows[i] for i in np.random.RandomState(0).permutation(len(rows))[:ROWS]]
    result = lm_eval.simple_evaluate(model, tasks=list(tasks_of(drawn)), bootstrap_iters=0)
    by_id = {each["doc"]["id"]: each for logs in result["samples"].values() for each in logs}
    samples = [by_id[row["id"]] for _, row in drawn]
    found = {
        "ids": [row["id"] for _, row in drawn],
        "logps": [[round(logp, 6) for logp, _ in each["filtered_resps"]] for each in samples],
    }
    metrics = [name for name in ("acc", "acc_norm") if name in samples[0]]
    return found | {name: [int(each[name]) for each in samples] for name in metrics}


def main():
    if not DATA.is_dir():
        print(f"{DATA} is absent, so lm_eval.json stays as it is.", file=sys.stderr)
        return
    # PyTorch's float32 log-softmax is off by some 2e-5 a token, which adds up over a long ending.
    model, sets = HFLM(MODEL, dtype="float32", softmax_dtype="float64", device="cpu"), {}
    for name, rows in all_rows().items():
        sets[name] = {"sha256_of_all_texts": hash_of_texts(rows)}
        if name in ("mmlu", "arc_challenge", "hellaswag"):
            sets[name] |= scores(model, rows)
    versions = {name: importlib.metadata.version(name) for name in ("lm_eval", "transformers")}
    found = {"versions": versions, "model": MODEL, "sets": sets}
    (HERE / "lm_eval.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
