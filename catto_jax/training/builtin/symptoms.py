"""What a run's log says has gone wrong: a stalled preference term, or runaway confidence."""

import math

import numpy as np

from catto_jax.reports.plots import History
from catto_jax.training.builtin.terms import preference_name
from catto_jax.training.settings import TrainSettings

_LEAST_WINDOW, _MOST_WINDOW = 10, 100  # Updates. Between these, the last quarter is judged.
_GAP = 0.1  # Of confidence over accuracy, after two standard errors are taken off.
_STILL, _MOVED = 0.02, 0.1  # The share by which a term has fallen since the first update.
_OUTWEIGHS, _AGREES = 3.0, 0.3  # A ratio of gradients' norms, and their cosine.


def symptoms(history: History, settings: TrainSettings) -> dict[str, str]:
    """A warning for each kind of fault that the latest updates show, once the warm-up is over."""
    size = min(max(len(history) // 4, _LEAST_WINDOW), _MOST_WINDOW)
    if len(history) < 2 * size or history[-size]["step"] <= settings.warmup_steps:
        return {}
    window = history[-size:]
    span = f"In updates {window[0]['step']} to {window[-1]['step']}"
    found = {
        "stall": _stall(history, window, preference_name(settings)),
        "runaway": _runaway(window, settings),
    }
    return {kind: f"{span}, {text}" for kind, text in found.items() if text}


def _values(lines: History, key: str) -> np.ndarray:
    return np.array([line[key] for line in lines if line.get(key) is not None])


def _runaway(window: History, settings: TrainSettings) -> str:
    confidence, accuracy = _values(window, "confidence"), _values(window, "token_accuracy")
    if len(gaps := confidence - accuracy) < _LEAST_WINDOW or settings.match_confidence:
        return ""
    if gaps.mean() - 2 * gaps.std(ddof=1) / math.sqrt(len(gaps)) <= _GAP:
        return ""
    remedy = (
        "On questions, cross-entropy holds it: try `sft_weight=1` and `answer_tokens_only`. On "
        "pairs, `match_confidence` undoes what training has added."
    )
    if settings.sft_weight:
        can_fade = settings.dpo_weight and settings.dpo_scheduler_type == "constant"
        fade = " or try `dpo_scheduler_type='linear'`" if can_fade else ""
        remedy = f"If it ends so, raise `sft_weight`{fade}."
    return (
        f"confidence has run away from accuracy: {confidence.mean():.2f} against "
        f"{accuracy.mean():.2f}, on the chosen answers' tokens. {remedy}"
    )


def _stall(history: History, window: History, preference: str) -> str:
    def fall(name: str) -> float:
        """NaN for a term that the first update or the window lacks."""
        first, late = history[0].get(f"{name}_loss"), _values(window, f"{name}_loss")
        return (first - late.mean()) / abs(first) if first and len(late) else math.nan

    if history[0]["step"] != 1 or not fall(preference) < _STILL:
        return ""
    weighted = (key for key, weight in window[-1].items() if key.startswith("weights/") and weight)
    # Cross-entropy raises the chosen response too, so it does the preference term's work.
    others = [key.partition("/")[2] for key in weighted]
    others = [name for name in others if name not in (preference, "sft")]
    measured = [line for line in history if line.get(f"grad_norms/{preference}")][-3:]
    for name in sorted(others, key=lambda name: -_values(measured, f"grad_norms/{name}").sum()):
        why = _outweighs(measured, name, preference) if measured else ""
        if not measured and fall(name) > _MOVED:
            why = f"while {name} has fallen by {fall(name):.0%}. `gradient_steps=10` shows more"
        if why:
            return (
                f"the term {name!r} has stalled {preference!r}. That loss is within "
                f"{_STILL:.0%} of its start or above it, {why}. Lower that term's weight, or let "
                "it rise late."
            )
    return ""


def _outweighs(measured: History, name: str, preference: str) -> str:
    cosines = _values(measured, f"grad_cosines/{name}")
    own, lead = (_values(measured, f"grad_norms/{each}") for each in (name, preference))
    if not len(cosines) or own.mean() < _OUTWEIGHS * lead.mean() or cosines.mean() > _AGREES:
        return ""
    return (
        f"and {name}'s gradient is {own.mean() / lead.mean():.0f} times as large, at a cosine of "
        f"{cosines.mean():.2f}"
    )
