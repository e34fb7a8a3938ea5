"""Two ways to set the level of the confidences, which LitCab's loss only ranks."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize_scalar

from catto_jax import calibrators
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered
from catto_jax.models.litcab import Layer

_LOG_BOUNDS = (math.log(0.25), math.log(4))


def with_temperature(head: Head, layer: Layer, *unseen: Answered) -> Layer:
    """For the token logits. `unseen` are answers that the layer was not fitted to."""

    def scaled(log_temperature: float) -> Layer:
        return layer | {"temperature": jnp.float32(math.exp(log_temperature))}

    def brier(log_temperature: float) -> float:
        scores = [x.brier(head.confidences(scaled(log_temperature), x.answers)) for x in unseen]
        return float(np.average(scores, weights=[len(x.answers) for x in unseen]))

    found = minimize_scalar(brier, bounds=_LOG_BOUNDS, method="bounded", options={"xatol": 0.01})
    return scaled(found.x)


def platt_map(*answered: Answered, whole: bool = False) -> calibrators.Calibrator:
    """Fitted to the model's own confidences: a layer's would flatter its training answers."""
    confidence = jnp.concatenate([each.confidence(whole) for each in answered])
    correct = jnp.concatenate([each.correct for each in answered])
    return calibrators.fit("platt", confidence, labels=correct)


def mapped(
    platt: calibrators.Calibrator | None, confidence: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    return np.asarray(calibrators.apply(platt, jnp.asarray(confidence))) if platt else confidence
