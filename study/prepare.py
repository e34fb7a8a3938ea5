"""Draws the study's rows from the public data sets. docs/study.md says what FOLDER holds."""

import argparse
import html
import json
import random
from pathlib import Path

from catto_jax.runtime import files

SENTIMENTS = ["very negative", "negative", "neutral", "positive", "very positive"]
RELATIONS = {"entailment": "yes", "neutral": "maybe", "contradiction": "no"}
MOST_WORDS = 80  # Of an Amazon review, and of an UltraFeedback prompt.


def lines(path: Path) -> list[str]:
    return files.read_text(path).strip().split("\n")


def drawn(rows: list[dict], count: int) -> list[dict]:
    draw = random.Random(0).random
    return sorted(rows, key=lambda _: draw())[:count]


def review(text: str, stars: float) -> dict:
    return {"question": text, "choices": SENTIMENTS, "answer": int(stars) - 1}


def inference(premise: str, hypothesis: str, answer: int) -> dict:
    question = f"Premise: {premise}\nHypothesis: {hypothesis}"
    return {"question": question, "choices": [*RELATIONS.values()], "answer": answer}


def sst5(data: Path) -> dict[str, list[dict]]:
    def read(split: str) -> list[dict]:
        cells = (line.split("\t") for line in lines(data / f"sst5/sst_{split}.txt"))
        return [review(text, int(label[-1])) for label, text in cells]

    amazon = map(json.loads, lines(data / "amazon_reviews/reviews.jsonl"))
    reviews = [review(html.unescape(row["reviewText"]), row["overall"]) for row in amazon]
    short = [row for row in reviews if 0 < len(row["question"].split()) <= MOST_WORDS]
    return {
        "train": drawn(read("train"), 1600),
        "validation": drawn(read("dev"), 600),
        "test": drawn(read("test"), 1500),
        "shifted": drawn(short, 400),
    }


def snli(data: Path) -> dict[str, list[dict]]:
    def read(split: str) -> list[dict]:
        cells = (line.split("\t") for line in lines(data / f"snli/{split}.tsv")[1:])
        return [inference(premise, hypothesis, int(label)) for premise, hypothesis, label in cells]

    cells = (line.split("\t") for line in lines(data / "mnli/mnli_matched.tsv"))
    mnli = [inference(*texts, [*RELATIONS].index(label)) for label, *texts in cells]
    known = read("validation")  # Rows that share a premise are neighbours, so it is cut, not drawn.
    return {
        "train": known[:1600],
        "validation": known[-400:],
        "test": drawn(read("test"), 1000),
        "shifted": drawn(mnli, 400),
    }


def ultrafeedback(data: Path) -> dict[str, list[dict]]:
    def read(split: str) -> list[dict]:
        rows = map(json.loads, lines(data / f"ultrafeedback/{split}_clean.jsonl"))
        return [
            {name: row[name] for name in ("prompt", "chosen", "rejected")}
            for row in rows
            if row["metadata"]["score_chosen"] > row["metadata"]["score_rejected"]
            and len(row["prompt"].split()) <= MOST_WORDS
        ]

    return {"train": drawn(read("train"), 240), "test": drawn(read("eval"), 100)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    for task in (sst5, snli, ultrafeedback):
        for split, rows in task(args.folder).items():
            files.write_jsonl(args.output / task.__name__ / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
