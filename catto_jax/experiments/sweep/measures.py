"""The figures of a finished run that a sweep compares, and those of its starting model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import calibrators
from catto_jax.data.readers.storage import as_source
from catto_jax.predictions.arrays import Predictions, outcomes_of
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports import expected
from catto_jax.reports.sections import term_headings
from catto_jax.reports.summary import Summary, summarize
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import Run

_PREFERENCE = "rewards/accuracies"
_OF_A_SET = (
    "n",
    "accuracy",
    "mean_confidence",
    "ece",
    "ece_noise_floor",
    "brier",
    "nll",
    _PREFERENCE,
    "pairs",
    "skipped",
    "unread",
    "cut",
    "no_confidence",
    "ungraded",
)
_SCALED = ("mean_confidence", "ece", "brier", "nll")
# Without these an option's logit is one token's log-probability, over the whole vocabulary.
_NOT_ONE_TOKEN = {"answer_by", "cape"}
_SAMPLES = (1, 4, 8)
_CURVE_POINTS = 100


def measures(run: Run, fit_on: str) -> dict[str, Any]:
    """The last update's losses, and each set's figures as `SET/NAME`."""
    assert run.folder
    after = {name: both["after"] for name, both in run.evaluations.items()}
    found = {"step": run.summary["step"], "loss": run.summary["loss"], **_terms(run.summary)}
    return found | _of_sets(run.folder, run.summary["step"] or 0, after, fit_on)


def context(folder: RunFolder, measured: Mapping[str, Any], fit_on: str) -> dict[str, Any]:
    """What the `measured` figures are shown beside, as far as the run's folder still has it."""
    step = measured["step"] or 0
    names = dict.fromkeys(key.split("/")[0] for key in measured if "/" in key)
    before, after = _summaries(folder, 0, names), _summaries(folder, step, names)
    # A starting model that is its own reference prefers neither response.
    start = {
        name: {k: v for k, v in each.items() if not k.endswith("_loss") and k != _PREFERENCE}
        for name, each in before.items()
    }
    even: dict[str, float] = {}
    for name, summary in after.items():
        guessed = {_PREFERENCE: 0.5} if _PREFERENCE in summary else {}
        if "pairs" not in summary:
            guessed = expected.even_guessing(_predictions(folder, name, step), _SAMPLES)
        even |= {f"{name}/{key}": value for key, value in guessed.items()}
    return {
        "start": _of_sets(folder, 0, start, fit_on if fit_on in start else ""),
        "even": even,
        "start_reliability": {name: each["reliability"] for name, each in before.items()},
        "reliability": {name: each["reliability"] for name, each in after.items()},
        "curves": _curves(folder.history(step)),
    }


def _summaries(folder: RunFolder, step: int, names: Iterable[str]) -> dict[str, Summary]:
    paths = {name: folder.evaluations / name / f"{step}.json" for name in names}
    return {name: files.read_json(path)["metrics"] for name, path in paths.items() if path.exists()}


@in_double_precision()
def _of_sets(
    folder: RunFolder, step: int, summaries: Mapping[str, Summary], fit_on: str
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    scaler = None
    if fit_on:
        held = _predictions(folder, fit_on, step)
        logits, labels = jnp.asarray(held.values), jnp.asarray(held.labels)
        scaler = calibrators.fit("temperature", logits, labels=labels)
        found["temperature"] = float(scaler.params["temperature"])
    for name, summary in summaries.items():
        figures = {key: summary[key] for key in _OF_A_SET if key in summary}
        if "pairs" in summary:
            figures |= _terms(summary)
        else:
            rows = _predictions(folder, name, step)
            figures["skipped"] = len(rows.skipped)
            figures |= _of_questions(rows, scaler if name != fit_on else None)
        found |= {f"{name}/{key}": value for key, value in figures.items()}
    return found


def _terms(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in figures.items() if key.endswith("_loss")}


def _predictions(folder: RunFolder, name: str, step: int) -> Predictions:
    lines = files.read_text(folder.evaluations / name / f"{step}.jsonl").splitlines()
    return read_predictions(as_source(list(map(json.loads, lines)), name), "")


def _of_questions(rows: Predictions, scaler: calibrators.Calibrator | None) -> dict[str, Any]:
    figures = {key: float(v.mean()) for key, v in expected.confidence_at(rows, _SAMPLES).items()}
    if rows.form == "logits" and not rows.origins.get("asked", {}).keys() & _NOT_ONE_TOKEN:
        whole = summarize(outcomes_of(rows.values, rows.labels))
        figures |= {f"vocabulary_{key}": whole[key] for key in ("mean_confidence", "ece")}
    if scaler and rows.form != "confidence":
        scaled = np.asarray(calibrators.apply(scaler, jnp.asarray(rows.values)))
        summary = summarize(outcomes_of(scaled, rows.labels))
        figures |= {f"scaled_{key}": summary[key] for key in _SCALED}
    return figures


def _curves(history: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, list[float]]]:
    """The loss, each term and the rewards. A long run's are means over equal spans."""
    logged = dict.fromkeys(key for line in history for key in line)
    curves = {}
    for key in ("loss", *term_headings(logged), "rewards/margins", _PREFERENCE):
        if points := [(line["step"], line[key]) for line in history if line.get(key) is not None]:
            spans = np.array_split(np.array(points), min(len(points), _CURVE_POINTS))
            steps, values = np.array([span.mean(axis=0) for span in spans]).T
            curves[key] = {"step": steps.tolist(), "value": values.tolist()}
    return curves
