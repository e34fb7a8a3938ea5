"""From a data flag to records."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from catto_jax.data.readers import choices, pairs, winners
from catto_jax.data.readers.questions import QuestionReader
from catto_jax.data.readers.rows import Row, parse_columns, read_id, read_rows
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.tables import Cells
from catto_jax.data.records import OpenQuestion, Pair, Question
from catto_jax.data.settings import DataSettings
from catto_jax.runtime.errors import UserError

Records = Sequence[Pair | Question]  # All of one kind.


def read_records(source: Source, options: DataSettings, also: Collection[str] = ()) -> Records:
    return sliced(source, to_records(source_rows(source, options, also), options))


def source_rows(source: Source, options: DataSettings, also: Collection[str] = ()) -> list[Row]:
    """Of the whole source. `also` names further fields that the caller reads."""
    rows = read_rows(source, {*also, *known_fields(options)}, parse_columns(options.columns))
    return [dataclasses.replace(row, kept=also) for row in rows] if also else list(rows)


def known_fields(options: DataSettings) -> set[str]:
    return {"id"} | pairs.FIELDS | QuestionReader(options).fields


def to_records(rows: Sequence[Row], options: DataSettings, cape: bool = False) -> Records:
    """The first row decides between pairs and questions."""
    named = list(with_ids(rows))
    if holds_responses(rows[0], options):
        reader = pairs.PairReader(rows, options.as_chat)
        return [reader.read(*each) for each in named]
    return QuestionReader(options, cape).read(named)


def holds_responses(row: Row, options: DataSettings) -> bool:
    if row.first("chosen", "rejected") is not None or winners.is_contest(row):
        return True
    asks = options.choices or options.answer_by == "yes_no" or choices.has_choices(row)
    has_response = pairs.response_field(row) is not None or winners.looks_like_contest(row)
    return not asks and "answer" not in row.fields and has_response


def with_ids(rows: Iterable[Row]) -> Iterator[tuple[Row, str | int]]:
    """A row with no `id` takes its label in an index that pandas saved, or its number from 0."""
    listed = list(rows)
    labels = list(map(_index_label, listed))
    counts_from_1 = labels == list(range(1, len(labels) + 1))  # As R numbers its rows.
    is_index = None not in labels and len(set(labels)) == len(labels) and not counts_from_1
    for number, (row, label) in enumerate(zip(listed, labels, strict=True)):
        own = read_id(row)
        yield row, own if own is not None else label if is_index and label is not None else number


def _index_label(row: Row) -> str | int | None:
    label = row.raw.index if isinstance(row.raw, Cells) else None
    text = str(label or row.fields.get("__index_level_0__", ""))  # The second is Parquet's.
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else text or None


def check_ids(records: Iterable[Pair | Question | OpenQuestion]) -> None:
    first: dict[str, str] = {}
    for record in records:
        if (earlier := first.setdefault(str(record.id), record.where)) != record.where:
            raise UserError(f"{record.where}: {repeated_id(str(record.id), earlier)}")


def repeated_id(id_: str, earlier: str) -> str:
    return (
        f"the id {id_[:80]!r} is also that of {earlier}. "
        "Remove one, or make an id of several fields, as in `columns` 'id=subject+row'."
    )
