"""Fitting a calibrator by its method's name, and scoring methods on held-out rows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import metrics
from catto_jax.calibrators import confidence, decision, few_labels, label_free, scaling
from catto_jax.calibrators.calibrator import (
    CONFIDENCE_MAPS,
    METHODS,
    Calibrator,
    Predictions,
    apply,
)
from catto_jax.calibrators.confidence import Column
from catto_jax.calibrators.scaling import Logits, Params

Labels = Int[Array, " n"]

_FOLDS = 5
_MOST_ROWS = 20_000  # That cross-validation looks at.
_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001, 0.0001)


def fit(
    method: str,
    predictions: Predictions,
    *,
    labels: Labels | None = None,
    reference: Logits | None = None,
    bins: int = 10,
    penalty: float | None = None,
    positive_class: int | None = None,
) -> Calibrator:
    """Raises `ValueError` where the rows cannot give a calibrator.

    Args:
        method: One of `METHODS`.
        predictions: Logits, with `-inf` for a class that a row lacks; or confidences.
        labels: The right classes. With confidences, 1 for a right answer and 0 for a wrong one.
            For `few_labels`, -1 where a row has none.
        reference: For the methods that use one, the base model's logits for the same rows.
        bins: For `histogram`.
        penalty: For `dirichlet`, which otherwise chooses it by cross-validation.
        positive_class: For `platt`, `isotonic` and `histogram`, the class whose probability is
            mapped. Of two classes it is class 1, which sets both probabilities. Of more, without
            it, the answer's confidence is mapped.
    """
    if method not in METHODS:
        raise ValueError(f"the method {method!r} is none of {', '.join(METHODS)}")
    predictions = jnp.asarray(predictions, float)
    needs = METHODS[method].needs
    alike = reference is not None and reference.shape == predictions.shape
    if needs != "labels" and not (alike and predictions.ndim == 2):
        raise ValueError(f"{method} needs logits, and a reference of the same shape")
    if method not in CONFIDENCE_MAPS:
        positive_class = None
    elif positive_class is None:
        positive_class = 1 if predictions.shape[1:] == (2,) else None
    elif predictions.ndim == 1 or not 0 <= positive_class < predictions.shape[1]:
        raise ValueError(f"the predictions have no class {positive_class}")
    if method == "none":
        params = {}
    elif needs == "reference":
        params = _fit_to_reference(method, predictions, jnp.asarray(reference, float))
    elif labels is None:
        raise ValueError(f"{method} needs labels")
    elif needs == "both":
        params = few_labels.fit(
            predictions, jnp.asarray(reference, float), jnp.asarray(labels, int)
        )
    elif method in CONFIDENCE_MAPS:
        top, correct = _judged(predictions, jnp.asarray(labels, int), positive_class)
        params = _fit_confidence_map(method, top, correct, bins)
    else:
        params = _fit_to_labels(method, predictions, jnp.asarray(labels, int), penalty)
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
    for fitting, held in _folds(len(labels)):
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


@functools.partial(jax.jit, static_argnums=2)
def _judged(
    predictions: Predictions, labels: Labels, positive_class: int | None
) -> tuple[Column, Column]:
    """The probability of that class, or else of the answer, and whether it was the right one."""
    if predictions.ndim == 1:
        return predictions, labels.astype(float)
    probs = jax.nn.softmax(predictions)
    if positive_class is None:
        return probs.max(axis=1), (predictions.argmax(axis=1) == labels).astype(float)
    return probs[:, positive_class], (labels == positive_class).astype(float)


def _fit_to_reference(method: str, logits: Logits, reference: Logits) -> Params:
    agree = logits.argmax(axis=1) == reference.argmax(axis=1)
    if not method.startswith("kl") and not agree.any():
        raise ValueError("the two models pick the same option in no row")
    if method == "label_free":
        return label_free.fit(logits, reference)
    counted = agree.astype(float) if method.startswith("daca") else jnp.ones(len(agree))
    return _fit_scaling(METHODS[method].form, logits, reference, counted)


def _fit_confidence_map(method: str, top: Column, correct: Column, bins: int) -> Params:
    if method == "histogram":
        return confidence.fit_histogram(top, correct, bins)
    return (confidence.fit_platt if method == "platt" else confidence.fit_isotonic)(top, correct)


def _fit_to_labels(
    method: str, predictions: Predictions, labels: Labels, penalty: float | None
) -> Params:
    logits = confidence.as_logits(predictions) if predictions.ndim == 1 else predictions
    target, counted = jnp.log(jax.nn.one_hot(labels, logits.shape[1])), jnp.ones(len(labels))
    if method == "decision":
        return decision.fit(logits, labels)
    if method != "dirichlet":
        return _fit_scaling(method, logits, target, counted)
    if penalty is None:
        penalty = min(_PENALTIES, key=lambda each: _held_out_nll(logits, labels, each))
    params = scaling.fit_weights(
        jax.nn.log_softmax(logits), target, counted, penalty, diagonal=False
    )
    return params | {"penalty": jnp.asarray(penalty)}


def _fit_scaling(form: str, logits: Logits, target: Logits, counted: Float[Array, " n"]) -> Params:
    if form == "temperature":
        return scaling.fit_temperature(logits, target, counted)
    return scaling.fit_weights(logits, target, counted, 0.0, diagonal=form == "vector")


def _held_out_nll(logits: Logits, labels: Labels, penalty: float) -> float:
    total = 0.0
    for fitting, held in _folds(len(labels)):
        calibrator = fit("dirichlet", logits[fitting], labels=labels[fitting], penalty=penalty)
        calibrated = apply(calibrator, logits[held])
        total += float(
            metrics.negative_log_likelihood(logits=calibrated, labels=labels[held]).sum()
        )
    return total


def _folds(count: int) -> Iterator[tuple[Int[np.ndarray, " fitting"], Int[np.ndarray, " held"]]]:
    """Folds of one size, so that a fit compiles once. The remainder is always fitted on."""
    if count < _FOLDS:
        raise ValueError(f"cross-validation has {count} row(s) for {_FOLDS} folds")
    order = np.random.RandomState(0).permutation(count)[:_MOST_ROWS]
    size = len(order) // _FOLDS
    for fold in range(_FOLDS):
        turned = np.roll(order, -fold * size)
        yield turned[size:], turned[:size]
