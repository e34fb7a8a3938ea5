"""From a data flag to records."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from catto_jax.data.readers import choices, pairs
from catto_jax.data.readers.questions import QuestionReader
from catto_jax.data.readers.rows import Row, parse_columns, read_id, read_rows
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import OpenQuestion, Pair, Question
from catto_jax.options import DataOptions
from catto_jax.runtime.errors import UserError

Records = Sequence[Pair | Question]  # All of one kind.


def read_records(source: Source, options: DataOptions) -> Records:
    return sliced(source, to_records(source_rows(source, options), options))


def source_rows(source: Source, options: DataOptions, also: Collection[str] = ()) -> list[Row]:
    """Of the whole source. `also` names further fields that the caller reads."""
    return list(read_rows(source, {*also, *known_fields(options)}, parse_columns(options.columns)))


def known_fields(options: DataOptions) -> set[str]:
    return {"id"} | pairs.FIELDS | QuestionReader(options).fields


def to_records(rows: Sequence[Row], options: DataOptions, cape: bool = False) -> Records:
    """The first row decides between pairs and questions."""
    named = list(with_ids(rows))
    if holds_responses(rows[0], options):
        return pairs.read_pairs(named, options.as_chat)
    return QuestionReader(options, cape).read(named)


def holds_responses(row: Row, options: DataOptions) -> bool:
    if row.first("chosen", "rejected") is not None:
        return True
    asks = options.choices or options.answer_by == "yes_no" or choices.has_choices(row)
    return not asks and "answer" not in row.fields and pairs.response_field(row) is not None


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
