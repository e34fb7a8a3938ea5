"""Simulated pairs of models on the same questions, for measuring how often intervals cover."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.random import Generator
from scipy.special import expit, logit, softmax

from catto_jax.data.readers.storage import InMemory
from catto_jax.predictions.arrays import Predictions
from catto_jax.predictions.reading import read_predictions

Column = Float[np.ndarray, " n"]
SIZE = 100_000


class Model(NamedTuple):
    predictions: Predictions
    chance: Column  # That each answer is right. The true ECE is from these, so it has no noise.


Pair = tuple[Model, Model]


def _predictions(form: str, values: np.ndarray, labels: np.ndarray) -> Predictions:
    first = read_predictions(InMemory("simulated", [{form: values[0].tolist()}]), "")
    return dataclasses.replace(first.take(np.zeros(SIZE, int)), values=values, labels=labels)


def options(
    random: Generator,
    scales: tuple[float, float],
    skill: float = 1.5,
    noise: tuple[float, float] = (0, 0),
    changed: float = 1,
    guessed: float = 0,
) -> Pair:
    """Four options. Each model's logits are the true ones, with noise added, times its scale.

    Args:
        random: For the questions.
        scales: Each model's. Without noise, 1 is calibrated and more is overconfident.
        skill: The true logits' standard deviation.
        noise: Each model's standard deviation.
        changed: The share of the questions that get noise.
        guessed: The share of the labels that are drawn evenly, whatever the logits.
    """
    true = skill * random.normal(size=(SIZE, 4))
    probs = (1 - guessed) * softmax(true, axis=1) + guessed / 4
    labels = np.argmax(np.log(probs) + random.gumbel(size=probs.shape), axis=1)

    def model(scale: float, spread: float) -> Model:
        errors = spread * random.normal(size=true.shape) * (random.random((SIZE, 1)) < changed)
        logits = scale * (true + errors)
        chance = probs[np.arange(SIZE), logits.argmax(axis=1)]
        return Model(_predictions("logits", logits, labels), chance)

    return model(scales[0], noise[0]), model(scales[1], noise[1])


def answers(
    random: Generator,
    beta: tuple[float, float],
    first: Callable[[Column], Column],
    second: Callable[[Column], Column] = lambda chance: chance,
    shared: float = 1,
    jitter: float = 0,
) -> Pair:
    """Free answers, whose chances of being right have a beta distribution.

    Args:
        random: For the questions.
        beta: That distribution's parameters.
        first: The first model's confidence, from the chance.
        second: The second model's.
        shared: The share of the questions that both answer alike. The rest are independent.
        jitter: The standard deviation of noise on the first model's confidence.
    """
    chances, lucks = random.beta(*beta, (2, SIZE)), random.random((2, SIZE))
    alike = random.random(SIZE) < shared
    chances[1, alike], lucks[1, alike] = chances[0, alike], lucks[0, alike]
    stated = np.clip([first(chances[0]) + random.normal(0, jitter, SIZE), second(chances[1])], 0, 1)
    own, other = (
        Model(_predictions("confidence", confidence, (luck < chance).astype(int)), chance)
        for confidence, chance, luck in zip(stated, chances, lucks, strict=True)
    )
    return own, other


def plus(gap: float) -> Callable[[Column], Column]:
    return lambda chance: chance + gap


def sharper(scale: float, shift: float = 0) -> Callable[[Column], Column]:
    return lambda chance: expit(scale * logit(chance) + shift)


def wavy(chance: Column) -> Column:
    """Too high and too low by turns."""
    return chance + 0.1 * np.sin(12 * chance)


def zigzag(chance: Column) -> Column:
    """Neighbouring bins have changed places."""
    return chance + np.where(chance % 0.2 < 0.1, 0.1, -0.1)


def one_bad_bin(chance: Column) -> Column:
    return np.where(chance > 0.7, 0.99, chance)


def verbal(chance: Column) -> Column:
    return np.array([0.5, 0.8, 0.9, 1])[np.searchsorted([0.3, 0.55, 0.8], chance)]


def informed(random: Generator, lift: float) -> Pair:
    """A copy whose log-odds are raised wherever it is right, and lowered elsewhere."""
    _, (rows, chance) = answers(random, (4, 2), plus(0))
    stated = expit(logit(rows.values) + lift * (2 * rows.labels - 1))
    return Model(dataclasses.replace(rows, values=stated), rows.labels), Model(rows, chance)


_options = functools.partial(functools.partial, options)


def _answers(*settings: Any, **more: float) -> Callable[[Generator], Pair]:
    return lambda random: answers(random, *settings, **more)


NEAR_TWINS = {
    "calibrated, noise of 0.05 on the logits": _options(scales=(1, 1), noise=(0.05, 0)),
    "overconfident, noise of 0.05 on the logits": _options(scales=(2.5, 2.5), noise=(0.02, 0)),
    "calibrated, noise of 0.02 on the logits": _options(scales=(1, 1), noise=(0.02, 0)),
    "calibrated, temperature 1.03": _options(scales=(1 / 1.03, 1)),
    "overconfident, temperature 1.05": _options(scales=(2 / 1.05, 2)),
    "calibrated, noise of 0.01 on the confidence": _answers((4, 2), plus(0), jitter=0.01),
}
# In each of these the first model's ECE is about 0.13 above the second's.
APART = {
    "ECE 0.23 and 0.10": _options(scales=(3.05, 1.51)),
    "ECE 0.18 and 0.05": _options(scales=(2.25, 1.22)),
    "ECE 0.13 and 0, accuracy 0.61": _options(scales=(1.72, 1)),
    "ECE 0.13 and 0, accuracy 0.84": _options(scales=(6, 1), skill=4.4),
}
OTHERS = {
    "as far over as under": _answers((6, 4), plus(0.065), plus(-0.065)),
    "a little overconfident": _options(scales=(1.12, 1)),
    "a little too sharp, both ways": _answers((1.5, 1.5), sharper(1.15)),
    "sharper and softer": _options(scales=(1.5, 0.65)),
    "underconfident": _options(scales=(0.4, 1), skill=2.5),
    "weak": _options(scales=(8, 1), skill=0.2),
    "strong": _options(scales=(2, 1), skill=25),
    "piled near 1": _options(scales=(15, 1)),
    "piled near 1, both": _options(scales=(15, 10), noise=(0.5, 0.5)),
    "sure, with rare large losses": _options(scales=(1, 0.3), skill=25, guessed=0.03),
    "other answers": _options(scales=(2, 0.8), noise=(1, 1)),
    "other answers, equally good": _options(scales=(1, 1), noise=(0.7, 0.7)),
    "other answers, few wrong": _options(scales=(1, 1), skill=12, noise=(3, 0)),
    "a tenth of the rows differ": _options(scales=(2, 2), noise=(4, 0), changed=0.1),
    "a copy that knows a little more": functools.partial(informed, lift=0.05),
    "a copy that knows much more": functools.partial(informed, lift=0.4),
    "independent, calibrated": _answers((4, 2), plus(0), shared=0),
    "independent, one calibrated": _answers((4, 3), plus(0.15), shared=0),
    "independent, even chances": _answers((1, 1), sharper(3), shared=0),
    "half shared, low accuracy": _answers((1.5, 3.5), sharper(1, 2), shared=0.5),
    "half shared, high accuracy": _answers((16, 0.5), sharper(3), shared=0.5),
    "gaps of both signs": _answers((1.5, 1.5), sharper(2.5), sharper(0.5)),
    "wavy gaps": _answers((2, 1.5), wavy),
    "gaps that change sign at every bin": _answers((2, 2), zigzag),
    "wavy gaps against even ones": _answers((2, 1.5), wavy, plus(0.037)),
    "gaps of either sign against even ones": _answers((2, 2), zigzag, plus(0.1)),
    "one bad bin, independent": _answers((2, 2), one_bad_bin, plus(0.04), shared=0),
    "one bad bin, shared answers": _answers((2, 2), one_bad_bin, plus(0.04)),
    "always sure, seldom wrong": _answers((24, 1), lambda chance: 0 * chance + 0.9999),
    "four stated values": _answers((3, 2), verbal, lambda chance: chance.round(1)),
    "constant confidences": _answers((7, 3), lambda chance: 0 * chance + 0.9, sharper(0, 0.8473)),
    "confidence that ranks backwards": _answers((2, 2), sharper(-1), sharper(1, 1)),
}
POPULATIONS: dict[str, Callable[..., Pair]] = NEAR_TWINS | APART | OTHERS
