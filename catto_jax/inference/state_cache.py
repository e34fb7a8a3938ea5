"""The output of a model's frozen layers on disk, in a file for each prompt.

A token's state depends only on the tokens before it. So a file serves any batch that holds its
prompt, whatever the seed, the batch size or the caller.
"""

import collections
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from catto_jax.data.packing import Batch, Example, Tokens
from catto_jax.models.decoder import Model, trunk_width
from catto_jax.models.stacks import is_adapter, layers_of
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store, key_of

_CACHE_VERSION = 1  # Raise it whenever the same weights and tokens would give other states.

States = Float[np.ndarray, "tokens embed"]


class _Entry(NamedTuple):
    """A prompt's states, and those of each branch that was seen to follow it."""

    prompt: States
    branches: dict[bytes, States]  # By their tokens.

    def of_branch(self, tokens: Tokens) -> States | None:
        """A longer branch serves for its own start."""
        start = tokens.tobytes()
        found = (own for key, own in self.branches.items() if key.startswith(start))
        return next((own[: len(tokens)] for own in found), None) if start else self.prompt[:0]


class _Place(NamedTuple):
    """Where one response's sequence lies in a batch."""

    row: int
    prompt: Int[np.ndarray, " slots"]
    branch: Int[np.ndarray, " slots"]


def require_one_process() -> None:
    if jax.process_count() > 1:
        raise UserError("`cache_states` is for runs of one process. Leave it out.")


class StateCache:
    """In a part of the store that is named for the trunk's own weights and the dtype.

    So a model shares it with every export of a run that adapted only the layers above.
    """

    def __init__(self, cache: Store, model: Model, fingerprint: str) -> None:
        require_one_process()
        spec, self._width = model.spec, trunk_width(model.spec)
        states = cache / "states"
        trunk = states.cached(key_of(fingerprint, spec.trunk_layers), lambda: _hash_of_trunk(model))
        maths = spec.architecture.identity(), spec.dtype, spec.attention
        self._store = states / key_of(_CACHE_VERSION, trunk, maths)
        self._stored: set[bytes] = set()  # The keys of examples that were found whole.

    def absent(self, examples: Sequence[Example]) -> list[Example]:
        """Those of which some states are not stored. Examples with one prompt come together."""
        by_prompt = collections.defaultdict(list)
        for example in examples:
            if example.key not in self._stored:
                by_prompt[_name(example.prompt)].append(example)
        found = []
        for name, own in by_prompt.items():
            branches = [r[:-1].astype("<i4") for x in own for r in x.responses if len(r) > 1]
            entry = self._read(name) if branches else None
            lacking = [each for each in branches if not entry or entry.of_branch(each) is None]
            if lacking or not self._store.has_file(name):
                found += own
            else:
                self._stored |= {example.key for example in own}
        return found

    def require_room(self, examples: Sequence[Example]) -> None:
        """Refuses examples whose states would not fit the disk."""
        if not (folder := self._store.folder) or files.is_remote(folder):
            return
        prompts, branches = dict[str, int](), dict[tuple[str, str], int]()
        for example in self.absent(examples):
            prompts[name := _name(example.prompt)] = len(example.prompt)
            branches |= {(name, _name(each[:-1])): len(each) - 1 for each in example.responses}
        needed = 4 * self._width * (sum(prompts.values()) + sum(branches.values()))
        if needed > (free := shutil.disk_usage(folder.parent).free):
            raise UserError(
                f"`cache_states` would write {needed / 1e9:.3g} GB, and the disk of "
                f"{folder.parent} has {free / 1e9:.3g} GB free. Give a `cache_dir` on a "
                "larger disk, or leave `cache_states` out."
            )

    def states(
        self, batch: Batch, compute: Callable[[], Float[np.ndarray, "rows slots embed"]]
    ) -> Float[np.ndarray, "rows slots embed"]:
        """A NumPy batch's states, with zeros for padding. What is stored is never replaced.

        `compute` gives the whole batch's. It is called at most once, and only if some are missing.
        """
        places = collections.defaultdict(list)
        for place in _places(batch):
            places[_name(batch.tokens[place.row, place.prompt])].append(place)
        found, fresh = np.zeros((*batch.tokens.shape, self._width), np.float32), None
        for name, own in places.items():
            entry, grew = self._read(name), False
            for row, prompt, branch in own:
                tokens = batch.tokens[row, branch].astype("<i4")
                if entry is None or entry.of_branch(tokens) is None:
                    fresh, grew = compute() if fresh is None else fresh, True
                    entry = entry or _Entry(fresh[row, prompt], {})
                    if len(tokens):
                        entry.branches[tokens.tobytes()] = fresh[row, branch]
                found[row, prompt], found[row, branch] = entry.prompt, entry.of_branch(tokens)
            if entry and grew:
                self._write(name, entry)
        return found

    def _read(self, name: str) -> _Entry | None:
        if (arrays := self._store.get(name)) is None:
            return None
        spans = itertools.pairwise([0, *arrays["ends"].tolist()])
        tokens, states = arrays["tokens"], arrays["branches"]
        return _Entry(arrays["prompt"], {tokens[a:b].tobytes(): states[a:b] for a, b in spans})

    def _write(self, name: str, entry: _Entry) -> None:
        arrays = {
            "prompt": entry.prompt,
            "tokens": np.frombuffer(b"".join(entry.branches), "<i4"),
            "branches": np.concatenate([entry.prompt[:0], *entry.branches.values()]),
            "ends": np.cumsum([*map(len, entry.branches.values())], dtype=np.int64),
        }
        self._store.put(name, arrays)


def _name(tokens: Tokens) -> str:
    return hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()[:32]


def _places(batch: Batch) -> Iterator[_Place]:
    """A response's first target is predicted from its prompt's last slot."""
    for row, (ends, sources, owners) in enumerate(
        zip(batch.ends, batch.sources, batch.owners, strict=True)
    ):
        for owner in np.unique(owners[owners >= 0]):
            first, last = sources[owners == owner][[0, -1]]
            path = np.flatnonzero(ends[: last + 1] > last)
            yield _Place(row, path[path <= first], path[path > first])


def _hash_of_trunk(model: Model) -> str:
    """Of the values, in whatever type they are stored."""
    digest = hashlib.sha256()
    for path, weight in sorted(model.weights.items()):
        if is_adapter(path) or path in ("norm.weight", "lm_head.weight"):
            continue
        layers = layers_of(model.spec, path)
        below = (weight[n] for n, layer in enumerate(layers) if layer < model.spec.trunk_layers)
        for part in below if layers else [weight]:
            digest.update(np.asarray(part).astype(np.float32).data)
    return digest.hexdigest()
