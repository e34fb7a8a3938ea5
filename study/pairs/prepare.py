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
from catto_jax.runtime import files

Rows = list[dict[str, Any]]

REFERENCE, WEAK = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
DRAWS = Path(__file__).parent / "draws"
TRAIN, SHARES = 320, (30, 60, 90)
VALIDATION = (100, 80)  # Agreed pairs, and others.
PROMPT, REPLY = 400, 160  # The most characters, in UltraFeedback.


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    for task in (polite, ultrafeedback, strong_weak):
        for split, rows in task(args.folder).items():
            files.write_jsonl(args.output / task.__name__ / f"{split}.jsonl", rows)


if __name__ == "__main__":
    main()
