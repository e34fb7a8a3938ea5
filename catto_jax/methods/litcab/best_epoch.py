"""The layer of the epoch that is best on the validation questions, fitted once."""

import itertools
import logging
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.litcab.fitting import Group, Head
from catto_jax.methods.litcab.graded_states import Answered
from catto_jax.methods.litcab.levels import mapped
from catto_jax.methods.litcab.settings import FitSettings
from catto_jax.models.litcab import FittedLayer, new_layer
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.runtime.errors import UserError
from catto_jax.store import Arrays, Store, key_of

_log = logging.getLogger(__name__)


def fit_layer(
    model: LanguageModel,
    groups: Sequence[Group],
    validation: Answered,
    platt: FittedCalibrator | None,
    settings: FitSettings,
    seed: int,
    store: Store,
) -> tuple[FittedLayer, list[float]]:
    """With each epoch's Brier score, from epoch 0. That is of the confidences after `platt`."""

    def fit() -> Arrays:
        head, start = Head.of(model), new_layer(model.spec.architecture, settings.rank, seed)
        best, scores = start, list[float]()
        epochs = head.epochs(start, groups, settings, seed)
        for layer, loss in itertools.chain([(start, 0.0)], epochs):
            if not math.isfinite(loss):
                raise UserError("The layer's loss is not finite. Lower `learning_rate`.")
            confidence = mapped(platt, head.confidences(layer, validation.answers))
            scores.append(validation.brier(confidence))
            _log.info("Epoch %d: Brier score %.4f on validation.", len(scores) - 1, scores[-1])
            best = layer if np.argmin(scores) == len(scores) - 1 else best
        store.clear()  # A layer may be as large as the output matrix, so only the last is kept.
        return {name: np.asarray(x) for name, x in best.items()} | {"scores": np.array(scores)}

    judged_by = validation.answers, validation.correct, platt and platt.params
    arrays = store.cached(key_of("LitCab layer", model, groups, judged_by, settings, seed), fit)
    scores = arrays.pop("scores").tolist()
    weights = {name: jnp.asarray(x) for name, x in arrays.items()}
    return FittedLayer(weights, model.name, model.fingerprint), scores
