"""Pairs to log-probabilities, and questions to predictions."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from catto_jax.data.readers.questions import with_shots
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.sources import Records, check_ids, read_records, source_rows, to_records
from catto_jax.data.readers.tables import field_name
from catto_jax.data.records import Pair, Question, Request, Scored
from catto_jax.inference import local_scoring
from catto_jax.inference.journal import Journal
from catto_jax.options import ScoreOptions
from catto_jax.predictions.arrays import log_softmax
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

Line = dict[str, Any]

_NOTES = ("skipped", "truncated", "missing")
_WRITTEN = {"id", "logits", "probs", "label", *_NOTES}

_log = logging.getLogger(__name__)


def score(options: ScoreOptions) -> dict[str, Any]:
    """Writes one line for each input row, in input order."""
    output = files.output_file(options.output, options.data, options.shot_data)
    keep = [field_name(name) for name in options.keep]
    rows = source_rows(options.data, options, keep)
    records, kept = to_records(rows, options, options.cape), _kept(rows, keep)
    _check_flags(options, pairs=isinstance(records[0], Pair))
    if isinstance(records[0], Pair):
        lines = local_scoring.pair_lines(records, options)
    else:
        check_ids(records)
        lines = list(_question_lines(cast(list[Question], records), options, output))
    counts = {name: sum(name in line for line in lines) for name in _NOTES}
    if counts["skipped"] == len(lines):
        raise UserError(
            f"No row could be scored ({records[0].where}: {lines[0]['skipped']}). Check "
            "--max_length or, for an endpoint, --top_logprobs and --question_template."
        )
    files.write_jsonl(output, (line | more for line, more in zip(lines, kept, strict=True)))
    if options.base_url and not counts["skipped"]:  # Else a second try need ask only for those.
        Journal.beside(output).remove()
    _report(records, lines)
    return {"output": str(output), "rows": len(lines), **counts}


def prediction(question: Question, logits: list[float] | None) -> Line:
    """A line of a predictions file."""
    label = {} if question.answer is None else {"label": question.answer}
    return {"id": question.id, "logits": logits, **label}


def _question_lines(
    questions: Sequence[Question], options: ScoreOptions, output: Path
) -> Iterator[Line]:
    if options.shots:
        answered = read_records(options.shot_data, options)
        if isinstance(answered[0], Pair):
            raise UserError(f"--shot_data: {options.shot_data} holds pairs. Give questions.")
        shots = cast(list[Question], answered)
        questions = [with_shots(question, shots, options.shots) for question in questions]
    asked = [each for question in questions for each in _askings(question, options)]
    if options.base_url:
        from catto_jax.inference import hosted_scoring  # The client is slow to import.

        results = iter(hosted_scoring.score_replies(asked, options, Journal.beside(output)))
    else:
        results = iter(local_scoring.score_replies(asked, options))
    for question in questions:
        scored = _average(list(itertools.islice(results, 1 + len(question.rotated))))
        # A kept `answer` must not pass for the label.
        blank = {"label": None} if question.answer is None and options.keep else {}
        notes = {"missing": list(scored.missing), "skipped": scored.skipped}
        yield prediction(question, scored.logits) | blank | {k: v for k, v in notes.items() if v}


def _askings(question: Question, options: ScoreOptions) -> Iterator[Question]:
    """The question once for each order of its options."""
    for start, prompt in enumerate((question.prompt, *question.rotated)):
        replies = question.replies
        if options.answer_by == "text":  # Texts move with their options; letters stay.
            replies = replies[start:] + replies[:start]
        if options.plain and isinstance(prompt, Request):
            prompt = prompt.as_text()
        yield dataclasses.replace(question, prompt=prompt, replies=replies, rotated=())


def _average(rotations: Sequence[Scored]) -> Scored:
    """CAPE: the logarithm of each option's mean probability over the rotations."""
    skipped = [scored for scored in rotations if scored.skipped]
    if skipped or len(rotations) == 1:
        return (skipped or rotations)[0]
    count = len(rotations)
    aligned = np.array([np.roll(np.array(each.logits), i) for i, each in enumerate(rotations)])
    mean = np.logaddexp.reduce(log_softmax(aligned), axis=0) - np.log(count)
    missing = {(j + i) % count for i, each in enumerate(rotations) for j in each.missing}
    return Scored(mean.tolist(), tuple(sorted(missing)))


def _check_flags(options: ScoreOptions, pairs: bool) -> None:
    for name in ("base_url", "shots", "cape", "plain"):
        if pairs and getattr(options, name):
            raise UserError(f"--{name} is for questions, and {options.data} holds pairs.")
    if options.length_norm != "none" and options.answer_by != "text":
        raise UserError("--length_norm needs --answer_by=text: other replies are of one length.")
    if options.base_url and options.answer_by == "text":
        raise UserError(
            "An endpoint gives the probabilities of one token only. Use --answer_by=letter."
        )


def _kept(rows: Sequence[Row], names: Sequence[str]) -> list[Line]:
    for name in names:
        if name in _WRITTEN:
            raise UserError(
                f"--keep: `score` writes its own {name!r}. Rename yours with --columns."
            )
        if not any(name in row.fields for row in rows):
            raise rows[0].missing(name)
    return [{name: row.fields.get(name) for name in names} for row in rows]


def _report(records: Records, lines: Sequence[Line]) -> None:
    places = collections.defaultdict(list)
    for record, line in zip(records, lines, strict=True):
        if "skipped" in line:
            places["were skipped"].append(f"{record.where}: {line['skipped']}")
        elif "empty" in line:
            places["have an empty response"].append(record.where)
        elif "truncated" in line:
            places["had a response cut to the length limit"].append(record.where)
        elif "missing" in line:
            places["lack an option among the top tokens, and hold its upper bound"].append(
                record.where
            )
    for what, at in places.items():
        _log.warning("%d of %d rows %s (first: %s).", len(at), len(lines), what, at[0])
