"""Records as examples: tokenised, cached by content, and cut to a length."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from catto_jax.data import tool_turns
from catto_jax.data.packing import Example, Tokens, common_prefix
from catto_jax.data.readers.sources import Records
from catto_jax.data.readers.winners import TIED
from catto_jax.data.records import Pair, Question, Response, is_blank
from catto_jax.data.tokens import Encoder, Exchange
from catto_jax.runtime import hosts
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import bar
from catto_jax.store import NO_STORE, Arrays, Store, key_of

_TOKENS_VERSION = 3  # Raise it whenever the same text would give other tokens.
_CHUNK = 512  # Rows that the tokenizer gets at once.
_SHARE = 4096  # Rows in one entry of the store, and in one exchange between processes.

EMPTY = "left out, a response is empty"
TOOLS_UNWRITTEN = "left out, the chat template drops its tool calls or some of its text"
IDENTICAL = "left out, the responses are identical"
LONG_PROMPT = "left out, the prompt leaves no room within the length limit"
ALIKE_WHEN_CUT = "left out, the responses differ only past the length limit"
CUT = "kept, with a response cut to the length limit"


@dataclasses.dataclass
class Tally:
    """What was done to the rows of one source that could not be used as they stood."""

    source: str
    rows: int
    places: dict[str, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    def note(self, what: str, where: str) -> None:
        file = Path(Address.of(self.source).place).name
        self.places[what].append(where.rpartition(f"{file}, ")[2] if file else where)

    @property
    def used(self) -> int:
        return self.rows - sum(len(at) for what, at in self.places.items() if what != CUT)

    def too_few(self) -> UserError:
        return UserError(f"{self} Correct those rows, or raise `max_length` if they are too long.")

    def __str__(self) -> str:
        details = "".join(
            f"; {len(at)} {what} ({', '.join(at[:3])}{', ...' if len(at) > 3 else ''})"
            for what, at in self.places.items()
        )
        return f"{self.source}: {self.used} of {self.rows} rows used{details}."


def as_pairs(records: Records, seed: int) -> list[Exchange]:
    """A question's right option is chosen, and a wrong one, drawn from `seed`, is rejected."""
    draw = random.Random(seed).random  # The one method whose sequence Python promises to keep.

    def exchange(record: Pair | Question) -> Exchange:
        if isinstance(record, Pair):
            return Exchange(record.prompt, record.responses, record.template_args, record.where)
        right, replies = answer_of(record), record.replies
        wrong = (right + 1 + int(draw() * (len(replies) - 1))) % len(replies)
        return _with_replies(record, (replies[right], replies[wrong]))

    return [exchange(record) for record in records]


def _with_replies(question: Question, replies: Sequence[str]) -> Exchange:
    return Exchange(question.prompt, replies, {}, question.where, spaced=True)


def answer_of(question: Question) -> int:
    if question.answer is None:
        raise UserError(
            f"{question.where}: no 'answer', which training and evaluation need. "
            "Add it, or name your field with `columns='answer=YOUR_FIELD'`."
        )
    return question.answer


def option_examples(
    questions: Sequence[Question], encoder: Encoder, store: Store = NO_STORE
) -> list[Example]:
    """Each question with one response for each option: its reply, without the end of the turn."""

    def turn_end(question: Question) -> Tokens:  # Backwards. It is what two replies end alike in.
        (probe,) = encoder.encode([_with_replies(question, ("A", "B"))])
        a, b = (response[::-1] for response in probe.responses)
        return a[: common_prefix(a, b)]

    one_of_each_kind = {type(question.prompt): question for question in questions}
    ends = {kind: turn_end(question) for kind, question in one_of_each_kind.items()}
    exchanges = [_with_replies(question, question.replies) for question in questions]
    examples = []
    for question, example in zip(questions, tokenize(exchanges, encoder, store), strict=True):
        end = ends[type(question.prompt)]
        # An empty reply keeps one token: the chance that the model ends its turn at once.
        bare = (r[: max(len(r) - common_prefix(r[::-1], end), 1)] for r in example.responses)
        examples.append(Example(example.prompt, tuple(bare)))
    return examples


def with_every_option(
    pairs: Sequence[Example], records: Records, encoder: Encoder, limit: int, store: Store
) -> list[Example]:
    """The pairs and, where one was made of a question, all the replies that a seed could draw."""
    questions = (record for record in records if isinstance(record, Question))
    exchanges = [_with_replies(question, question.replies) for question in questions]
    cut = (truncate(each, limit) for each in tokenize(exchanges, encoder, store))
    whole = collections.defaultdict(list)
    for example in filter(None, cut):
        whole[example.prompt.tobytes()].append(example)
    return [each for pair in pairs for each in whole.get(pair.prompt.tobytes(), [pair])]


def usable_pairs(
    source: str, records: Records, encoder: Encoder, max_length: int, store: Store, seed: int
) -> tuple[list[Example], Tally]:
    """The rows that can be trained on, cut to length, and a tally of the others.

    Each example has two responses, or one if the source has no rejected responses.
    """
    exchanges = as_pairs(records, seed)
    usable, tally = [], Tally(source, len(records))
    wholes = pair_examples(exchanges, encoder, store)
    for record, exchange, whole in zip(records, exchanges, wholes, strict=True):
        is_tie = isinstance(record, Pair) and record.tied
        example, note = cut_pair(exchange, TIED if is_tie else whole, max_length)
        if example:
            usable.append(dataclasses.replace(example, numbers=record.numbers))
        if note:
            tally.note(note, exchange.where)
    if not usable:
        raise tally.too_few()
    return usable, tally


def cut_pair(
    exchange: Exchange, whole: Example | str, max_length: int
) -> tuple[Example | None, str]:
    """The pair as it is trained on, if it can be; and what a tally notes of it, if anything."""
    if isinstance(whole, str):
        return None, whole
    if any(map(is_blank, exchange.responses)):
        return None, EMPTY
    if _alike(whole):
        return None, IDENTICAL
    if (example := truncate(whole, max_length)) is None:
        return None, LONG_PROMPT
    if _alike(example):
        return None, ALIKE_WHEN_CUT
    return example, "" if example is whole else CUT


def pair_examples(
    exchanges: Sequence[Exchange], encoder: Encoder, store: Store = NO_STORE, *, alone: bool = False
) -> list[Example | str]:
    """Each pair's uncut tokens, or the reason why it has none: `EMPTY` or `TOOLS_UNWRITTEN`.

    An empty reply to a known prompt does have tokens, those that end the turn. Unless this
    process works `alone`, all must make the same call.
    """

    def fault(exchange: Exchange) -> str:
        if any(_is_missing(response, exchange) for response in exchange.responses):
            return EMPTY
        return "" if tool_turns.are_written(exchange, encoder) else TOOLS_UNWRITTEN

    faults = list(map(fault, exchanges))
    sound = [exchange for exchange, why in zip(exchanges, faults, strict=True) if not why]
    encoded = encoder.encode(sound) if alone else tokenize(sound, encoder, store)
    examples = map(tool_turns.as_context, encoded, sound, itertools.repeat(encoder))
    return [why or next(examples) for why in faults]


def _is_missing(response: Response, exchange: Exchange) -> bool:
    if not is_blank(response):
        return False
    has_turn = isinstance(response, str) or any(turn["role"] == "assistant" for turn in response)
    return not (has_turn and exchange.prompt)


def _alike(pair: Example) -> bool:
    return len(pair.responses) == 2 and np.array_equal(*pair.responses)


def truncate(example: Example, max_length: int) -> Example | None:
    """Keeps each response's start, as TRL does. None if the prompt leaves no room."""
    room = max_length - len(example.prompt)
    if all(len(response) <= room for response in example.responses):
        return example
    if room <= 0:
        return None
    cut = Example(
        example.prompt,
        tuple(response[:room] for response in example.responses),
        tuple(mask[:room] for mask in example.target_masks),
    )
    return cut if all(cut.target_counts) else None


def tokenize(exchanges: Sequence[Exchange], encoder: Encoder, store: Store) -> list[Example]:
    """Each process tokenises its own share, and they exchange the tokens."""
    count, examples = jax.process_count(), []
    hosts.require_alike({"The number of rows": len(exchanges)})
    with bar("tokenising", len(exchanges)) as shown:
        for start in range(0, len(exchanges), count * _SHARE):
            part = exchanges[start : start + count * _SHARE]
            share = _stored_tokens(part[jax.process_index() :: count], encoder, store)
            pieces = list(map(_unpacked, hosts.gather_bytes(safetensors.numpy.save(share))))
            for i, exchange in enumerate(part):
                length = 1 + len(exchange.responses)
                prompt, *responses = itertools.islice(pieces[i % count], length)
                examples.append(Example(prompt, tuple(responses)))
            shown.update(len(part))
    return examples


def _stored_tokens(exchanges: Sequence[Exchange], encoder: Encoder, store: Store) -> Arrays:
    """Tokenises, or reads the tokens that an equal text and tokenizer gave before."""
    if not store.keeps:
        return _encode(exchanges, encoder)
    # By their repr, since a message may hold any value, such as a time stamp.
    texts = [repr(exchange._replace(where="")) for exchange in exchanges]
    key = key_of(_TOKENS_VERSION, encoder.verbatim, encoder.fingerprint, texts)
    return (store / "tokens").unshared().cached(key, lambda: _encode(exchanges, encoder))


def _unpacked(stored: bytes) -> Iterator[Tokens]:
    arrays = safetensors.numpy.load(stored)
    spans = itertools.pairwise([0, *arrays["ends"].tolist()])
    return (arrays["tokens"][start:end] for start, end in spans)


def _encode(exchanges: Sequence[Exchange], encoder: Encoder) -> Arrays:
    chunks = (encoder.encode(exchanges[i : i + _CHUNK]) for i in range(0, len(exchanges), _CHUNK))
    pieces = [t for each in itertools.chain(*chunks) for t in (each.prompt, *each.responses)]
    tokens, ends = np.concatenate([np.zeros(0, np.int32), *pieces]), np.cumsum([*map(len, pieces)])
    return {"tokens": tokens, "ends": ends}
