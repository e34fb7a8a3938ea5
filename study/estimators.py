"""Runs what study/predictions lacks of the table in docs/estimating.md. The same command resumes.

    python study/estimators.py FOLDER

FOLDER holds litcab/sciq/, of LitCab's benchmark, and graded_replies/triviaqa.jsonl, of EVOUNA.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from catto_jax.runtime import files

ROOT = Path(__file__).parents[1]
WORK, PREDICTIONS = ROOT / "runs/estimators", ROOT / "study/predictions/estimators"
QUESTIONS, SHOTS, TO_FIT = 500, 4, 500
KEPT = ("id", "text", "correct", "confidence", "no_confidence", "scores")


def jsonl(path: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, files.read_text(path).strip().split("\n"))]


def sciq(data: Path) -> tuple[Path, Path]:
    """The questions and the shots."""
    lines = files.read_text(data / "litcab/sciq/test.txt").splitlines(True)
    files.write_text(WORK / "sciq_test.txt", "".join(lines[: 3 * QUESTIONS]))
    return WORK / "sciq_test.txt", data / "litcab/sciq/train.csv"


def triviaqa(data: Path) -> tuple[Path, Path]:
    """Many aliases are far-fetched. So a shot's answer is a short reply that was judged right."""
    rows = jsonl(data / "graded_replies/triviaqa.jsonl")
    asked = dict([*{row["question"]: row["answers"] for row in rows}.items()][:QUESTIONS])
    short = [x for x in rows if x["right"] and x["reply"] in x["answers"]]
    shots = [{"question": x["question"], "answer": x["reply"]} for x in short]
    paths = WORK / "triviaqa_test.jsonl", WORK / "triviaqa_shots.jsonl"
    files.write_jsonl(paths[0], [{"question": k, "answers": v} for k, v in asked.items()])
    files.write_jsonl(paths[1], [x for x in shots if x["question"] not in asked][:SHOTS])
    return paths


def keep(name: str, written: Path, command: str, config: str, **flags: object) -> None:
    """Without the questions, which are not ours to copy."""
    if (kept := PREDICTIONS / f"{name}.jsonl").exists():
        return
    if not written.exists():
        spelled = [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run(["catto", command, f"--flagfile={ROOT / config}", *spelled], check=True)
    files.write_jsonl(kept, [{k: line[k] for k in KEPT if k in line} for line in jsonl(written)])


def main(data: Path) -> None:
    for task in (sciq, triviaqa):
        (questions, shots), output = task(data), WORK / f"{task.__name__}.jsonl"
        flags = {"data": questions, "shot_data": shots, "output": output}
        keep(task.__name__, output, "generate", "configs/study/estimators.cfg", **flags)
    (questions, training), folder = sciq(data), WORK / "litcab"
    flags = {"train_data": training, "eval_data": questions, "output_dir": folder}
    less = {"max_train_rows": TO_FIT, "baselines": "platt"}
    keep("sciq_litcab", folder / "after.jsonl", "litcab", "configs/litcab_1_7b.cfg", **flags | less)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
