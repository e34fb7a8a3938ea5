"""Log-probabilities from a model on the devices."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence, Sized
from operator import methodcaller
from typing import Any

from catto_jax.data.examples import as_pairs, option_examples, pair_examples, truncate
from catto_jax.data.packing import Example
from catto_jax.data.records import Pair, Question, Scored, is_blank
from catto_jax.inference.forward import response_logps
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.settings import ScoreSettings
from catto_jax.inference.state_cache import StateCache, require_one_process
from catto_jax.inference.trunk import Trunk, trunk_layers
from catto_jax.models import litcab
from catto_jax.store import NO_STORE, Store, key_of

# Of an option's probability, the least that longer ones leave it. Below this, float32 is noise.
_LEAST_SHARE = 1e-6
_DEFAULTS = ScoreSettings.of({})

_log = logging.getLogger(__name__)


def fitting_options(
    questions: Sequence[Question], model: LanguageModel, limit: int, store: Store
) -> list[Example | None]:
    """None for a question that passes the length limit: part of an option is no option."""
    whole = option_examples(questions, model.encoder, store)
    return [each if truncate(each, limit) is each else None for each in whole]


def scored_options(
    questions: Sequence[Question],
    examples: Sequence[Example | None],
    logps: Sequence[list[float] | None],
    length_norm: str,
    limit: int,
) -> list[Scored]:
    """From the log-probabilities of the options that fit."""
    results = []
    for question, example, own in zip(questions, examples, logps, strict=True):
        if not example or not own:
            results.append(Scored(skipped=_too_long(limit)))
            continue
        own = without_longer_options(example, own)
        if length_norm != "none":
            by_tokens = length_norm == "tokens"
            replies: Sequence[Sized] = example.responses if by_tokens else question.replies
            own = [x / max(len(reply), 1) for x, reply in zip(own, replies, strict=True)]
        results.append(Scored(question.without_empty(own)))
    return results


def without_longer_options(example: Example, logps: Sequence[float]) -> list[float]:
    """The log-probability that a reply begins with each option, and with no longer one.

    Every reply that begins with the tokens of "10" also begins with those of "1", which would
    always win. Options that begin no other keep their values, and equal ones count once.
    """
    options = [tokens.tobytes() for tokens in example.responses]
    left = dict(zip(options, logps, strict=True))
    ordered = sorted(left)  # Those that an option begins come right after it.
    for place, option in reversed([*enumerate(ordered)]):
        longer = itertools.takewhile(methodcaller("startswith", option), ordered[place + 1 :])
        share = 1 - sum(math.exp(left[other] - left[option]) for other in longer)
        left[option] += math.log(max(share, _LEAST_SHARE))
    return [left[option] for option in options]


def _too_long(limit: int) -> str:
    return f"longer than {limit} tokens"


class Scorer:
    """What the store holds is not computed again."""

    def __init__(
        self, model: LanguageModel, store: Store, settings: ScoreSettings = _DEFAULTS
    ) -> None:
        self._model, self._store, self._length_norm = model.open(), store, settings.length_norm
        spec = model.limited_to(settings.max_length)
        layer = settings.litcab
        self._layer = litcab.load(layer, model.name, model.fingerprint) if layer else None
        frozen = trunk_layers(spec, settings.lora_layers)
        self._spec = dataclasses.replace(spec, trunk_layers=frozen)
        self._cache = Store(settings.cache_dir) if frozen else NO_STORE
        if self._cache.keeps:
            require_one_process()

    def pairs(self, pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        whole = pair_examples(as_pairs(pairs, seed=0), self._model.encoder)
        limit = self._spec.max_length
        cuts = [None if isinstance(each, str) else truncate(each, limit) for each in whole]
        lines = []
        for pair, uncut, cut, logps in zip(pairs, whole, cuts, self._logps(cuts), strict=True):
            chosen, rejected, *_ = [*(logps or []), None, None]
            lengths = [*(cut.target_counts if cut else ()), 0, 0]
            line = {"id": pair.id, "chosen_logp": chosen, "rejected_logp": rejected}
            line |= {"chosen_tokens": lengths[0], "rejected_tokens": lengths[1]}
            if any(map(is_blank, pair.responses)):
                line["empty"] = True
            if isinstance(uncut, str):
                line["skipped"] = uncut
            elif cut is not uncut:
                line |= {"truncated": True} if cut else {"skipped": _too_long(limit)}
            lines.append(line)
        return lines

    def replies(self, questions: Sequence[Question]) -> list[Scored]:
        limit = self._spec.max_length
        examples = fitting_options(questions, self._model, limit, NO_STORE)
        return scored_options(questions, examples, self._logps(examples), self._length_norm, limit)

    def _logps(self, examples: Sequence[Example | None]) -> list[list[float] | None]:
        scored = [example for example in examples if example]
        self._model.check_tokens(scored)
        _log.info("Scoring with %s in %s.", self._model.name, self._spec.dtype)
        model, states = self._model.for_scoring(self._spec), None
        if self._cache.keeps:
            states = StateCache(self._cache, model, self._model.fingerprint)
            states.require_room(scored)
        key = key_of(self._model, self._layer) if self._store.keeps else ""
        trunk = Trunk(model, states)
        found = iter(response_logps(model, scored, "scoring", self._layer, trunk, self._store, key))
        return [next(found) if example else None for example in examples]
