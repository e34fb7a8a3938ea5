"""The main job, small: one model trained three ways, and one report that compares them."""

import logging
from pathlib import Path
from typing import Any

from catto_jax.api.training import train
from catto_jax.data.readers.storage import InMemory
from catto_jax.experiments import reviews
from catto_jax.methods.stages import REMEDY
from catto_jax.options import QuickstartOptions
from catto_jax.reports.page import write_report
from catto_jax.reports.summary import figures
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import Changed

_RUNS = {
    "DPO": ("dpo", "none"),
    "CATTO": ("catto", "absolute"),
    "DPO + Brier": ("brier", "brier"),
}
_TRAIN_ROWS, _HELD_OUT_ROWS = 1200, 300

_log = logging.getLogger(__name__)


def quickstart(options: QuickstartOptions) -> dict[str, Any]:
    with folders.claimed(options.output_dir, "quickstart") as folder:
        try:
            return _train_and_report(options, folder)
        except Changed as error:
            raise Changed(folder, error.differences, REMEDY) from None


def _train_and_report(options: QuickstartOptions, folder: Path) -> dict[str, Any]:
    questions = reviews.make_questions(_TRAIN_ROWS + _HELD_OUT_ROWS, seed=0)
    train_data = _with_file(folder / "train.jsonl", questions[:_TRAIN_ROWS])
    held_out = _with_file(folder / "held_out.jsonl", questions[_TRAIN_ROWS:])
    runs = {}
    for number, (label, (name, calibration)) in enumerate(_RUNS.items(), 1):
        _log.info("Run %d of %d: %s", number, len(_RUNS), label)
        runs[label] = train(
            options.model,
            train_data,
            eval_data={"reviews": held_out},
            question_template=reviews.TEMPLATE,
            output_dir=folder / name,
            cache_dir=folder / "cache",
            calibration=calibration,
            lora_rank=8,
            learning_rate=1e-3,
            warmup_steps=2,
            batch_size=16,
            max_steps=options.max_steps,
            save_steps=12,
        )

    summaries = {"Starting model": runs["DPO"].evaluations["reviews"]["before"]}
    summaries |= {label: run.evaluations["reviews"]["after"] for label, run in runs.items()}
    write_report(
        folder / "report.html",
        title="Quickstart: does preference tuning keep confidence honest?",
        notes=[
            f"{options.model} learns to rate generated reviews as bad, mixed or good. "
            f"{reviews.NOISE:.0%} of the ratings are drawn at random, so the best expected "
            f"accuracy is {reviews.BEST_ACCURACY:.0%}, and a model that is surer than that is "
            "overconfident.",
            f"Each run makes {options.max_steps} LoRA updates on the same pairs. CATTO adds the "
            "paper's absolute term to DPO, and the third run adds a Brier term, both at weight "
            f"0.5. This is one seed and {_HELD_OUT_ROWS} held-out reviews: a demonstration, not a "
            "study.",
        ],
        evaluations={"held-out reviews": summaries},
        runs={label: run.history for label, run in runs.items()},
    )
    results = {label: figures(summary) for label, summary in summaries.items()}
    return {"eval": results, "report": str(folder / "report.html")}


def _with_file(path: Path, rows: list[dict[str, Any]]) -> InMemory:
    """The file is for the user, and for the flags that the runs save."""
    if not path.exists():
        files.write_jsonl(path, rows)
    return InMemory(str(path.absolute()), rows)
