"""Draws the study's rows from the public data sets. docs/study.md says what FOLDER holds."""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

from catto_jax.runtime import files

Rows = list[dict[str, Any]]

TRAIN, VALIDATION, TEST = 480, 200, 400
QUESTION_WORDS = 50  # The most in MMLU, with the options.
PAIRS, TEST_PAIRS = 176, 48


def lines(path: Path) -> list[str]:
    return files.read_text(path).strip().split("\n")


def jsonl(path: Path) -> Rows:
    return list(map(json.loads, lines(path)))


def drawn(rows: Rows, count: int) -> Rows:
    draw = random.Random(0).random
    return sorted(rows, key=lambda _: draw())[:count]


def splits(train: Rows, validation: Rows, test: Rows) -> dict[str, Rows]:
    return {
        "train": drawn(train, TRAIN),
        "validation": drawn(validation, VALIDATION),
        "test": drawn(test, TEST),
    }


def cut_in_three(rows: Rows) -> dict[str, Rows]:
    rows = drawn(rows, len(rows))
    return splits(rows[:TRAIN], rows[TRAIN : TRAIN + VALIDATION], rows[TRAIN + VALIDATION :])


def arc(data: Path) -> dict[str, Rows]:
    names = ("train", "validation", "test")
    return splits(*(jsonl(data / f"arc/ARC-Challenge-{name}.jsonl") for name in names))


def sciq(data: Path) -> dict[str, Rows]:
    """Only the 1,000 rows of its validation split are at hand, so 320 are left to test on."""
    return cut_in_three(jsonl(data / "sciq/validation.jsonl"))


def mmlu(data: Path) -> dict[str, Rows]:
    """It has no training split, so all three are drawn from its test split, each question once."""
    rows = {
        question: {"question": question, "choices": choices, "answer": "ABCD".index(letter)}
        for path in sorted((data / "mmlu/test").glob("*.csv"))
        for question, *choices, letter in csv.reader(files.read_text(path).splitlines(True))
        if len(" ".join([question, *choices]).split()) <= QUESTION_WORDS
    }
    return cut_in_three([*rows.values()])


def ultrafeedback(data: Path) -> dict[str, Rows]:
    """The shortest pairs of both files, whole, without those whose ratings tie."""
    rows = [
        {name: row[name] for name in ("prompt", "chosen", "rejected")}
        for split in ("train", "eval")
        for row in jsonl(data / f"ultrafeedback/{split}_clean.jsonl")
        if row["metadata"]["score_chosen"] > row["metadata"]["score_rejected"]
        and row["chosen"].strip() != row["rejected"].strip()
        and all(row[side].strip() for side in ("chosen", "rejected"))
    ]
    rows.sort(key=lambda row: sum(map(len, row.values())))
    rows = drawn(rows[:PAIRS], PAIRS)
    return {"train": rows[:-TEST_PAIRS], "test": rows[-TEST_PAIRS:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    for task in (mmlu, arc, sciq, ultrafeedback):
        for split, rows in task(args.folder).items():
            files.write_jsonl(args.output / task.__name__ / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
