"""The main job, small: DPO on pairs, its drift and the remedy, in one report."""

import logging
from pathlib import Path
from typing import Any

from catto_jax.experiments.own_replies import make_pairs
from catto_jax.experiments.settings import QuickstartSettings
from catto_jax.inference.load import load
from catto_jax.methods.stages import REMEDY
from catto_jax.reports.page import write_report
from catto_jax.reports.sections import evaluation_section, training_section
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files, folders
from catto_jax.runtime.errors import Changed
from catto_jax.training.run import train

# As in configs/dpo_pairs.cfg, which an installed package does not have.
SHARED: dict[str, Any] = {
    "lora_rank": 32,
    "lora_alpha": 256.0,
    "lora_layers": 4,
    "cache_states": True,
    "learning_rate": 3e-4,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "warmup_steps": 2,
    "batch_size": 16,
}
RUNS: dict[str, dict[str, Any]] = {
    "DPO": {"calibration": "none"},
    "CATTO": {"calibration": "absolute"},
    "Recommended": {
        "calibration": "none",
        "beta": 0.5,
        "held_entropy_weight": 5.0,
        "match_confidence": True,
    },
}
_HELD_OUT = 128

_log = logging.getLogger(__name__)


def quickstart(settings: QuickstartSettings) -> dict[str, Any]:
    with folders.claimed(settings.output_dir, "quickstart") as folder:
        try:
            return _train_and_report(settings, folder)
        except Changed as error:
            raise Changed(folder, error.differences, REMEDY) from None


def _train_and_report(settings: QuickstartSettings, folder: Path) -> dict[str, Any]:
    model, place = load(settings.model), (folder / "pairs").absolute()
    if not (pairs := place / "pairs.jsonl").exists():
        _log.info("The model writes the replies.")
        files.write_jsonl(pairs, make_pairs(model))
    layers = {"lora_layers": min(SHARED["lora_layers"], model.spec.architecture.layers)}
    runs = {}
    for number, (label, own) in enumerate(RUNS.items(), 1):
        _log.info("Run %d of %d: %s", number, len(RUNS), label)
        runs[label] = train(
            model,
            f"{pairs}[{_HELD_OUT}:]",
            eval_data={"held_out": f"{pairs}[:{_HELD_OUT}]"},
            output_dir=place / label.lower(),
            cache_dir=place / "cache",
            max_steps=settings.max_steps,
            seed=settings.seed,
            **SHARED | layers | own,
        )

    summaries = {"Starting model": runs["DPO"].evaluations["held_out"]["before"]}
    summaries |= {label: run.evaluations["held_out"]["after"] for label, run in runs.items()}
    to_see = _to_see(summaries)
    write_report(
        folder / "report.html",
        title="Quickstart: does preference tuning keep confidence honest?",
        notes=[
            to_see,
            f"Each chosen reply is a sample from {settings.model} itself, so no model predicts it "
            "better, and any confidence that a run gains is overconfidence. Each rejected reply "
            "answers another request, in small letters.",
            f"Each run makes {settings.max_steps} LoRA updates on the same pairs, and has its "
            "settings in its flags.cfg. CATTO's formula comes from summaries of the paper, and its "
            f"weight is not tuned. This is one seed and {_HELD_OUT} held-out pairs: a "
            "demonstration, not a study.",
        ],
        sections=[
            evaluation_section("held-out pairs", summaries),
            training_section({label: run.history for label, run in runs.items()}),
        ],
    )
    _log.info("%s", to_see)
    results = {label: figures(summary) for label, summary in summaries.items()}
    return {"eval": results, "report": str(folder / "report.html")}


def _to_see(summaries: dict[str, Summary]) -> str:
    gaps = {label: each["mean_confidence"] - each["accuracy"] for label, each in summaries.items()}
    changes = (
        f"by {gaps[label] - gaps['Starting model']:+.3f} with {label}, which ranks "
        f"{summaries[label]['rewards/accuracies']:.0%} of the pairs rightly"
        for label in RUNS
    )
    return f"On held-out pairs, confidence minus accuracy changes {'; '.join(changes)}."
