"""Our loss for the stated number: a cross-entropy against a bell curve around its target.

DPO learns one bit from a pair: this number and not that one. Here each response ranks all ten
levels, and teaches that near numbers are alike.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from catto_jax import losses
from catto_jax.data.examples import as_pairs, tokenize
from catto_jax.data.packing import Example, common_prefix
from catto_jax.data.readers.sources import Records
from catto_jax.data.tokens import Encoder
from catto_jax.predictions.stated import find_stated
from catto_jax.store import Store
from catto_jax.training.pairs import Pairs, PerPair
from catto_jax.training.stages import Stage, StageContext
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import StageInputs

# The middle of each ten. One digit then decides the number, so greedy decoding finds the likeliest.
LEVELS = tuple(range(5, 100, 10))

_LEAST_SHARE = 1e-30


def nearest_level(target: float) -> int:
    return LEVELS[min(int(target * len(LEVELS)), len(LEVELS) - 1)]


def with_level(text: str, level: int) -> str:
    stated = find_stated(text)
    assert stated
    return stated.in_two_digits(text, level)


def bell(target: float, spread: float) -> Float[np.ndarray, " levels"]:
    """Each level's share. `target` is from 0 to 1, and `spread` is in points."""
    logits = -0.5 * np.square((np.array(LEVELS) - 100 * target) / spread)
    return np.exp(logits - np.logaddexp.reduce(logits))


def number(pairs: Pairs) -> PerPair:
    """The cross-entropy of the response from its number on, with the bell at the deciding token."""
    chosen, shares = pairs.chosen, pairs.option_probs
    assert shares is not None
    as_written = -chosen.sum(jnp.where(_before_number(pairs), 0, chosen.token_logp))
    return as_written - (pairs.extra["shift"] * jnp.log(shares + _LEAST_SHARE)).sum(axis=1)


def answer(pairs: Pairs) -> PerPair:
    """Holds the tokens before the number at their probabilities, so `C_i` stays what was taught."""
    chosen = pairs.chosen
    drift = losses.kl_penalty(logp=chosen.token_logp, ref_logp=chosen.ref_token_logp)
    return chosen.sum(jnp.where(_before_number(pairs), drift, 0))


def _before_number(pairs: Pairs) -> Array:
    return jnp.arange(pairs.chosen.mask.shape[1])[None] < pairs.extra["place"][:, None]


class _Number(NamedTuple):
    place: int  # In the response, of the first token in which the levels differ.
    tokens: Int[np.ndarray, " levels"]  # Each level's there; -1 if an earlier one has the same.
    shift: Float[np.ndarray, " levels"]  # The bell, less 1 at the level that is written.


class SoftTargets(Stage):
    """Its rows' responses state their `targets` at the nearest level."""

    example_inputs = StageInputs(
        np.zeros((1, len(LEVELS)), np.int32),
        per_pair={"place": np.zeros(1, np.int32), "shift": np.zeros((1, len(LEVELS)), np.float32)},
    )

    def __init__(self, targets: Sequence[float], spread: float, steps: int) -> None:
        super().__init__("the run", [Term("number", number), Term("answer", answer)], steps)
        self._targets, self._spread = self.identity = list(targets), spread
        self._numbers: dict[bytes, _Number] = {}  # By the key of a pair.

    def prepare(
        self, records: Records, pairs: Sequence[Example], encoder: Encoder, store: Store
    ) -> None:
        at_every_level = [
            each._replace(responses=[with_level(cast(str, each.responses[0]), x) for x in LEVELS])
            for each in as_pairs(records, seed=0)
        ]
        by_prompt = collections.defaultdict(list)
        for example, target in zip(
            tokenize(at_every_level, encoder, store), self._targets, strict=True
        ):
            written = example.responses[LEVELS.index(nearest_level(target))]
            by_prompt[example.prompt.tobytes()].append((written, self._number(example, target)))
        for pair in pairs:
            (response,) = pair.responses  # It may be cut to the length limit.
            self._numbers[pair.key] = next(
                found
                for written, found in by_prompt[pair.prompt.tobytes()]
                if common_prefix(written, response) == len(response)
            )

    def inputs(self, context: StageContext) -> StageInputs:
        found = (self._numbers[pair.key] for pair in context.pairs)
        places, tokens, shifts = map(np.stack, zip(*found, strict=True))
        return StageInputs(tokens, per_pair={"place": places.astype(np.int32), "shift": shifts})

    def _number(self, example: Example, target: float) -> _Number:
        place = min(common_prefix(example.responses[0], each) for each in example.responses)
        tokens = np.array([each[place] for each in example.responses], np.int32)
        first = (tokens[:, None] == tokens[None]).argmax(axis=1)
        shift = bell(target, self._spread) - np.equal(LEVELS, nearest_level(target))
        merged = np.bincount(first, shift, len(LEVELS)).astype(np.float32)
        return _Number(place, np.where(first == np.arange(len(LEVELS)), tokens, -1), merged)
