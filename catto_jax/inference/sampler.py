"""Continuing prompts on the devices. One prefill serves all of a prompt's decodings.

A prompt holds a row of the cache until its last sequence ends. Then a waiting prompt takes the row.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from catto_jax.data.packing import Example, Shape, Tokens, assign_rows, shared_prefix
from catto_jax.inference import beams
from catto_jax.inference.batching import PASS_COST, TRIAL_GROUPS, choose_shape, device_batches
from catto_jax.inference.decoding import Continuation, Decoding
from catto_jax.inference.lanes import Lanes
from catto_jax.models import cache
from catto_jax.models.decoder import Model
from catto_jax.models.sharding import device_bytes, shard_count
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError

_LANES_A_DEVICE = 256  # Enough that a step's arithmetic outweighs reading the weights.
_CPU_LANES = 32  # With fewer, a CPU waits for its memory.
_FEWEST_LANES = 16  # A step of fewer is hardly quicker.
_TURNS = 4  # Of a prompt's sequences in one lane. Their lengths then even out.
_CACHE_SHARE = 0.15  # Of a device's memory.
_SHORT = 256  # Prompts up to this length share a shape; so do those up to each fourfold of it.
_STEPS_UNCHECKED = 8  # On an accelerator, asking after each step what has ended would stall it.

Finished = dict[int, list[list[Continuation]]]  # By the prompt's index, each decoding's samples.


class Sampler(NamedTuple):
    model: Model
    stops: Bool[np.ndarray, " vocab"]  # The tokens that end a response.
    amateur: Model | None = None  # For contrast. Default: the model, shown the last token alone.
    batch_size: int = 0  # Prompts at a time; 0 chooses.
    is_over: Callable[[list[int]], bool] | None = None  # Asked after each token, but not of beams.

    def run(
        self,
        prompts: Sequence[Tokens],
        seeds: Int[np.ndarray, "prompts 2"],
        decodings: Sequence[Decoding],
    ) -> Iterator[Finished]:
        """The prompts, as they finish."""
        classes = [_length_class(len(prompt)) for prompt in prompts]
        for alike in sorted(set(classes)):
            indices = [i for i, each in enumerate(classes) if each == alike]
            own = [prompts[i] for i in indices]
            for found in self._run_alike(own, seeds[indices], decodings):
                yield {indices[i]: _checked(each) for i, each in found.items()}

    def _run_alike(
        self, prompts: Sequence[Tokens], seeds: np.ndarray, decodings: Sequence[Decoding]
    ) -> Iterator[Finished]:
        spec, teams = self.model.spec, _side_by_side(decodings)
        searches = {i: each for i, each in enumerate(decodings) if each.beams > 1}
        # Where rows are shared between ways of decoding, they all begin and end together.
        in_waves = len(teams) > 1 or bool(searches)
        size, lanes = self._size(prompts, decodings, in_waves)
        at_once = size if in_waves else _prompts_a_pass(prompts, decodings, size)
        queue = _Queue(self.model, prompts, size, at_once)
        queues = [queue]
        if any(each.contrastive for each in decodings):
            shown = prompts if self.amateur else [prompt[-1:] for prompt in prompts]
            queues.append(_Queue(self.amateur or self.model, shown, size, at_once))
        writers = [
            Lanes(
                [each.rows for each in queues[: 1 + any(x.contrastive for x in team.values())]],
                team,
                min(lanes, sum(x.samples for x in team.values())),
                lambda tokens: (
                    self.stops[tokens[-1]] or bool(self.is_over and self.is_over(tokens))
                ),
            )
            for team in teams
        ]
        unchecked = 1 if spec.on_cpu else _STEPS_UNCHECKED
        held: dict[int, int] = {}  # Each row's prompt.

        while queue.upcoming or held:
            while indices := queue.take(size - len(held), or_part=in_waves):
                free = (row for row in range(size) if row not in held)
                places = np.array([*itertools.islice(free, len(indices))], np.int32)
                held.update(zip(places.tolist(), indices, strict=True))
                for each in queues:
                    each.prefill(indices, places)
                for writer in writers:
                    writer.begin(
                        np.resize(places, queue.most), seeds[np.resize(indices, queue.most)]
                    )
            for writer in writers:
                while len(writer.busy_rows) >= (1 if in_waves else len(held)):
                    writer.advance(unchecked)
            done = sorted(held.keys() - set().union(*(writer.busy_rows for writer in writers)))
            found = [{k: v for each in writers for k, v in each.take(row).items()} for row in done]
            for i, decoding in searches.items():
                best = beams.search(queue.rows, done, decoding, self.stops, unchecked)
                found = [own | {i: [beam]} for own, beam in zip(found, best, strict=True)]
            yield {
                held.pop(row): [own[i] for i in range(len(decodings))]
                for row, own in zip(done, found, strict=True)
            }
            # A large model's idle rows cost a CPU more than it costs to compile for fewer.
            is_ending = not in_waves and not queue.upcoming and len(queue.rows.parts) > 1
            if is_ending and 0 < len(held) <= size // 2 and size * lanes > _FEWEST_LANES:
                size, kept = size // 2, [*held]
                for each in queues:
                    each.rows.keep(np.resize(kept, size))
                writers[0].keep(kept, size)
                held = dict(enumerate(held.values()))

    def _size(
        self, prompts: Sequence[Tokens], decodings: Sequence[Decoding], in_waves: bool
    ) -> tuple[int, int]:
        """The number of rows, and of lanes in each."""
        spec, devices = self.model.spec, shard_count(self.model.spec.mesh, "rows")
        count, sequences = math.ceil(len(prompts) / devices), sum(x.samples for x in decodings)
        wanted = _LANES_A_DEVICE
        new, beam_lanes = max(x.max_new_tokens for x in decodings), max(x.beams for x in decodings)
        longest, a_token = max(map(len, prompts)), cache.bytes_a_token(spec)
        room = _CACHE_SHARE * min(hosts.gather(device_bytes())) / a_token
        if spec.on_cpu:  # A few dozen lanes keep it busy, so a larger cache would only take memory.
            quarter = sum(x.nbytes for x in self.model.weights.values()) / 4
            room = min(room, max(max(2**30, quarter) / a_token, longest + _CPU_LANES * new))
            if not in_waves:  # An idle lane costs as much as a busy one, at the end.
                wanted = min(wanted, max(_CPU_LANES, math.ceil(4 * math.sqrt(count * sequences))))
        for turns in range(1 if in_waves else _TURNS, 0, -1):  # With few rows, each is wider.
            lanes = min(math.ceil(sequences / turns), max(int((room - longest) / new), 1))
            widest = max(lanes, beam_lanes)
            most = min(wanted // widest, int(room / (longest + widest * new)))
            most = math.ceil(self.batch_size / devices) or max(most, 1)
            if min(most, count) * lanes > wanted / 2:
                break
        return math.ceil(count / math.ceil(count / most)) * devices, lanes


class _Queue:
    """Prompts that wait for a row. They are packed as in training, so a pass shares their start.

    `upcoming` are those that fill the next pass, and there are at most `most`.
    """

    def __init__(self, model: Model, prompts: Sequence[Tokens], size: int, at_once: int) -> None:
        self._examples = [Example(prompt, (prompt[:1],)) for prompt in prompts]
        self._shape = _prefill_shape(model.spec, self._examples, size, at_once)
        self.rows = cache.Rows(model, size, math.ceil(max(map(len, prompts)) / 32) * 32)
        self.most, self.upcoming = self._shape.rows * self._shape.targets, list[int]()
        self._waiting = collections.deque(range(len(prompts)))
        self._move_on()

    def take(self, most: int, or_part: bool) -> list[int]:
        """The upcoming prompts. If they are too many, none or as many as may be."""
        if len(self.upcoming) > most and not (or_part and most):
            return []
        taken = self.upcoming[:most]
        self._waiting.extendleft(self.upcoming[most:])
        self._move_on()
        return taken

    def _move_on(self) -> None:
        window = [self._waiting.popleft() for _ in range(min(self.most, len(self._waiting)))]
        examples = [self._examples[i] for i in window]
        filling = self._shape._replace(rows=1)  # One row after another, not evenly over passes.
        rows = assign_rows(examples, filling, shared_prefix(examples)) if examples else []
        self.upcoming = [window[i] for row in rows[: self._shape.rows] for i in row]
        self._waiting.extendleft(window[i] for row in rows[self._shape.rows :] for i in row)

    def prefill(self, indices: Sequence[int], places: cache.Places) -> None:
        examples, spec = [self._examples[i] for i in indices], self.rows.model.spec
        for batch in device_batches(spec, examples, self._shape):
            self.rows.fill(batch, np.resize(places, len(self.rows.prompts.lengths)))


def _prefill_shape(spec: ModelSpec, examples: Sequence[Example], size: int, at_once: int) -> Shape:
    groups = [examples[i : i + at_once] for i in range(0, len(examples), at_once)]
    shape = choose_shape(spec, groups)
    rows = (row for x in groups[:TRIAL_GROUPS] for row in assign_rows(x, shape, shared_prefix(x)))
    return shape._replace(targets=min(max(map(len, rows)) * 5 // 4, size // shape.rows))


def _prompts_a_pass(prompts: Sequence[Tokens], decodings: Sequence[Decoding], size: int) -> int:
    """More would share a pass's cost better, but their rows stand idle until all are free."""
    cost = PASS_COST + shared_prefix([Example(prompt, ()) for prompt in prompts[:size]])
    written = sum(each.samples * each.max_new_tokens for each in decodings) / 2  # A guess.
    return min(size, math.ceil(math.sqrt(2 * cost * size / written)))


def _side_by_side(decodings: Sequence[Decoding]) -> list[dict[int, Decoding]]:
    """Those that can share steps, by their numbers. A greedy one joins any that sample."""
    cuts = [(each.top_k, each.top_p) for each in decodings if each.temperature] or [(0, 1.0)]
    teams = collections.defaultdict[object, dict[int, Decoding]](dict)
    for i, each in enumerate(decodings):
        if each.beams == 1:
            cut = (each.top_k, each.top_p) if each.temperature else cuts[0]
            teams[cut, each.contrastive][i] = each
    return [*teams.values()]


def _length_class(length: int) -> int:
    return (((length - 1) // _SHORT).bit_length() + 1) // 2


def _checked(found: list[list[Continuation]]) -> list[list[Continuation]]:
    if not all(len(x.tokens) and np.isfinite(x.logps).all() for x in itertools.chain(*found)):
        raise UserError("The model's output is not finite. Check its weights for NaN.")
    return found
