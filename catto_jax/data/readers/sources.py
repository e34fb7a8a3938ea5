"""From a source to records."""

import re
from collections.abc import Collection, Iterable, Sequence

from catto_jax.data.readers import choices, pairs, winners
from catto_jax.data.readers.numbers import fields_of, with_numbers
from catto_jax.data.readers.questions import QuestionReader
from catto_jax.data.readers.rows import Row, parse_columns, read_id, read_rows
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.storage import Source
from catto_jax.data.readers.tables import Cells
from catto_jax.data.records import OpenQuestion, Pair, Question
from catto_jax.data.settings import DataSettings
from catto_jax.runtime.errors import UserError

Records = Sequence[Pair | Question]  # All of one kind.


def read_records(
    source: Source,
    settings: DataSettings,
    kept: Collection[str] = (),
    numbers: Collection[str] = (),
) -> Records:
    """`numbers` names the numeric fields that each record is to hold."""
    rows = source_rows(source, settings, {*kept, *fields_of(numbers)})
    both = zip(sliced(source, to_records(rows, settings)), sliced(source, rows), strict=True)
    return [with_numbers(record, row, numbers) for record, row in both]


def source_rows(source: Source, settings: DataSettings, kept: Collection[str] = ()) -> list[Row]:
    """Of the whole source. `kept` names further fields that the caller reads."""
    return rows_with_ids(source, known_fields(settings), settings.columns, kept)


def known_fields(settings: DataSettings) -> set[str]:
    return {"id"} | pairs.FIELDS | QuestionReader(settings).fields


def to_records(rows: Sequence[Row], settings: DataSettings, cape: bool = False) -> Records:
    """The first row decides between pairs and questions."""
    if holds_responses(rows[0], settings):
        return list(map(pairs.PairReader(rows, settings.as_chat).read, rows))
    return QuestionReader(settings, cape).read(rows)


def holds_responses(row: Row, settings: DataSettings) -> bool:
    if row.first("chosen", "rejected") is not None or winners.names_a_winner(row):
        return True
    asks = settings.choices or settings.answer_by == "yes_no" or choices.has_choices(row)
    has_response = pairs.response_field(row) is not None or winners.has_two_responses(row)
    return not asks and "answer" not in row.fields and has_response


def rows_with_ids(
    source: Source, known: Collection[str], columns: str, kept: Collection[str] = ()
) -> list[Row]:
    """A row with no `id` takes its label in an index that pandas saved, or its number from 0."""
    rows = list(read_rows(source, {*known, *kept}, parse_columns(columns)))
    labels = list(map(_index_label, rows))
    counts_from_1 = labels == list(range(1, len(rows) + 1))  # As R numbers its rows.
    is_index = "" not in labels and len(set(labels)) == len(rows) and not counts_from_1
    for row, default in zip(rows, labels if is_index else range(len(rows)), strict=True):
        row.id = default if (given := read_id(row)) is None else given
        row.kept = kept
    return rows


def _index_label(row: Row) -> str | int:
    label = row.raw.index if isinstance(row.raw, Cells) else None
    text = str(label or row.fields.get("__index_level_0__", ""))  # The second is Parquet's.
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else text


def check_ids(records: Iterable[Pair | Question | OpenQuestion]) -> None:
    first: dict[str, str] = {}
    for record in records:
        if (earlier := first.setdefault(str(record.id), record.where)) != record.where:
            raise UserError(f"{record.where}: {repeated_id(str(record.id), earlier)}")


def repeated_id(id_: str, earlier: str) -> str:
    return (
        f"the id {id_[:80]!r} is also that of {earlier}. "
        "Remove one, or make an id of several fields, as in `columns='id=subject+row'`."
    )
