"""The figures of a finished run that a sweep compares."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import calibrators, decisions
from catto_jax.predictions.arrays import Predictions, outcomes_of
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.summary import summarize
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.files import on_disk
from catto_jax.training.run import Run

_OF_A_SET = (
    "n",
    "accuracy",
    "mean_confidence",
    "ece",
    "ece_noise_floor",
    "brier",
    "nll",
    "rewards/accuracies",
)
_SCALED = ("mean_confidence", "ece", "brier", "nll")
_SAMPLES = (1, 4, 8)


@in_double_precision()
def measures(run: Run, fit_on: str) -> dict[str, Any]:
    """The last update's losses, and each set's figures as `SET/NAME`."""
    found = {"step": run.summary["step"], "loss": run.summary["loss"], **_terms(run.summary)}
    scaler = None
    if fit_on:
        held = _predictions(run, fit_on)
        logits, labels = jnp.asarray(held.values), jnp.asarray(held.labels)
        scaler = calibrators.fit("temperature", logits, labels=labels)
        found["temperature"] = float(scaler.params["temperature"])
    for name, both in run.evaluations.items():
        figures = {key: both["after"][key] for key in _OF_A_SET if key in both["after"]}
        if "pairs" in both["after"]:
            figures |= _terms(both["after"])
        else:
            figures |= _of_questions(_predictions(run, name), scaler if name != fit_on else None)
        found |= {f"{name}/{key}": value for key, value in figures.items()}
    return found


def _terms(figures: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in figures.items() if key.endswith("_loss")}


def _predictions(run: Run, name: str) -> Predictions:
    assert run.folder
    with on_disk(run.folder.evaluations / name) as folder:
        return read_predictions(str(folder / f"{run.history[-1]['step']}.jsonl"), "")


def _of_questions(rows: Predictions, scaler: calibrators.Calibrator | None) -> dict[str, Any]:
    if rows.form == "confidence":  # Generated answers have no options to sample or scale.
        return {}
    figures, probs = {}, jnp.exp(rows.log_probs())
    for k in _SAMPLES:
        picks = decisions.most_confident_of(probs, k)
        figures[f"confidence_at_{k}"] = float(picks[np.arange(len(rows)), rows.labels].mean())
    if scaler:
        scaled = np.asarray(calibrators.apply(scaler, jnp.asarray(rows.values)))
        summary = summarize(outcomes_of(scaled, rows.labels))
        figures |= {f"scaled_{key}": summary[key] for key in _SCALED}
    return figures
