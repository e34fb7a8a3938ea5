"""`auto`: do nothing, and take each step to a more flexible map only on evidence.

Picking the best score of many is no evidence: on few rows the luckiest method wins, and it is
usually the most flexible one. A temperature and Platt's line have so few parameters that the
likelihood on the fitting rows can judge them, which needs the fewest rows. The other methods must
beat the method in hand on held-out rows, by several standard errors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax.calibrators import confidence, scaling
from catto_jax.calibrators.calibrator import UNCALIBRATED, Calibrator, Predictions, apply
from catto_jax.calibrators.fitting import brier_scores, fit, held_out_brier
from catto_jax.calibrators.method import MAX_MATRIX_CLASSES, Labels, Params

# The log-likelihood, in nats, that each must gain over doing nothing.
_PRICES = {"none": 0.0, "temperature": 2.0, "platt": 5.0}
_SHARPENING_PRICE = 1.5  # More, for a temperature under 1: models are seldom too unsure.
_PRIOR_ROWS = 3.0  # The model's own probabilities count as this many labels, so τ stays finite.
_LEAST_LIKELIHOOD = 0.005  # Of a row, so that one stray label cannot pay for Platt's line.
_STANDARD_ERRORS = 2.5
_LEAST_ROWS = 100  # For any flexible method, and to do without a reference.
_ROWS_PER_PARAMETER = 10


class Choice(NamedTuple):
    calibrator: Calibrator
    held_out_brier: dict[str, float]  # Empty where the rows are too few for flexible methods.


def choose(
    predictions: Predictions, labels: Labels, *, bins: int = 10, positive_class: int | None = None
) -> Choice:
    """The arguments are those of `fit`."""
    predictions, labels = jnp.asarray(predictions, float), jnp.asarray(labels, int)
    simple = [
        UNCALIBRATED,
        Calibrator("temperature", _fit_temperature(predictions, labels)),
        fit("platt", predictions, labels=labels, positive_class=positive_class),
    ]
    nll, brier = np.transpose([_losses(each, predictions, labels) for each in simple])
    nll[1] += _SHARPENING_PRICE * float(simple[1].params["temperature"] < 1)
    # A few sure mistakes can rule a fit, and flatten every other row for their sake.
    costs = np.where(brier <= brier[0], nll + [_PRICES[each.method] for each in simple], np.inf)
    chosen = simple[costs.argmin()]
    if not (flexible := _flexible_methods(predictions, bins)):
        return Choice(chosen, {})

    settings: dict[str, Any] = {"bins": bins, "positive_class": positive_class}
    if "dirichlet" in flexible:  # Chosen once: in each fold it would take five times as long.
        settings["penalty"] = float(fit("dirichlet", predictions, labels=labels).params["penalty"])
    scores = {
        method: held_out_brier(method, predictions, labels, **settings)
        for method in (*_PRICES, *flexible)
    }
    method = chosen.method
    for rival in scores:
        gain = scores[method] - scores[rival]
        if gain.mean() > _STANDARD_ERRORS * gain.std() / np.sqrt(len(gain)) + 1e-6:
            method = rival
    if method != chosen.method:
        chosen = fit(method, predictions, labels=labels, **settings)
    return Choice(chosen, {name: float(each.mean()) for name, each in scores.items()})


def better_with_reference(chosen: Calibrator, labelled: int, rows: int) -> str | None:
    """The method to take in place of `choose`'s, where a reference has all the rows.

    The labels have shown that a temperature is wanted. While they are few, the reference helps.
    """
    helps = chosen.method == "temperature" and labelled < min(rows, _LEAST_ROWS)
    return "few_labels" if helps else None


def _flexible_methods(predictions: Predictions, bins: int) -> list[str]:
    """Those that the rows are enough for. Maps that tie confidences come last, so win least."""
    parameters = {}
    # Of two classes, each of these is Platt's line again.
    if predictions.ndim == 2 and (classes := predictions.shape[1]) > 2:
        parameters["vector"] = 2 * classes
        if classes <= MAX_MATRIX_CLASSES:  # Dirichlet's penalty holds all but its diagonal down.
            parameters |= {"dirichlet": 2 * classes, "matrix": classes * (classes + 1)}
    parameters |= {"isotonic": 0, "histogram": bins}
    needed = {name: max(_LEAST_ROWS, _ROWS_PER_PARAMETER * n) for name, n in parameters.items()}
    return [name for name, rows in needed.items() if rows <= len(predictions)]


@jax.jit
def _fit_temperature(predictions: Predictions, labels: Labels) -> Params:
    logits = confidence.as_logits(predictions) if predictions.ndim == 1 else predictions
    own = _PRIOR_ROWS / (len(labels) + _PRIOR_ROWS)
    target = (1 - own) * jax.nn.one_hot(labels, logits.shape[1]) + own * jax.nn.softmax(logits)
    return scaling.fit_temperature(logits, jnp.log(target), jnp.ones(len(labels)))


@jax.jit
def _losses(calibrator: Calibrator, predictions: Predictions, labels: Labels) -> Float[Array, "2"]:
    """The negative log-likelihood and the Brier score, summed over the rows."""
    calibrated = apply(calibrator, predictions)
    log_probs = confidence.as_logits(calibrated) if calibrated.ndim == 1 else calibrated
    right = jnp.exp(jnp.take_along_axis(log_probs, labels[:, None], axis=1))
    nll = -jnp.log(right + _LEAST_LIKELIHOOD).sum()
    return jnp.stack([nll, brier_scores(calibrator, predictions, labels).sum()])
