"""Fitting a calibrator by its method's name, and scoring methods on held-out rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from catto_jax import metrics
from catto_jax.calibrators.calibrator import Calibrator, Predictions, apply, taken_by
from catto_jax.calibrators.method import Column, FitInputs, Labels, Logits
from catto_jax.calibrators.solvers import folds
from catto_jax.calibrators.table import METHODS


def fit(
    method: str,
    predictions: Predictions,
    *,
    labels: Labels | None = None,
    reference: Logits | None = None,
    bins: int = 10,
    penalty: float | None = None,
    positive_class: int | None = None,
    coverage: float = 0.9,
) -> Calibrator:
    """Raises `ValueError` where the rows cannot give a calibrator.

    Args:
        method: One of `METHODS`.
        predictions: Logits, with `-inf` for a class that a row lacks; or confidences. For
            `logistic`, a column for each score.
        labels: The right classes. With confidences, 1 for a right answer and 0 for a wrong one.
            For `few_labels`, -1 where a row has none.
        reference: For the methods that use one, the base model's logits for the same rows.
        bins: For `histogram`.
        penalty: For `dirichlet`, which otherwise chooses it by cross-validation.
        positive_class: For a map of one probability, such as `platt`, the class whose probability
            is mapped. Of two classes it is class 1, which sets both probabilities. Of more, without
            it, the answer's confidence is mapped.
        coverage: For `conformal`, the share of rows whose set is to hold the right class.
    """
    if method not in METHODS:
        raise ValueError(f"the method {method!r} is none of {', '.join(METHODS)}")
    kind, predictions = METHODS[method], jnp.asarray(predictions, float)
    if not kind.needs_reference:
        reference = jnp.zeros((len(predictions), 0))
    elif reference is None or reference.shape != predictions.shape or predictions.ndim != 2:
        raise ValueError(f"{method} needs logits, and a reference of the same shape")
    if kind.needs_agreement and not (predictions.argmax(axis=1) == reference.argmax(axis=1)).any():
        raise ValueError("the two models pick the same option in no row")
    if kind.needs_labels and labels is None:
        raise ValueError(f"{method} needs labels")
    if kind.makes_sets and predictions.ndim != 2:
        raise ValueError(f"{method} needs the probability of every option")
    labels = jnp.full(len(predictions), -1) if labels is None else jnp.asarray(labels, int)

    if kind.takes != "probability":
        positive_class = None
    elif positive_class is None:
        positive_class = 1 if predictions.shape[1:] == (2,) else None
    elif predictions.ndim == 1 or not 0 <= positive_class < predictions.shape[1]:
        raise ValueError(f"the predictions have no class {positive_class}")
    if kind.takes == "probability" and predictions.ndim == 2:
        judged = predictions.argmax(axis=1) if positive_class is None else positive_class
        labels = jnp.where(labels < 0, labels, (labels == judged).astype(int))
    values = taken_by(kind, predictions, positive_class)
    rows = FitInputs(values, labels, jnp.asarray(reference, float), bins, penalty, coverage)
    params = kind.fit(rows)
    if not all(jnp.isfinite(value).all() for value in params.values()):
        raise ValueError("the fit is not finite")
    return Calibrator(method, params, positive_class)


def cross_validate(
    methods: Sequence[str], predictions: Predictions, labels: Labels, *, bins: int = 10
) -> dict[str, float]:
    """Each method's Brier score on rows that it was not fitted to, over five folds.

    Unlike NLL it is finite for the maps that can give a confidence of exactly 1.
    """
    return {x: float(held_out_brier(x, predictions, labels, bins=bins).mean()) for x in methods}


def held_out_brier(
    method: str, predictions: Predictions, labels: Labels, **settings: Any
) -> Float[np.ndarray, " held"]:
    """Of each held-out row, in an order that is the same for every method."""
    scores = []
    for fitting, held in folds(len(labels)):
        calibrator = fit(method, predictions[fitting], labels=labels[fitting], **settings)
        scores.append(brier_scores(calibrator, predictions[held], labels[held]))
    return np.concatenate(scores)


@jax.jit
def brier_scores(calibrator: Calibrator, predictions: Predictions, labels: Labels) -> Column:
    """Of each row, once calibrated. Confidences get the top Brier score."""
    calibrated = apply(calibrator, predictions)
    if calibrated.ndim == 1:
        return metrics.top_brier_score(confidence=calibrated, correct=labels)
    return metrics.brier_score(probs=jnp.exp(calibrated), labels=labels)
