"""Two ways to set the level of the confidences, which LitCab's loss only ranks."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize_scalar

from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered
from catto_jax.models.litcab import Layer
from catto_jax.predictions import origins
from catto_jax.predictions.calibrate import calibrate
from catto_jax.predictions.calibrator_files import FittedCalibrator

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


def platt_map(
    *answered: Answered, whole: bool = False, made_by: Sequence[origins.Origin] = ()
) -> FittedCalibrator:
    """Fitted to the model's own confidences: a layer's would flatter its training answers.

    `made_by` says, for each answer, what the map is to be used with.
    """
    columns = {
        "confidence": np.concatenate([each.confidence(whole) for each in answered]),
        "correct": np.concatenate([each.correct for each in answered]),
    }
    return calibrate(columns | ({origins.FIELD: made_by} if made_by else {}), method="platt")


def mapped(
    platt: FittedCalibrator | None, confidence: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    if not platt:
        return confidence
    return np.array([line["confidence"] for line in platt.apply({"confidence": confidence})])
