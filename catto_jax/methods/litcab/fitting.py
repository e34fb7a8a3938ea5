"""Fitting LitCab's layer to hidden states that were computed once."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from catto_jax import losses
from catto_jax.inference.forward import response_sums
from catto_jax.inference.language_model import LanguageModel
from catto_jax.methods.litcab.answers import MOST_WRONG, Answer, Answered, Group, mapped
from catto_jax.methods.litcab.settings import FitSettings
from catto_jax.models.decoder import Decoder
from catto_jax.models.head import head_stats
from catto_jax.models.litcab import FittedLayer, Layer, new_layer
from catto_jax.models.spec import ModelSpec
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import bar
from catto_jax.store import Arrays, Store, key_of

_ANSWERS_A_PASS = 256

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
    """The layer of the epoch that is best on validation, and each epoch's Brier score from 0.

    That is of the confidences after `platt`.
    """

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


class _Packed(NamedTuple):
    states: Float[Any, "1 targets embed"]
    tokens: Int[Any, "1 targets"]
    owners: Int[Any, "1 targets"]


class Head(NamedTuple):
    spec: ModelSpec
    matrix: Float[Array, "vocab embed"]

    @classmethod
    def of(cls, model: LanguageModel) -> "Head":
        matrix = Decoder(model.spec).bind(model.weights).output_matrix()
        return cls(model.spec, matrix.astype("float32"))

    def confidences(self, layer: Layer, answers: Sequence[Answer]) -> Float[np.ndarray, " n"]:
        """The geometric mean of each answer's token probabilities."""
        parts = [answers[i : i + _ANSWERS_A_PASS] for i in range(0, len(answers), _ANSWERS_A_PASS)]
        packed = (self._pack(dict(enumerate(part))) for part in parts)
        means = [_mean_logps(*self, layer, each, _ANSWERS_A_PASS)[0] for each in packed]
        return np.exp(np.concatenate(means, dtype=float)[: len(answers)])

    def epochs(
        self, layer: Layer, groups: Sequence[Group], settings: FitSettings, seed: int
    ) -> Iterator[tuple[Layer, float]]:
        """The layer after each pass over the groups, with that pass's mean loss.

        A tied layer starts from the given one's `down` alone.
        """
        if settings.tied:
            embed, width = self.matrix.shape[1], layer["weight"].shape[1]
            layer = layer | {"weight": jnp.zeros((embed, width)), "bias": jnp.zeros(embed)}
        state, draw = optax.adam(settings.learning_rate).init(layer), np.random.RandomState(seed)
        starts = range(0, len(groups), settings.batch_size)
        for _ in range(settings.num_train_epochs):
            order, total = draw.permutation(len(groups)), 0.0
            for start in bar("fitting", len(starts), unit="update", iterable=starts):
                answers = {
                    i * (1 + MOST_WRONG) + j: answer
                    for i, index in enumerate(order[start : start + settings.batch_size])
                    for j, answer in enumerate(groups[index])
                }
                layer, state, loss = _step(
                    *self,
                    layer,
                    state,
                    self._pack(answers),
                    learning_rate=settings.learning_rate,
                    batch_size=settings.batch_size,
                    loss=settings.loss,
                    tied=settings.tied,
                )
                total += float(loss) * settings.batch_size
            yield _untied(self.matrix, layer) if settings.tied else layer, total / len(groups)

    def _pack(self, answers: dict[int, Answer]) -> _Packed:
        """In one of a few sizes. The head skips the chunks that stay empty."""
        states, tokens = (np.concatenate(part) for part in zip(*answers.values(), strict=True))
        owners = np.repeat(list(answers), [len(answer.tokens) for answer in answers.values()])
        chunk = self.spec.head_chunk
        size = chunk * 4 ** math.ceil(math.log(math.ceil(len(tokens) / chunk), 4))
        room = (0, size - len(tokens))
        return _Packed(
            np.pad(states, (room, (0, 0)))[None],
            np.pad(tokens, room)[None],
            np.pad(owners, room, constant_values=-1)[None],
        )


def _untied(matrix: Float[Array, "vocab embed"], layer: Layer) -> Layer:
    """A tied layer moves the hidden state. So what it learns of a token holds for similar ones."""
    return layer | {
        k: jnp.matmul(matrix, layer[k], precision="highest") for k in ("weight", "bias")
    }


@functools.partial(jax.jit, static_argnums=(0, 4))
def _mean_logps(
    spec: ModelSpec, matrix: Array, layer: Layer, packed: _Packed, count: int
) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
    """With each answer's length."""
    states, tokens, owners = packed
    logps = head_stats(spec, states, (matrix, layer), tokens, owners >= 0).target_logp
    lengths = response_sums(jnp.ones_like(logps), owners, count)
    return response_sums(logps, owners, count) / jnp.maximum(lengths, 1), lengths


@functools.partial(jax.jit, static_argnames=("spec", "batch_size", "loss", "tied"))
def _step(
    spec: ModelSpec,
    matrix: Array,
    layer: Layer,
    state: optax.OptState,
    packed: _Packed,
    *,
    learning_rate: float,
    batch_size: int,
    loss: str,
    tied: bool,
) -> tuple[Layer, optax.OptState, Array]:
    def mean_loss(layer: Layer) -> Array:
        layer = _untied(matrix, layer) if tied else layer
        found = _mean_logps(spec, matrix, layer, packed, batch_size * (1 + MOST_WRONG))
        means, lengths = (x.reshape(batch_size, -1) for x in found)
        scores = jnp.exp(means) if loss == "margin" else means
        each = losses.margin_loss(right=scores[:, :1], wrong=scores[:, 1:])
        return each.sum(where=lengths[:, 1:] > 0) / batch_size

    value, grads = jax.value_and_grad(mean_loss)(layer)
    changes, state = optax.adam(learning_rate).update(grads, state)
    return optax.apply_updates(layer, changes), state, value
