"""Makes the study's pairs from the public data sets. docs/study_pairs.md says what FOLDER holds.

What a model decides, its margins and its samples, is kept in draws/. So every machine gets the same
pairs, however it rounds.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import catto_jax as catto
from catto_jax.inference.settings import GenerateSettings
from catto_jax.runtime import files, flag_files

Rows = list[dict[str, Any]]

REFERENCE, WEAK = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
DRAWS = Path(__file__).parent / "draws"
TRAIN, SHARES = 320, (30, 60, 90)
VALIDATION = (100, 80)  # Agreed pairs, and others.
PROMPT, REPLY = 400, 160  # The most characters, in UltraFeedback.

REASONER, REVIEWS, TEST_REVIEWS = "HuggingFaceTB/SmolLM2-360M-Instruct", 256, 160
ASKING = Path(__file__).parents[2] / "configs/study/pairs/set_reviews.cfg"
SHOTS = [
    {
        "question": "the plot drags and the jokes fall flat .",
        "answer": "negative",
        "shot_reply": "The writer was bored and did not laugh. The answer is negative.",
    },
    {
        "question": "a small story , told with warmth and wit .",
        "answer": "positive",
        "shot_reply": "The writer praises how it is told. The answer is positive.",
    },
]


def kept(name: str, compute: Callable[[], list[Any]]) -> list[Any]:
    if not (path := DRAWS / f"{name}.json").exists():
        files.write_text(path, json.dumps(compute(), indent=0) + "\n")
    return json.loads(files.read_text(path))


def usable(rows: Rows) -> Rows:
    """In a random order, with each prompt once."""
    rows = [x for x in rows if x["chosen"] and x["rejected"] and x["chosen"] != x["rejected"]]
    draw = random.Random(0).random
    return sorted({row["prompt"]: row for row in rows}.values(), key=lambda _: draw())


def opening(text: str) -> str:
    """The whole sentences that fit in `REPLY` or, where those are very short, the words."""
    if len(text := text.strip()) <= REPLY:
        return text
    ends = [end.end() for end in re.finditer(r"[.!?:](?=\s)", text[: REPLY + 1])]
    return text[: ends[-1]] if ends and ends[-1] >= 40 else text[:REPLY].rsplit(" ", 1)[0]


def polite(data: Path) -> dict[str, Rows]:
    """Training sets with each share of agreed pairs. No held-out pair is in any of them."""
    path = data / "raschka_preference/instruction-data-with-preference.json"
    rows = usable(
        [
            {"prompt": f"{row['instruction']}\n\n{row['input']}".strip()}
            | {side: row[side] for side in ("chosen", "rejected")}
            for row in json.loads(files.read_text(path))
        ]
    )

    def margins() -> list[float]:
        return [
            round(
                x["chosen_logp"] / x["chosen_tokens"] - x["rejected_logp"] / x["rejected_tokens"], 3
            )
            for x in catto.score(REFERENCE, rows, as_chat=True, dtype="float32")
        ]

    found = list(zip(rows, kept("polite_margins", margins), strict=True))
    agreed, others = [x for x, m in found if m > 0], [x for x, m in found if m < 0]
    splits = {}
    for share in SHARES:
        count = TRAIN * share // 100
        splits[f"train_{share}"] = usable(agreed[:count] + others[: TRAIN - count])
    agreed, others = (
        agreed[TRAIN * max(SHARES) // 100 :],
        others[TRAIN - TRAIN * min(SHARES) // 100 :],
    )
    first, second = VALIDATION
    splits["validation"] = agreed[:first] + others[:second]
    return splits | {"test": agreed[first:] + others[second:]}


def _ultrafeedback(data: Path) -> Rows:
    paths = (data / f"ultrafeedback/{split}_clean.jsonl" for split in ("train", "eval"))
    rows = [
        json.loads(line) for path in paths for line in files.read_text(path).strip().split("\n")
    ]
    return usable(
        [
            {"prompt": row["prompt"]} | {x: opening(row[x]) for x in ("chosen", "rejected")}
            for row in rows
            if len(row["prompt"]) <= PROMPT
        ]
    )


def ultrafeedback(data: Path) -> dict[str, Rows]:
    rows = _ultrafeedback(data)
    return {"train": rows[:TRAIN], "test": rows[TRAIN:]}


def strong_weak(data: Path) -> dict[str, Rows]:
    """UltraFeedback's chosen reply against a sample from a base model, with no filter."""
    rows = _ultrafeedback(data)

    def samples() -> list[str]:
        asked = [{"prompt": f"Question: {row['prompt']}\nAnswer:"} for row in rows]
        lines = catto.generate(WEAK, asked, temperature=1.0, max_new_tokens=40, dtype="float32")
        return [opening(line["text"]) for line in lines]

    both = zip(rows, kept("weak_replies", samples), strict=True)
    rows = usable([row | {"rejected": reply} for row, reply in both])
    return {"train": rows[:TRAIN], "test": rows[TRAIN:]}


def traces(data: Path) -> dict[str, Rows]:
    """A model's own reasoning about reviews: a right trace against a wrong one."""

    def reviews(split: str, count: int) -> Rows:
        lines = files.read_text(data / f"sst2/{split}.tsv").strip().split("\n")[1:]
        rows = [
            {"question": text.strip(), "answer": ("negative", "positive")[int(label)]}
            for label, text in (line.split("\t") for line in lines)
            if 8 <= len(text.split()) <= 24  # Shorter ones are mostly parts of a sentence.
        ]
        draw = random.Random(0).random
        return sorted(rows, key=lambda _: draw())[:count]

    asking = flag_files.keywords(flag_files.entries(str(ASKING)), [GenerateSettings])
    asked = reviews("train", REVIEWS)

    def samples() -> list[list[str] | None]:
        lines = catto.generate(
            REASONER, **asking | {"data": asked, "shot_data": SHOTS}, dtype="float32"
        )
        return list(map(right_and_wrong, lines))

    def turns(row: dict[str, str]) -> Rows:
        said = [
            asking["question_template"].replace(r"\n", "\n").format(**row),
            row.get("shot_reply"),
        ]
        return [
            {"role": role, "content": text}
            for role, text in zip(("user", "assistant"), said, strict=True)
            if text
        ]

    pairs = [
        {"prompt": [turn for each in (*SHOTS, row) for turn in turns(each)]}
        | {"chosen": both[0], "rejected": both[1]}
        for row, both in zip(asked, kept("traces", samples), strict=True)
        if both
    ]
    return {"train": pairs, "test": reviews("dev", TEST_REVIEWS), "shots": SHOTS}


def right_and_wrong(line: dict[str, Any]) -> list[str] | None:
    """The first of each, of the samples that give one of the two answers."""
    read = [
        x for x in line["samples"] if x["answer"] in ("negative", "positive") and "cut" not in x
    ]
    both = [next((x["text"] for x in read if x["correct"] is right), "") for right in (True, False)]
    return both if all(both) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    for task in (polite, ultrafeedback, strong_weak, traces):
        for split, rows in task(args.folder).items():
            files.write_jsonl(args.output / task.__name__ / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
