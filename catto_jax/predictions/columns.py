"""Which of the names in `columns` apply to which file of predictions."""

from collections.abc import Collection, Sequence

from catto_jax.data.readers.cells import field_name
from catto_jax.data.readers.rows import IGNORE, Columns, Row, read_rows
from catto_jax.data.readers.storage import Source
from catto_jax.runtime.errors import UserError

# Ids and labels are checked against each other when two files are matched. These cannot be.
_MEASURED = ("logits", "probs", "confidence", "correct")


def columns_of_each(
    sources: Sequence[Source], columns: Columns, known: Collection[str]
) -> list[Columns]:
    """A name applies to all rows of each source that has it, and one source at least must."""
    ignored = {IGNORE: columns[IGNORE]} if IGNORE in columns else {}
    if not (columns := {ours: columns[ours] for ours in columns if ours != IGNORE}):
        return [ignored for _ in sources]
    found = [_first_rows_with(source, columns, known) for source in sources]
    for ours, theirs in columns.items():
        rows = [each[ours] for each in found if ours in each]
        lacking = [str(s) for s, each in zip(sources, found, strict=True) if ours not in each]
        named = "+".join(theirs)
        if not rows:
            raise UserError(
                f"{' and '.join(lacking)}: no {named!r} field, which `columns` names. Check the "
                "name."
            )
        if lacking and ours in _MEASURED and ours in map(field_name, rows[0].raw):
            raise rows[0].fault(
                f"`columns` takes {named!r} in place of this row's own {ours!r}, but {lacking[0]} "
                f"has no {named!r} to compare it with. Add that field there."
            )
    return [{ours: columns[ours] for ours in columns if ours in each} | ignored for each in found]


def without_replaced(row: Row, columns: Columns) -> Row:
    """A row that lacks the user's field must not fall back on a field of our name."""
    for ours, theirs in columns.items():
        if ours in row.fields and not _has(row, theirs):
            row.fields.pop(ours, None)
    return row


def _first_rows_with(source: Source, columns: Columns, known: Collection[str]) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in read_rows(source, known, columns, strict=False):
        found = {ours: row for ours, theirs in columns.items() if _has(row, theirs)} | found
        if len(found) == len(columns):
            break
    return found


def _has(row: Row, names: Sequence[str]) -> bool:
    """Even if the cells are empty."""
    own = set(map(field_name, row.raw))
    return all(name in own or row.nested(name) is not None for name in names)
