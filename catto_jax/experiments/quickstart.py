"""The main job, small: one model trained four ways, and one report that compares them."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from catto_jax.experiments import reviews
from catto_jax.experiments.settings import QuickstartSettings
from catto_jax.inference.load import load
from catto_jax.methods.stages import REMEDY
from catto_jax.reports.page import write_report
from catto_jax.reports.sections import evaluation_section, training_section
from catto_jax.reports.summary import figures
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import Changed
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import train

# docs/study.md says how these were chosen.
_SHARED = {
    "question_template": reviews.TEMPLATE,
    "answer_by": "text",
    "lora_rank": 32,
    "lora_alpha": 32.0,
    "cache_states": True,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "adam_beta1": 0.6,  # With more momentum, confidence swings for longer than these runs last.
    "adam_beta2": 0.95,
    "batch_size": 25,
}
_ADAPTED_SHARE = 0.4  # Of the layers, from the top.
_CROSS_ENTROPY = {
    "sft_weight": 1.0,
    "answer_tokens_only": True,
    "dpo_scheduler_type": "cosine",
    "max_grad_norm": 4.0,  # At 1 it would clip the updates that hold surprising labels.
}
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "DPO": ("dpo", {"calibration": "none"}),
    "CATTO": ("catto", {"calibration": "absolute", "calibration_weight": 1.0}),
    "DPO + Brier": ("brier", {"calibration": "brier"}),
    "Recommended": ("recommended", {"calibration": "none", **_CROSS_ENTROPY}),
}
_TRAIN_ROWS, _HELD_OUT_ROWS = 1200, 300
_TO_SEE = (
    "What to see: DPO's mean confidence ends far above its accuracy, and that of the recommended "
    "recipe, which adds cross-entropy on the answer, ends beside it."
)

_log = logging.getLogger(__name__)


def quickstart(settings: QuickstartSettings) -> dict[str, Any]:
    with folders.claimed(settings.output_dir, "quickstart") as folder:
        try:
            return _train_and_report(settings, folder)
        except Changed as error:
            raise Changed(folder, error.differences, REMEDY) from None


def _train_and_report(settings: QuickstartSettings, folder: Path) -> dict[str, Any]:
    questions = reviews.make_questions(_TRAIN_ROWS + _HELD_OUT_ROWS, seed=0)
    train_data = _with_file(folder / "train.jsonl", questions[:_TRAIN_ROWS])
    held_out = _with_file(folder / "held_out.jsonl", questions[_TRAIN_ROWS:])
    model = load(settings.model)
    adapted = math.ceil(model.spec.architecture.layers * _ADAPTED_SHARE)
    shared = _as_begun(folder / "dpo", _SHARED | {"lora_layers": adapted})
    runs = {}
    for number, (label, (name, own)) in enumerate(_RUNS.items(), 1):
        _log.info("Run %d of %d: %s", number, len(_RUNS), label)
        runs[label] = train(
            model,
            train_data,
            eval_data={"reviews": held_out},
            output_dir=folder / name,
            cache_dir=folder / "cache",
            max_steps=settings.max_steps,
            seed=settings.seed,
            save_steps=12,
            **shared,
            **_as_begun(folder / name, own),
        )

    summaries = {"Starting model": runs["DPO"].evaluations["reviews"]["before"]}
    summaries |= {label: run.evaluations["reviews"]["after"] for label, run in runs.items()}
    write_report(
        folder / "report.html",
        title="Quickstart: does preference tuning keep confidence honest?",
        notes=[
            _TO_SEE,
            f"{settings.model} learns to rate generated reviews as bad, mixed or good. "
            f"{reviews.NOISE:.0%} of the ratings are drawn at random, so the best expected "
            f"accuracy is {reviews.BEST_ACCURACY:.0%}, and a model that is surer than that is "
            "overconfident.",
            f"Each run makes {settings.max_steps} LoRA updates on the same pairs, and has its "
            "settings in its flags.cfg. CATTO's formula comes from summaries of the paper. This is "
            f"one seed and {_HELD_OUT_ROWS} held-out reviews: a demonstration, not a study.",
        ],
        sections=[
            evaluation_section("held-out reviews", summaries),
            training_section({label: run.history for label, run in runs.items()}),
        ],
    )
    _log.info("%s", _TO_SEE)
    results = {label: figures(summary) for label, summary in summaries.items()}
    return {"eval": results, "report": str(folder / "report.html")}


def _as_begun(place: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run that another release began goes on with that release's values."""
    if record := RunFolder(str(place)).record():
        return {name: getattr(record.settings, name) for name in settings}
    return dict(settings)


def _with_file(path: Path, rows: list[dict[str, Any]]) -> Path:
    """Where the file is there already, its rows hold: another release may have worded them."""
    if not path.exists():
        files.write_jsonl(path, rows)
    return path.absolute()
