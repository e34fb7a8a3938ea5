"""Recognising the rows that a calibrator was fitted on, from eight bytes for each.

Those are a hash of the row's id, and the log-odds of its answer. Neither is enough alone: fresh
rows often have the same ids (0, 1, 2, ...), and stated confidences repeat. So matches count only
where they are more than chance would give.
"""

import base64
import zlib

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from catto_jax.predictions.arrays import Predictions, Seen

_MARK = np.dtype([("id", "<u4"), ("log_odds", "<f4")])
_NO_ID = 0
# In log-odds: the same numbers; and the same question, scored again in float32 or in bfloat16.
_TOLERANCES = (0.0, 1e-3, 0.3)
_BY_CHANCE = 1e-4  # How seldom fresh rows may be taken for fitted ones.
_SAME_FLOAT = 1e-7  # About the chance that two unrelated log-odds are equal in float32.
_MOST_REPEATED = 0.5  # Past this share of repeats, a value says little about which row it is.


def encode(rows: Predictions) -> str:
    return base64.b64encode(np.sort(_marks(rows), order="id").tobytes()).decode()


def decode(text: str) -> np.ndarray:
    """Raises `ValueError` for a text that `encode` could not have given."""
    marks = np.frombuffer(base64.b64decode(text, validate=True), _MARK)
    if not len(marks):
        raise ValueError("its row_marks are empty")
    return marks


def recognize(encoded: str, rows: Predictions) -> Int[np.ndarray, " n"]:
    """A `Seen` for each row."""
    fitted, marks = decode(encoded), _marks(rows)
    values, ordered = marks["log_odds"], np.sort(fitted["log_odds"])
    partners = fitted[np.searchsorted(fitted["id"], marks["id"]).clip(max=len(fitted) - 1)]
    has_id = (marks["id"] != _NO_ID) & (fitted["id"] != _NO_ID).all()
    shares_id = (partners["id"] == marks["id"]) & (marks["id"] != _NO_ID) & rows.has_confidence
    seen = np.zeros(len(rows), bool)
    for tolerance in _TOLERANCES:
        close = np.abs(partners["log_odds"] - values) <= tolerance
        # A fresh row is as likely to be close to any other fitted row as to that of its id.
        near = np.searchsorted(ordered, values + tolerance, "right")
        near -= np.searchsorted(ordered, values - tolerance)
        chance = (near - close) / max(len(fitted) - 1, 1) + max(tolerance, _SAME_FLOAT)
        open_ = shares_id & ~seen
        seen |= _beyond_chance(close & open_, chance[open_].clip(max=1))

    # Rows that have no ids, or other ones. A fresh value is among the fitted ones as often as one
    # of those is among the rest.
    repeated = 1 - np.sum(np.unique(ordered, return_counts=True)[1] == 1) / len(fitted)
    if repeated > _MOST_REPEATED:
        return np.where(seen, Seen.YES, np.where(has_id, Seen.NO, Seen.UNKNOWN))
    chance = np.full(np.sum(~seen), min(repeated + len(fitted) * _SAME_FLOAT, 1))
    seen |= _beyond_chance(np.isin(values, ordered) & ~seen, chance)
    return np.where(seen, Seen.YES, Seen.NO)


def _beyond_chance(
    matches: Bool[np.ndarray, " n"], chance: Float[np.ndarray, " tried"]
) -> Bool[np.ndarray, " n"]:
    """The matches, or none of them, by a binomial test."""
    count = matches.sum()
    if count and special.bdtrc(count - 1, len(chance), chance.mean()) < _BY_CHANCE:
        return matches
    return np.zeros_like(matches)


def _marks(rows: Predictions) -> np.ndarray:
    """The same for logits, probabilities and confidences, and in any order of the options."""
    marks = np.zeros(len(rows), _MARK)
    marks["id"] = [
        _NO_ID if id_ is None else zlib.crc32(id_.encode(errors="replace")) or 1 for id_ in rows.ids
    ]
    marks["log_odds"] = special.logit(rows.outcomes().confidence.clip(1e-12, 1 - 1e-12))
    return marks
