"""`score`: pairs to log-probabilities, and questions to predictions."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from catto_jax.api.lines import Line, Lines
from catto_jax.api.models import AnyModel, local_or_hosted, name_of
from catto_jax.data.readers.python_rows import Data, as_source, second_source
from catto_jax.data.readers.questions import with_shots
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.sources import Records, check_ids, read_records, source_rows, to_records
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.tables import field_name
from catto_jax.data.records import Pair, Question, Request, Scored
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.options import ScoreOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.predictions.arrays import log_softmax
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

_NOTES = ("skipped", "truncated", "missing")
_WRITTEN = {"id", "logits", "probs", "label", *_NOTES}

_log = logging.getLogger(__name__)


def score(model: AnyModel, data: Data, **keywords: Any) -> Lines:
    """The log-probability of each option of a question, or of each response of a pair.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder. With `base_url`,
            the name of a hosted model.
        data: Questions or pairs: a list of dicts, a `datasets.Dataset`, or a path or name.
        **keywords: The other flags of `catto score`. With `output` the lines are also written
            there, and the same call resumes.

    Returns:
        A dict for each row, in order. Those of questions are what `evaluate` takes.
    """
    source, shots = as_source(data, "data"), second_source(keywords, "shot_data")
    options = from_keywords(
        ScoreOptions, {"model": name_of(model), "data": str(source), **keywords}
    )
    output = files.output_file(options.output, source, shots) if options.output else None
    keep = [field_name(name) for name in options.keep]
    rows = source_rows(source, options, keep)
    records, kept = to_records(rows, options, options.cape), _kept(rows, keep)
    _check_flags(options, pairs=isinstance(records[0], Pair))
    scorer, journal = local_or_hosted(model, options, keywords), Journal.beside(output)
    if isinstance(records[0], Pair):
        assert isinstance(scorer, LanguageModel)
        lines = _local(scorer, options, journal).pairs(cast(list[Pair], records))
    else:
        check_ids(records)
        questions = _with_shots(cast(list[Question], records), shots, options)
        lines = list(_question_lines(scorer, questions, options, journal))
    counts = {name: sum(name in line for line in lines) for name in _NOTES}
    if counts["skipped"] == len(lines):
        raise UserError(
            f"No row could be scored ({records[0].where}: {lines[0]['skipped']}). Check "
            "--max_length or, for an endpoint, --top_logprobs and --question_template."
        )
    whole = [line | more for line, more in zip(lines, kept, strict=True)]
    if output:
        files.write_jsonl(output, whole)
    if not (options.base_url and counts["skipped"]):  # Else a second try need ask only for those.
        journal.remove()
    _report(records, lines)
    return Lines(whole, {"output": output and str(output), "rows": len(lines), **counts})


def _local(model: LanguageModel, options: ScoreOptions, journal: Journal) -> Scorer:
    return Scorer(model, journal, max_length=options.max_length, layer=options.litcab)


def _with_shots(questions: list[Question], shots: Source, options: ScoreOptions) -> list[Question]:
    if not options.shots:
        return questions
    answered = read_records(shots, options)
    if isinstance(answered[0], Pair):
        raise UserError(f"--shot_data: {shots} holds pairs. Give questions.")
    return [with_shots(each, cast(list[Question], answered), options.shots) for each in questions]


def _question_lines(
    model: LanguageModel | HostedModel,
    questions: Sequence[Question],
    options: ScoreOptions,
    journal: Journal,
) -> Iterator[Line]:
    asked = [each for question in questions for each in _askings(question, options)]
    if isinstance(model, HostedModel):
        from catto_jax.inference import hosted_scoring  # The client is slow to import.

        results = iter(hosted_scoring.score_replies(model, asked, journal, options.top_logprobs))
    else:
        results = iter(_local(model, options, journal).replies(asked, options.length_norm))
    for question in questions:
        scored = _average(list(itertools.islice(results, 1 + len(question.rotated))))
        # A kept `answer` must not pass for the label.
        blank = {"label": None} if question.answer is None and options.keep else {}
        notes = {"missing": list(scored.missing), "skipped": scored.skipped}
        yield question.prediction(scored.logits) | blank | {k: v for k, v in notes.items() if v}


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
