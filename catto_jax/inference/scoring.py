"""Pairs to log-probabilities, and questions to predictions."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, cast

from catto_jax import files
from catto_jax.data.examples import (
    CUT,
    LONG_PROMPT,
    Tally,
    as_pairs,
    option_examples,
    tokenize,
    truncate,
)
from catto_jax.data.packing import Example
from catto_jax.data.records import Pair, Question
from catto_jax.data.sources import read_records
from catto_jax.inference.forward import token_stats, total_logp
from catto_jax.inference.loading import open_model
from catto_jax.models.decoder import Model
from catto_jax.models.weights import load_weights
from catto_jax.options import ScoreOptions

_log = logging.getLogger(__name__)


def score(options: ScoreOptions) -> dict[str, Any]:
    """Writes one line for each input row, in input order."""
    output = files.output_file(options.output, apart_from=options.data)
    records = read_records(options.data, options)
    opened = open_model(options)
    limit = opened.length_limit(options.max_length)
    if isinstance(records[0], Pair):
        whole = tokenize(as_pairs(records, seed=0), opened.encoder, None)
    else:
        whole = option_examples(cast(list[Question], records), opened.encoder, None)
    opened.check_tokens(whole)

    tally, examples = Tally(options.data, len(records)), []
    for record, example in zip(records, whole, strict=True):
        cut = truncate(example, limit)
        if cut is not example:
            cut = cut if isinstance(record, Pair) else None  # Part of a letter is no option.
            tally.note(CUT if cut else LONG_PROMPT, record.where)
        examples.append(cut)
    _log.info("%s", tally)

    model = Model(opened.spec, load_weights(opened.source, opened.spec))
    logps = response_logps(model, [example for example in examples if example], "scoring")
    lines = []
    for record, cut, uncut in zip(records, examples, whole, strict=True):
        values = next(logps) if cut else None
        line = (
            _pair_line(record, cut, values)
            if isinstance(record, Pair)
            else prediction(record, values)
        )
        if cut is not uncut:
            line |= {"truncated": True} if cut else {"skipped": f"longer than {limit} tokens"}
        lines.append(line)
    files.write_jsonl(output, lines)
    counts = {"skipped": tally.rows - tally.used, "truncated": len(tally.places[CUT])}
    return {"output": str(output), "rows": tally.rows, **counts, "dtype": opened.spec.dtype}


def response_logps(model: Model, examples: Sequence[Example], title: str) -> Iterator[list[float]]:
    """For each example in order, each response's log-probability."""
    for responses in token_stats(model, examples, title):
        yield [total_logp(stats) for stats in responses]


def prediction(question: Question, logits: list[float] | None) -> dict[str, Any]:
    """A line of a predictions file. The logits are the letters' log-probabilities."""
    label = {} if question.answer is None else {"label": question.answer}
    return {"id": question.id, "logits": logits, **label}


def _pair_line(pair: Pair, example: Example | None, logps: list[float] | None) -> dict[str, Any]:
    chosen, rejected = logps or (None, None)
    lengths = list(map(len, example.responses)) if example else [0, 0]
    return {
        "id": pair.id,
        "chosen_logp": chosen,
        "rejected_logp": rejected,
        "chosen_tokens": lengths[0],
        "rejected_tokens": lengths[1],
    }
