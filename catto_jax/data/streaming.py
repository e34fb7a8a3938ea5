"""Pairs that are too many to hold: checked once, then read and tokenised as they are needed."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt64

from catto_jax.data import examples
from catto_jax.data.packing import Example, longest_example
from catto_jax.data.readers import pairs
from catto_jax.data.readers.numbers import fields_of, with_numbers
from catto_jax.data.readers.on_disk import OnDisk, on_disk
from catto_jax.data.readers.rows import Row, check_columns, named_rows, parse_columns
from catto_jax.data.readers.slices import row_numbers
from catto_jax.data.readers.sources import holds_responses, known_fields
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.winners import TIED
from catto_jax.data.records import OpenQuestion, Pair, Question, prompt_identity
from catto_jax.data.settings import DataSettings
from catto_jax.data.tokens import Encoder, UnfitTokenizer
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import progress
from catto_jax.store import NO_STORE, Arrays, Store, key_of

MANY = 100_000  # Rows.
REFUSED = "left out, the tokenizer or its chat template refuses the text"

_RECORDS_VERSION = 2  # Raise it whenever the same file would give other records.
_CHUNK = 1024
_STAND_INS_TRIED = 1000

_log = logging.getLogger(__name__)


class StreamedRecords(Sequence[Pair]):
    """The first rows decide whether there are rejected responses, and how winners count."""

    def __init__(
        self, source: Source, stored: OnDisk, settings: DataSettings, numeric: Collection[str] = ()
    ) -> None:
        self.source, self._stored, self._settings = str(source), stored, settings
        self._columns, self._numeric = parse_columns(settings.columns), sorted(numeric)
        check_columns(self._columns, known_fields(settings) | fields_of(numeric))
        self._numbers = np.array(row_numbers(source, stored.rows))
        self._hashes: Arrays = {}

    @classmethod
    def of(
        cls, source: Source, settings: DataSettings, least: int, numeric: Collection[str] = ()
    ) -> "StreamedRecords | None":
        """None unless the source has at least so many pairs, in a form that is read by number.

        `numeric` names the fields that each pair's `numbers` are to hold.
        """
        if not (stored := on_disk(source)) or stored.rows < max(least, 1):
            return None
        records = cls(source, stored, settings, numeric)
        is_pairs = holds_responses(next(records._rows(0, 1)), settings)
        return records if is_pairs and len(records) >= least else None

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        return self._pair(next(self._rows(place, place + 1)))

    def __repr__(self) -> str:
        """Changes with the files and with how they are read, so it serves for a hash."""
        return self._key

    def check(self, store: Store = NO_STORE) -> None:
        """Reads every row, so that no bad one ends a run days later. Each process takes a share."""
        hosts.require_alike({"The training data's hash": self._key})
        self._hashes = (store / "rows").cached(self._key, self._hash_all)

    @property
    def content(self) -> str:
        """A hash of the checked pairs in their order, whatever kind of file holds them."""
        return self._hashes["content"].tobytes().hex()

    def has_prompt_of(self, record: Pair | Question | OpenQuestion) -> bool:
        prompts, wanted = self._hashes["prompts"], np.uint64(_hash(prompt_identity(record)))
        return bool(prompts[np.searchsorted(prompts, wanted) % len(prompts)] == wanted)

    @functools.cached_property
    def _key(self) -> str:
        hashes = list(map(files.sha256, self._stored.files))
        taken = hashlib.sha256(self._numbers.astype("<i8").tobytes()).hexdigest()
        reading = self._settings.columns, self._settings.as_chat, *self._numeric
        return key_of(_RECORDS_VERSION, hashes, taken, reading)

    def _hash_all(self) -> Arrays:
        ends = np.linspace(0, len(self), jax.process_count() + 1).astype(int)
        share = self._hash_rows(*ends[jax.process_index() :][:2])
        hashes = np.frombuffer(b"".join(hosts.gather_bytes(share.tobytes())), "<u8")
        prompts, contents = hashes.reshape(-1, 2).T
        whole = np.frombuffer(hashlib.sha256(contents.tobytes()).digest(), np.uint8)
        return {"prompts": np.sort(prompts), "content": whole}

    def _hash_rows(self, start: int, stop: int) -> UInt64[np.ndarray, "rows 2"]:
        """Each row's prompt, and all of it."""
        hashes = np.empty((stop - start, 2), "<u8")
        with progress("checking", stop - start) as advance:
            for first in range(start, stop, _CHUNK):
                last = min(first + _CHUNK, stop)
                for i, row in enumerate(self._rows(first, last), first - start):
                    pair = self._pair(row)
                    whole = "".join(map(repr, (pair, *pair.numbers)))
                    hashes[i] = _hash(prompt_identity(pair)), _hash(whole)
                advance(last - first)
        return hashes

    def _pair(self, row: Row) -> Pair:
        return with_numbers(self._reader.read(row), row, self._numeric)

    def _rows(self, start: int, stop: int) -> Iterator[Row]:
        raw = self._stored.take(self._numbers[start:stop].tolist())
        return named_rows(raw, self._columns, strict=True)

    @functools.cached_property
    def _reader(self) -> pairs.PairReader:
        return pairs.PairReader([*self._rows(0, _CHUNK)], self._settings.as_chat)


class StreamedExamples(Sequence[Example]):
    """An example for each row, since an order cannot skip rows that it has not seen.

    In the place of a row that cannot be trained on stands one that its number draws.
    """

    def __init__(
        self,
        records: StreamedRecords,
        encoder: Encoder,
        max_length: int,
        check_tokens: Callable[[Sequence[Example]], None],
    ) -> None:
        self._records, self._encoder, self._check_tokens = records, encoder, check_tokens
        self._max_length, self._is_tallied = max_length, np.zeros(len(records), bool)
        self.tally = examples.Tally(records.source, 0)  # Of the rows that have been read.

    @property
    def fingerprint(self) -> str:
        return files.digest(self._records.content, self._encoder.fingerprint, self._max_length)

    @property
    def longest(self) -> Example:
        """As long as any can be."""
        return longest_example(self._max_length, len(self._records[0].responses))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        if example := self._usable(index):
            return example
        for other in np.random.RandomState(index).randint(len(self), size=_STAND_INS_TRIED):
            if example := self._usable(other):
                return example
        raise self.tally.too_few()

    def _usable(self, index: int) -> Example | None:
        (exchange,) = examples.as_pairs([pair := self._records[index]], seed=0)
        try:
            (whole,) = examples.pair_examples([exchange], self._encoder, alone=True)
        except UnfitTokenizer:
            raise
        except UserError:
            whole = REFUSED
        example, note = examples.cut_pair(exchange, TIED if pair.tied else whole, self._max_length)
        self._check_tokens([example] if example else [])
        if not self._is_tallied[index]:
            self._is_tallied[index] = True
            self.tally.rows += 1
            if note and note not in self.tally.places and hosts.is_leader():
                _log.warning("%s: %s. More such rows are counted.", exchange.where, note)
            if note:
                self.tally.note(note, exchange.where)
        return example and dataclasses.replace(example, numbers=pair.numbers)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
