"""A temperature for the token logits, chosen for the Brier score of whole answers."""

import math

import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize_scalar

from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered
from catto_jax.models.litcab import Layer

_LOG_BOUNDS = (math.log(0.25), math.log(4))


def with_temperature(head: Head, layer: Layer, *unseen: Answered) -> Layer:
    """`unseen` are answers that the layer was not fitted to."""

    def scaled(log_temperature: float) -> Layer:
        return layer | {"temperature": jnp.float32(math.exp(log_temperature))}

    def brier(log_temperature: float) -> float:
        scores = [x.brier(head.confidences(scaled(log_temperature), x.answers)) for x in unseen]
        return float(np.average(scores, weights=[len(x.answers) for x in unseen]))

    found = minimize_scalar(brier, bounds=_LOG_BOUNDS, method="bounded", options={"xatol": 0.01})
    return scaled(found.x)
