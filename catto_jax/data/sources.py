"""From a data flag to records."""

from collections.abc import Sequence

from catto_jax.data import pairs, questions
from catto_jax.data.records import Pair, Question
from catto_jax.data.rows import parse_columns, read_ids, read_rows
from catto_jax.options import DataOptions

Records = Sequence[Pair | Question]  # All of one kind.


def read_records(source: str, options: DataOptions) -> Records:
    """Pairs if the first row has a `chosen` or a `rejected` field, and otherwise questions."""
    choices = questions.parse_choices(options.choices)
    template = options.question_template
    known = {"id"} | pairs.FIELDS | questions.FIELDS | questions.template_fields(template)
    rows = read_rows(source, known, parse_columns(options.columns))
    named = zip(rows, read_ids(rows), strict=True)
    if rows[0].first("chosen", "rejected") is not None:
        return [pairs.read_pair(row, row_id, options.as_chat) for row, row_id in named]
    return [questions.read_question(row, row_id, choices, template) for row, row_id in named]
