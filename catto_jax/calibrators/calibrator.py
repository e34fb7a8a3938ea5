"""A fitted calibrator: applying it, and storing it as plain JSON values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from catto_jax.calibrators import confidence, decision, scaling

# Logits, with `-inf` for a class that a row lacks; or only each answer's confidence.
Predictions = Float[Array, "n classes"] | Float[Array, " n"]


class Method(NamedTuple):
    form: str  # Of its map: a key of _RANKS.
    needs: str  # "labels", "reference" or "both".
    notes: tuple[str, ...] = ()  # Numbers among its params that the map does not use.


METHODS = {
    **{
        name: Method(name, "labels")
        for name in (
            "temperature",
            "platt",
            "histogram",
            "isotonic",
            "vector",
            "matrix",
            "dirichlet",
            "decision",
        )
    },
    "kl": Method("temperature", "reference"),
    "kl_vector": Method("vector", "reference"),
    "kl_matrix": Method("matrix", "reference"),
    "daca": Method("temperature", "reference"),
    "daca_vector": Method("vector", "reference"),
    "daca_matrix": Method("matrix", "reference"),
    "label_free": Method("temperature", "reference"),
    "few_labels": Method("temperature", "both", ("temperature_low", "temperature_high")),
    "none": Method("none", "labels"),
}
CONFIDENCE_MAPS = {
    "platt": confidence.platt,
    "isotonic": confidence.isotonic,
    "histogram": confidence.histogram,
}
# The parameters of each form, with their numbers of axes. The last two axes have one length.
_RANKS: dict[str, dict[str, int]] = {
    "none": {},
    "temperature": {"temperature": 0},
    "platt": {"slope": 0, "intercept": 0},
    "isotonic": {"knots": 1, "values": 1},
    "histogram": {"values": 1},
    "vector": {"weights": 1, "bias": 1},
    "matrix": {"weights": 2, "bias": 1},
    "dirichlet": {"weights": 2, "bias": 1, "penalty": 0},
    "decision": {"partitions": 3, "shifts": 3},
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibrator:
    method: str = dataclasses.field(metadata={"static": True})
    params: dict[str, Array]
    # The class whose probability a map of one confidence calibrates. None for the answer's.
    positive_class: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def classes(self) -> int | None:
        """How many it is for, if it maps each class in its own way."""
        sized = self.params.get("bias", self.params.get("shifts"))
        return None if sized is None else sized.shape[-1]


@jax.jit
def apply(calibrator: Calibrator, predictions: Predictions) -> Predictions:
    """Logits to calibrated log-probabilities, or confidences to calibrated confidences."""
    form, params = METHODS[calibrator.method].form, calibrator.params
    if form == "none":
        return predictions if predictions.ndim == 1 else jax.nn.log_softmax(predictions)
    if (positive := calibrator.positive_class) is not None:
        if predictions.ndim == 1 or predictions.shape[1] <= positive:
            raise ValueError(f"the calibrator is for class {positive}, which these rows lack")
        mapped = CONFIDENCE_MAPS[form](jax.nn.softmax(predictions)[:, positive], params)
        return confidence.with_probability(predictions, positive, mapped)
    if predictions.ndim == 1:
        if form in CONFIDENCE_MAPS:
            return CONFIDENCE_MAPS[form](predictions, params)
        return jnp.exp(apply(calibrator, confidence.as_logits(predictions))[:, 1])
    if form in CONFIDENCE_MAPS:
        top = jax.nn.softmax(predictions).max(axis=1)
        return confidence.with_confidence(predictions, CONFIDENCE_MAPS[form](top, params))
    if form == "temperature":
        return jax.nn.log_softmax(scaling.with_temperature(predictions, params["temperature"]))
    if (classes := calibrator.classes) != predictions.shape[1]:
        raise ValueError(f"the calibrator is for {classes} classes, not {predictions.shape[1]}")
    if form == "decision":
        return decision.apply(predictions, params)
    inputs = jax.nn.log_softmax(predictions) if form == "dirichlet" else predictions
    return jax.nn.log_softmax(scaling.with_weights(inputs, params))


def to_dict(calibrator: Calibrator) -> dict[str, Any]:
    """What `json.dump` stores."""
    params = {name: np.asarray(value).tolist() for name, value in calibrator.params.items()}
    method, positive = calibrator.method, calibrator.positive_class
    stored = {"format_version": _version(positive), "method": method, "params": params}
    return stored | ({"positive_class": positive} if method in CONFIDENCE_MAPS else {})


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
    if positive is not None and not (
        method in CONFIDENCE_MAPS and type(positive) is int and positive >= 0
    ):
        raise ValueError(f"{method} cannot have the positive_class {positive!r}")
    ranks = _RANKS[METHODS[method].form] | dict.fromkeys(METHODS[method].notes, 0)
    try:
        params = {name: np.array(stored["params"][name], float) for name in ranks}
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
    if not (
        all(np.isfinite(value).all() for value in params.values())
        and params.get("temperature", 1) > 0
        and np.all(np.abs(params.get("values", 0) - 0.5) <= 0.5)
        and np.all(np.diff(params.get("knots", [])) > 0)
    ):
        raise ValueError("one of its params is out of range")
    return Calibrator(method, {name: jnp.asarray(x) for name, x in params.items()}, positive)


def _version(positive_class: int | None) -> int:
    """A reader of version 1 would apply a class's map to the answer, so it must refuse it."""
    return 1 if positive_class is None else 2
