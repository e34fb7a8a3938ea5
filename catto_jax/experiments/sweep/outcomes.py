"""A run's outcome: all that a sweep shows of it, in a file that outlasts the run's folder."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from catto_jax import calibrators
from catto_jax.data.readers.storage import InMemory
from catto_jax.predictions.arrays import outcomes_of
from catto_jax.predictions.reading import read_predictions
from catto_jax.reports.columns import PREFERENCE, terms
from catto_jax.reports.measures import Measured, measure
from catto_jax.reports.overlays import Curve, curve_of
from catto_jax.reports.plots import History
from catto_jax.reports.summary import Figures, Summary, flat, summarize
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError
from catto_jax.training.evaluation import stored_predictions
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import Run

FORMAT_VERSION = 2  # Of the folder, and of an outcome. Version 1 had no `contents`.

Outcome = dict[str, Any]
Evaluated = InMemory | Summary  # A set's predictions. A set of pairs has only its summary.
PENDING: Outcome = {"status": "pending"}

_SCALED = ("mean_confidence", "ece", "brier", "nll")
_CURVE_POINTS = 100

_log = logging.getLogger(__name__)


def path_of(folder: Path, name: str) -> Path:
    return folder / "outcomes" / f"{name}.json"


def read(path: Path) -> Outcome:
    try:
        outcome = files.read_json(path) if path.exists() else PENDING
    except UserError:
        outcome = {}
    if outcome.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer catto_jax. Upgrade to open it.")
    if "status" not in outcome:
        _log.warning("%s is damaged, so its run counts as not yet made.", path)
        return PENDING
    return outcome


def write(path: Path, outcome: Outcome) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **outcome})


def stored_sets(folder: RunFolder, step: int, names: Iterable[str]) -> dict[str, Evaluated]:
    """As far as the run's folder still has them."""
    found = {}
    for name in names:
        if (path := folder.evaluations / name / f"{step}.json").exists():
            lines = stored_predictions(folder.evaluations, name, step)
            found[name] = InMemory(name, lines) if lines else files.read_json(path)["metrics"]
    return found


def of_run(run: Run, fit_on: str) -> Outcome:
    before, after = (
        {
            name: InMemory(name, lines) if (lines := run.predictions(name, when)) else both[when]
            for name, both in run.evaluations.items()
        }
        for when in ("before", "after")
    )
    found = measured(before, after, run.history, fit_on)
    losses = {key: value for key, value in run.summary.items() if key.endswith("loss")}
    return found | {"measures": {"step": run.summary["step"] or 0, **losses, **found["measures"]}}


def measured(
    before: Mapping[str, Evaluated],
    after: Mapping[str, Evaluated],
    history: History,
    fit_on: str,
) -> Outcome:
    """Its `measures`, each set's as `SET/NAME`, and the `context` that they are shown beside."""
    start, own = _of_sets(before, {}, fit_on), _of_sets(after, before, fit_on)
    # A starting model that is its own reference prefers neither response.
    starting = _by_key({name: each.figures for name, each in start.items()})
    return {
        "measures": _by_key({name: each.figures for name, each in own.items()}),
        "context": {
            "start": {k: v for k, v in starting.items() if not _is_of_training(k)},
            "even": _by_key({name: each.even for name, each in own.items()}),
            "start_reliability": {name: start[name].reliability for name in before},
            "reliability": {name: own[name].reliability for name in after},
            "curves": _curves(history),
        },
    }


def _is_of_training(key: str) -> bool:
    return key.endswith("_loss") or "/rewards/" in key


def _by_key(by_set: Mapping[str, Mapping[str, Any]]) -> Figures:
    return {f"{name}/{k}".lstrip("/"): v for name, own in by_set.items() for k, v in own.items()}


@in_double_precision()
def _of_sets(
    sets: Mapping[str, Evaluated], baselines: Mapping[str, Evaluated], fit_on: str
) -> dict[str, Measured]:
    """What is of no one set has the name ""."""
    found, scaler = {}, None
    if isinstance(predictions := sets.get(fit_on), InMemory):
        held = read_predictions(predictions, "")
        logits, labels = jnp.asarray(held.values), jnp.asarray(held.labels)
        scaler = calibrators.fit("temperature", logits, labels=labels)
        found[""] = Measured({"temperature": float(scaler.params["temperature"])}, {}, None)
    for name, own in sets.items():
        if not isinstance(own, InMemory):
            even = {PREFERENCE: 0.5} if PREFERENCE in own else {}
            found[name] = Measured(flat(own), even, own["reliability"])
            continue
        baseline = baselines.get(name)
        found[name] = measure(own, baseline if isinstance(baseline, InMemory) else "")
        if scaler and name != fit_on:
            found[name].figures.update(_scaled(own, scaler))
    return found


def _scaled(predictions: InMemory, scaler: calibrators.Calibrator) -> Figures:
    if (rows := read_predictions(predictions, "")).form == "confidence":
        return {}
    scaled = np.asarray(calibrators.apply(scaler, jnp.asarray(rows.values)))
    summary = summarize(outcomes_of(scaled, rows.labels))
    return {f"scaled_{key}": summary[key] for key in _SCALED}


def _curves(history: History) -> dict[str, Curve]:
    """The loss, each term and the rewards."""
    keys = ("loss", *terms(key for line in history for key in line), "rewards/margins", PREFERENCE)
    return {key: curve for key in keys if (curve := curve_of(history, key, _CURVE_POINTS))}
