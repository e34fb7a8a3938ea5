"""From a data flag to records."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from catto_jax.data.readers import pairs
from catto_jax.data.readers.questions import QuestionReader
from catto_jax.data.readers.rows import Row, parse_columns, read_id, read_rows
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import OpenQuestion, Pair, Question
from catto_jax.options import DataOptions
from catto_jax.runtime.errors import UserError

Records = Sequence[Pair | Question]  # All of one kind.


def read_records(source: Source, options: DataOptions) -> Records:
    return to_records(source_rows(source, options), options)


def source_rows(source: Source, options: DataOptions, also: Collection[str] = ()) -> list[Row]:
    """`also` names further fields that the caller reads."""
    known = {"id", *also} | pairs.FIELDS | QuestionReader(options).fields
    return list(read_rows(source, known, parse_columns(options.columns)))


def to_records(rows: Sequence[Row], options: DataOptions, cape: bool = False) -> Records:
    """Pairs if the first row has a `chosen` or a `rejected` field, and otherwise questions."""
    named = with_ids(rows)
    if rows[0].first("chosen", "rejected") is not None:
        return [pairs.read_pair(row, row_id, options.as_chat) for row, row_id in named]
    reader = QuestionReader(options, cape)
    return [reader.read(row, row_id) for row, row_id in named]


def with_ids(rows: Iterable[Row]) -> Iterator[tuple[Row, str | int]]:
    """A row with no `id` takes its number, from 0."""
    return ((row, n if (id_ := read_id(row)) is None else id_) for n, row in enumerate(rows))


def check_ids(records: Iterable[Pair | Question | OpenQuestion]) -> None:
    first: dict[str, str] = {}
    for record in records:
        if (earlier := first.setdefault(str(record.id), record.where)) != record.where:
            raise UserError(f"{record.where}: {repeated_id(str(record.id), earlier)}")


def repeated_id(id_: str, earlier: str) -> str:
    return (
        f"the id {id_[:80]!r} is also that of {earlier}. "
        "Remove one, or make an id of several fields, as in --columns 'id=subject+row'."
    )
