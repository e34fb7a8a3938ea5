"""Sequences written a token at a time. One that ends gives its lane to the next of its prompt."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from catto_jax.inference.decoding import Continuation, Decoding, Draws, Rule, pick
from catto_jax.models import cache
from catto_jax.runtime import hosts


@dataclasses.dataclass
class _Draft:
    decoding: int
    sample: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    logps: list[float] = dataclasses.field(default_factory=list)


class Lanes:
    """The devices only take steps. Which sequence is in which lane is decided here.

    Args:
        rows: The model's, and then any amateur's.
        decodings: By their numbers. All that sample share a `top_k` and a `top_p`.
        lanes: Of each row.
        has_ended: Whether a sequence's last token is one that ends it.
    """

    def __init__(
        self,
        rows: Sequence[cache.Rows],
        decodings: Mapping[int, Decoding],
        lanes: int,
        has_ended: Callable[[list[int]], bool],
    ) -> None:
        self._rows, self._decodings, self._has_ended = rows, decodings, has_ended
        hot = max(decodings.values(), key=lambda each: each.temperature)
        self._rule = Rule(hot.temperature > 0, hot.top_k, hot.top_p, hot.contrastive)
        count, new = len(rows[0].prompts.lengths), max(x.max_new_tokens for x in decodings.values())
        self._steps = [cache.Steps(each, lanes, new) for each in rows]
        self._shape, self._seeds = (count, lanes), np.zeros((count, 2), np.uint32)
        self._drafts: dict[int, list[_Draft]] = {}  # By row.
        self._waiting: dict[int, collections.deque[_Draft]] = {}
        self._running: dict[tuple[int, int], _Draft] = {}  # By row and lane.

    @property
    def busy_rows(self) -> set[int]:
        return {row for row, _ in self._running}

    def begin(self, places: cache.Places, seeds: Int[np.ndarray, "count 2"]) -> None:
        """For rows that have new prompts. A first token needs no step, so all are drawn now.

        A row may be listed again, to keep one shape.
        """
        self._seeds[places] = seeds
        wanted = [(i, n) for i, each in self._decodings.items() for n in range(each.samples)]
        drafts = {(at, j): _Draft(*x) for at in range(len(places)) for j, x in enumerate(wanted)}
        logits = [cache.first_logits(*each.model, each.prompts, places) for each in self._rows]
        draws = self._draws(drafts, (len(places), len(wanted)), seeds)
        tokens, logps = map(hosts.to_numpy, pick(self._rule, logits, draws))
        for row, at in {int(row): at for at, row in enumerate(places)}.items():
            self._drafts[row] = [drafts[at, j] for j in range(len(wanted))]
            firsts = zip(self._drafts[row], tokens[at].tolist(), logps[at].tolist(), strict=True)
            self._waiting[row] = collections.deque(x[0] for x in firsts if not self._add(*x))
            for lane in range(self._shape[1]):
                self._hand_on(row, lane)

    def advance(self, steps: int) -> None:
        """A sequence that ends during these steps keeps its lane until the last of them."""
        draws, latest = self._draws(self._running, self._shape, self._seeds), self._latest()
        picked = []
        for step in range(steps):
            made = draws.made + step
            logits = [each.next_logits(latest, made - 1) for each in self._steps]
            picked.append(pick(self._rule, logits, draws._replace(made=made)))
            latest = picked[-1][0]
        tokens, logps = (np.stack([*map(hosts.to_numpy, x)], -1) for x in zip(*picked, strict=True))
        for place, draft in [*self._running.items()]:
            added = zip(tokens[place].tolist(), logps[place].tolist(), strict=True)
            if any(self._add(draft, *each) for each in added):
                del self._running[place]
                self._hand_on(*place)

    def take(self, row: int) -> dict[int, list[Continuation]]:
        """Each decoding's samples, of a row that is no longer busy."""
        found = collections.defaultdict(list)
        for draft in self._drafts.pop(row):
            own = Continuation(np.array(draft.tokens, np.int32), np.array(draft.logps, np.float32))
            found[draft.decoding].append(own)
        return found

    def keep(self, rows: Sequence[int], count: int) -> None:
        """Those rows become the first of only `count`."""
        places, moved = np.resize(rows, count), {old: new for new, old in enumerate(rows)}
        for each in self._steps:
            each.keep(places)
        self._shape, self._seeds = (count, self._shape[1]), self._seeds[places]
        self._drafts = {new: self._drafts[old] for old, new in moved.items()}
        self._waiting = {new: self._waiting[old] for old, new in moved.items()}
        self._running = {(moved[row], lane): x for (row, lane), x in self._running.items()}

    def _add(self, draft: _Draft, token: int, logp: float) -> bool:
        """Whether that was its last."""
        draft.tokens.append(token)
        draft.logps.append(logp)
        limit = self._decodings[draft.decoding].max_new_tokens
        return len(draft.tokens) == limit or self._has_ended(draft.tokens)

    def _hand_on(self, row: int, lane: int) -> None:
        if self._waiting[row]:
            self._running[row, lane] = self._waiting[row].popleft()

    def _latest(self) -> cache.PerLane:
        latest = np.zeros(self._shape, np.int32)
        for place, draft in self._running.items():
            latest[place] = draft.tokens[-1]
        return latest

    def _draws(
        self,
        drafts: Mapping[tuple[int, int], _Draft],
        shape: tuple[int, int],
        seeds: Int[np.ndarray, "prompts 2"],
    ) -> Draws:
        (samples, made), temperatures = np.ones((2, *shape), np.int32), np.zeros(shape, np.float32)
        for place, draft in drafts.items():
            samples[place], made[place] = draft.sample, len(draft.tokens)
            temperatures[place] = self._decodings[draft.decoding].temperature
        return Draws(seeds.copy(), samples, made, temperatures)
