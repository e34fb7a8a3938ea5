"""What `score` does around the model: the rows as they are asked, and their lines."""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from catto_jax.data.readers.cells import field_name
from catto_jax.data.readers.numbers import fields_of, with_numbers
from catto_jax.data.readers.questions import as_plain_text, with_shots
from catto_jax.data.readers.rotations import rotated
from catto_jax.data.readers.rows import IGNORE, Row
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.sources import Records, check_ids, read_records, source_rows, to_records
from catto_jax.data.records import Pair, Question, Scored
from catto_jax.inference.hosted.scoring import score_replies
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.settings import ScoreSettings
from catto_jax.predictions import origins
from catto_jax.predictions.arrays import log_softmax
from catto_jax.predictions.returned import Line
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

# The fields that mark a line, with what is said of such rows.
NOTES = {
    "skipped": "were skipped",
    "truncated": "had a response cut to the length limit",
    "missing": "lack an option among the top tokens, and hold its upper bound",
}
_WRITTEN = {"id", "logits", "probs", "label", origins.FIELD, *NOTES}

_log = logging.getLogger(__name__)


class RowsToScore(NamedTuple):
    """The pairs or questions of `score`, read and checked."""

    settings: ScoreSettings
    records: Records  # Questions have their shots.
    kept: list[dict[str, Any]]  # For each record, the fields that `keep` names.
    ties: int = 0  # The rows that were left out as such.

    @classmethod
    def read(cls, settings: ScoreSettings, numbers: Collection[str] = ()) -> "RowsToScore":
        """`numbers` names the numeric fields that each pair is to hold."""
        source, keep = settings.data, [field_name(name) for name in settings.keep]
        rows = source_rows(source, settings, {*keep, *fields_of(numbers)})
        records = sliced(source, to_records(rows, settings, settings.cape))
        _check_settings(settings, pairs=isinstance(records[0], Pair))
        if isinstance(records[0], Question):
            check_ids(records)
            if settings.shots:
                records = [*_with_shots(cast(list[Question], records), settings)]
        else:
            both = zip(records, sliced(source, rows), strict=True)
            records = [with_numbers(record, row, numbers) for record, row in both]
        return cls(settings, records, sliced(source, _kept(rows, keep)))

    @property
    def holds_pairs(self) -> bool:
        return isinstance(self.records[0], Pair)

    @property
    def questions(self) -> Sequence[Question]:
        return () if self.holds_pairs else cast(Sequence[Question], self.records)

    def without_ties(self) -> "RowsToScore":
        """A tie has no chosen response."""
        tied = [isinstance(record, Pair) and record.tied for record in self.records]
        if not any(tied):
            return self
        first = self.records[tied.index(True)].where
        if all(tied):
            raise UserError(f"{first} and all other rows are ties. Give rows that have a winner.")
        _log.warning(
            "%d of %d rows are ties, and are left out (first: %s).", sum(tied), len(tied), first
        )
        won = [i for i, is_tie in enumerate(tied) if not is_tie]
        records, kept = [self.records[i] for i in won], [self.kept[i] for i in won]
        return RowsToScore(self.settings, records, kept, sum(tied))

    def predict(self, model: LanguageModel | HostedModel, store: Store) -> list[Line]:
        """A line for each row. What the store holds is not computed again."""
        settings = self.settings
        if isinstance(model, HostedModel):
            lines = self.lines(score_replies(model, self.askings(), store, settings.top_logprobs))
        elif self.holds_pairs:
            lines = Scorer(model, store, settings).pairs(cast(list[Pair], self.records))
            lines = [line | kept for line, kept in zip(lines, self.kept, strict=True)]
        else:
            lines = self.lines(Scorer(model, store, settings).replies(self.askings()))
        if all("skipped" in line for line in lines):
            raise UserError(
                f"No row could be scored ({self.records[0].where}: {lines[0]['skipped']}). Check "
                "`max_length` or, for an endpoint, `top_logprobs` and `question_template`."
            )
        return lines

    def askings(self) -> list[Question]:
        """What the model is asked: each question once for each order of its options."""
        asked = []
        for question in self.questions:
            for start, prompt in enumerate((question.prompt, *question.rotated)):
                replies = question.replies
                if self.settings.answer_by == "text":  # Texts move with options; letters stay.
                    replies = (*rotated(replies, start, 1 + len(question.rotated)),)
                asked.append(
                    dataclasses.replace(question, prompt=prompt, replies=replies, rotated=())
                )
        return as_plain_text(asked, self.settings)

    def origins(self, model: str) -> list[origins.Origin]:
        """For each question's line, from the model's identity."""
        return origins.of_questions(model, self.settings, self.questions)

    def lines(self, results: Sequence[Scored]) -> list[Line]:
        """The questions' predictions, from a result for each of the `askings`."""
        lines, remaining = [], iter(results)
        for question, kept in zip(self.questions, self.kept, strict=True):
            scored = _average(list(itertools.islice(remaining, 1 + len(question.rotated))))
            # A kept `answer` must not pass for the label.
            blank = {"label": None} if question.answer is None and kept else {}
            notes = {"missing": list(scored.missing), "skipped": scored.skipped}
            noted = {name: note for name, note in notes.items() if note}
            lines.append(question.prediction(scored.logits) | blank | noted | kept)
        return lines


def _with_shots(questions: list[Question], settings: ScoreSettings) -> Iterator[Question]:
    answered = read_records(settings.shot_data, settings, [*map(field_name, settings.keep)])
    if isinstance(answered[0], Pair):
        raise UserError(f"`shot_data`: {settings.shot_data} holds pairs. Give questions.")
    return (with_shots(each, cast(list[Question], answered), settings.shots) for each in questions)


def _average(rotations: Sequence[Scored]) -> Scored:
    """CAPE: the logarithm of each option's mean probability over the rotations."""
    skipped = [scored for scored in rotations if scored.skipped]
    if skipped or len(rotations) == 1:
        return (skipped or rotations)[0]
    count = len(rotations)
    logits = np.array([each.logits for each in rotations])
    orders = [rotated(range(logits.shape[1]), start, count) for start in range(count)]
    aligned = np.take_along_axis(logits, np.argsort(orders), axis=1)
    mean = np.logaddexp.reduce(log_softmax(aligned), axis=0) - np.log(count)
    missing = {orders[i][j] for i, each in enumerate(rotations) for j in each.missing}
    return Scored(mean.tolist(), tuple(sorted(missing)))


def _check_settings(settings: ScoreSettings, pairs: bool) -> None:
    for name in ("base_url", "shots", "cape", "plain", "calibrator"):
        if pairs and getattr(settings, name):
            raise UserError(f"`{name}` is for questions, and {settings.data} holds pairs.")
    if settings.calibrator and "confidence" in map(field_name, settings.keep):
        raise UserError("`keep`: `calibrator` writes its own 'confidence'. Rename yours.")
    if settings.length_norm != "none" and settings.answer_by != "text":
        raise UserError("`length_norm` needs `answer_by='text'`: other replies are of one length.")
    if settings.base_url and settings.answer_by == "text":
        raise UserError(
            "An endpoint gives the probabilities of one token only. Use `answer_by='letter'`."
        )


def _kept(rows: Sequence[Row], names: Sequence[str]) -> list[dict[str, Any]]:
    given = [_with_ignored(row) for row in rows]
    for name in names:
        if name in _WRITTEN:
            raise UserError(
                f"`keep`: `score` writes its own {name!r}. Rename yours with `columns`."
            )
        if not any(name in fields for fields in given):
            raise rows[0].missing(name)
    return [{name: fields.get(name) for name in names} for fields in given]


def _with_ignored(row: Row) -> dict[str, Any]:
    """A field that the model is not to see can still be kept."""
    ignored = row.columns.get(IGNORE, ())
    return {field_name(k): v for k, v in row.raw.items() if field_name(k) in ignored} | row.fields
