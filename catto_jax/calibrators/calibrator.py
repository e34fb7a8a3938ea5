"""A fitted calibrator: applying it, and storing it as plain JSON values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from catto_jax.calibrators import confidence, conformal
from catto_jax.calibrators.method import Method
from catto_jax.calibrators.table import METHODS

# Logits, with `-inf` for a class that a row lacks; or only each answer's confidence.
Predictions = Float[Array, "n classes"] | Float[Array, " n"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibrator:
    method: str = dataclasses.field(metadata={"static": True})
    params: dict[str, Array]
    # The class whose probability a map of one confidence calibrates. None for the answer's.
    positive_class: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def kind(self) -> Method:
        """The entry of `METHODS` that `method` names."""
        return METHODS[self.method]

    @property
    def classes(self) -> int | None:
        """How many it is for, if it maps each class in its own way."""
        if not self.kind.is_per_class:
            return None
        return next(value.shape[-1] for value in self.params.values() if np.ndim(value))

    @property
    def scalars(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.params.items() if not np.ndim(value)}


UNCALIBRATED = Calibrator("none", {})


@jax.jit
def apply(calibrator: Calibrator, predictions: Predictions) -> Predictions:
    """Logits to calibrated log-probabilities, or confidences to calibrated confidences."""
    kind, params, positive = calibrator.kind, calibrator.params, calibrator.positive_class
    if positive is not None and (predictions.ndim == 1 or predictions.shape[1] <= positive):
        raise ValueError(f"the calibrator is for class {positive}, which these rows lack")
    if kind.is_identity and predictions.ndim == 1:
        return predictions
    values = taken_by(kind, predictions, positive)
    if (classes := calibrator.classes) and classes != values.shape[1]:
        raise ValueError(f"the calibrator is for {classes} classes, not {values.shape[1]}")
    mapped = kind.apply(values, params)
    if kind.takes == "scores":
        return mapped
    if kind.takes != "probability":
        return jnp.exp(mapped[:, 1]) if predictions.ndim == 1 else mapped
    if predictions.ndim == 1:
        return mapped
    if positive is None:
        return confidence.with_confidence(predictions, mapped)
    return confidence.with_probability(predictions, positive, mapped)


@jax.jit
def prediction_sets(
    calibrator: Calibrator, logits: Float[Array, "n classes"]
) -> Bool[Array, "n classes"]:
    """Of a `conformal` one: whether each class is in its row's set."""
    if not calibrator.kind.makes_sets:
        raise ValueError(f"{calibrator.method} makes no sets")
    return conformal.sets(logits, calibrator.params)


def taken_by(kind: Method, predictions: Predictions, positive_class: int | None) -> Array:
    """The predictions as the method `takes` them."""
    if kind.takes == "scores":
        return predictions.reshape(len(predictions), -1)
    if kind.takes != "probability":
        logits = confidence.as_logits(predictions) if predictions.ndim == 1 else predictions
        return jax.nn.log_softmax(logits) if kind.takes == "log_probs" else logits
    if predictions.ndim == 1:
        return predictions
    probs = jax.nn.softmax(predictions)
    return probs.max(axis=1) if positive_class is None else probs[:, positive_class]


def to_dict(calibrator: Calibrator) -> dict[str, Any]:
    """What `json.dump` stores."""
    params = {name: np.asarray(value).tolist() for name, value in calibrator.params.items()}
    method, positive = calibrator.method, calibrator.positive_class
    stored = {"format_version": _version(positive), "method": method, "params": params}
    return stored | ({"positive_class": positive} if calibrator.kind.takes == "probability" else {})


def from_dict(stored: Mapping[str, Any]) -> Calibrator:
    """The inverse of `to_dict`. Raises `ValueError` for anything that it could not have given."""
    positive = stored.get("positive_class")
    if (version := stored.get("format_version")) != _version(positive):
        raise ValueError(
            f"its format_version is {version!r}, and this release reads 1, or 2 with a "
            "positive_class"
        )
    if (method := str(stored.get("method"))) not in METHODS:
        raise ValueError(f"its method {method!r} is none of {', '.join(METHODS)}")
    kind, ranks = METHODS[method], METHODS[method].ranks
    if positive is not None and not (
        kind.takes == "probability" and type(positive) is int and positive >= 0
    ):
        raise ValueError(f"{method} cannot have the positive_class {positive!r}")
    try:
        params: dict[str, Any] = {name: np.array(stored["params"][name], float) for name in ranks}
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"its params must hold numbers for {', '.join(ranks)}") from None
    lengths = {length for value in params.values() for length in value.shape[-2:]}
    rounds = {value.shape[:-2] for value in params.values()}
    if (
        len(lengths) > 1
        or len(rounds) > 1
        or 0 in lengths
        or any(params[n].ndim != ranks[n] for n in ranks)
    ):
        raise ValueError("the shapes of its params do not fit together")
    if not (all(np.isfinite(value).all() for value in params.values()) and kind.in_range(params)):
        raise ValueError("one of its params is out of range")
    return Calibrator(method, {name: jnp.asarray(x) for name, x in params.items()}, positive)


def _version(positive_class: int | None) -> int:
    """A reader of version 1 would apply a class's map to the answer, so it must refuse it."""
    return 1 if positive_class is None else 2
