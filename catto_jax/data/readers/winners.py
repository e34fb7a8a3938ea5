"""Two responses and a label that says which won, as a chosen and a rejected response.

PandaLM writes 1 or 2, and 0 for a tie. PKU-SafeRLHF writes 0 or 1. So the whole file decides.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from catto_jax.data.readers.cells import parse_cell, plain_label
from catto_jax.data.readers.rows import IGNORE, Row, series_names

TIED = "left out, a tie"

FROM_0, FROM_1 = "winner_from_0", "winner_from_1"
_COUNTINGS: dict[str, dict[str, int | None]] = {  # None is a tie.
    FROM_0: {"0": 0, "1": 1, "2": None, "-1": None},
    FROM_1: {"1": 0, "2": 1, "0": None, "3": None},
}
_WINNERS = (*_COUNTINGS, "winner")
_USUAL_LABELS = ("label", "preference", "preferred", "better_response_id", "safer_response_id")
_LABELS = (*_WINNERS, *_USUAL_LABELS)
_STEMS = ("response", "output", "completion", "conversation", "reply", "answer")
_RESPONSES = ("responses", "response1", "response2", "response_a", "response_b")
FIELDS = {*_WINNERS, *_RESPONSES, "preference"}

_TIE = re.compile(r"(?:tie|draw|equal|same|both|neither)(?![a-z]).*")
_SIDE = re.compile(rf"(?:(?:model|assistant|{'|'.join(_STEMS)})[ _]?)?([ab])|(first)|(second)")


def names_a_winner(row: Row) -> bool:
    """Whether the row, or else `columns`, says that it has two responses and a winner."""
    if row.columns.keys() & FIELDS or {"chosen", "rejected", "label"} <= row.columns.keys():
        return True
    return {"responses", "winner"} <= row.fields.keys() and "chosen" not in row.fields


def has_two_responses(row: Row) -> bool:
    return len(_response_fields(row)) == 2


def refuse_unnamed(row: Row, has_response: bool) -> None:
    """For a row with two responses and no winner that `columns` or the row itself names."""
    if not has_two_responses(row):
        return
    names, label = _response_fields(row), _source_of_label(row)
    remedy = f"`columns='responses={'+'.join(names)},winner={label or 'YOUR_FIELD'}'`"
    if not has_response:
        raise row.fault(f"two responses, but no 'chosen' and 'rejected'. Pass {remedy}.")
    if label and "chosen" in row.columns:
        raise row.fault(
            f"`columns` makes {names[0]!r} win every row, whatever {label!r} says. Pass {remedy} "
            f"instead, or add '{IGNORE}={label}'."
        )


def refuse_contrary(row: Row, first: Row) -> None:
    """For a row that is read as `chosen` over `rejected`, whatever a label beside them says."""
    for name in ("winner", "preferred", "preference"):
        if name not in row.fields or "rejected" not in row.fields or name in row.renamed:
            continue
        label = plain_label(row.fields[name])
        side = _SIDE.fullmatch(label)
        is_second = bool(side and (side[1] == "b" or side[3]))
        if len(both := _series(row)) == 2:  # The label tells which of these became `chosen`.
            is_contrary = side and row.fields.get(both[is_second]) == row.fields["rejected"]
        elif label in ("0", "1", "2") and name != "preference":  # That may be a strength.
            is_contrary = label == "2" or label != plain_label(first.fields.get(name, label))
        else:  # Beside a field `model_b`, that label tells whose response became `chosen`.
            is_contrary = (is_second and label not in row.names) or _TIE.fullmatch(label)
        if is_contrary or label == "rejected":
            use = {} if "chosen" in row.columns else {"responses": ("chosen", "rejected")}
            ignored = (*row.columns.get(IGNORE, ()), name)
            raise row.fault(
                f"{name!r} is {label[:40]!r}, so 'chosen' may not be the winner. To let it decide, "
                f"pass {row.columns_with(use | {'winner': (name,)})}; if 'chosen' always wins, "
                f"{row.columns_with({IGNORE: ignored})}."
            )


class Winners:
    """Reads labels in the one way that fits the given rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        labels = {plain_label(_label(row)): row for row in reversed(rows)}
        numbers = set(filter(_is_number, labels))
        self._numbers: dict[str, int | None] = {}
        if numbers:
            for label in sorted(labels.keys() - numbers):  # A bad cell is named before all else.
                self._winner(labels[label], _response_fields(labels[label]))
            self._numbers = _counting(rows[0], numbers)

    def decided(self, row: Row) -> tuple[Row, bool]:
        """The row with a `chosen` and a `rejected`, and whether the two are tied."""
        names = _response_fields(row)
        responses = _responses(row, names)
        winner = self._winner(row, names)
        fields = {name: value for name, value in row.fields.items() if name not in names}
        chosen, rejected = responses[::-1] if winner == 1 else responses
        # With no difference between its sides, a tie can teach nothing by mistake.
        fields |= {"chosen": chosen, "rejected": chosen if winner is None else rejected}
        return dataclasses.replace(row, fields=fields), winner is None

    def _winner(self, row: Row, names: Sequence[str]) -> int | None:
        given = _label(row)
        label = plain_label(given)
        if isinstance(given, list) and len(given) == 2:  # A mark or a score for each.
            first, second = (_score(row, each) for each in given)
            return None if first == second else int(second > first)
        if label in self._numbers:
            return self._numbers[label]
        if label in names and not label.isdigit():
            return names.index(label)
        if _TIE.fullmatch(label):
            return None
        if side := _SIDE.fullmatch(label):
            return _place(names, side[1], "ab") if side[1] else int(bool(side[3]))
        raise row.fault(
            f"the winner {str(given)[:40]!r} names neither response. Write A, B or tie, or a "
            "number that counts as those of the other rows do."
        )


def _counting(row: Row, numbers: set[str]) -> dict[str, int | None]:
    """For each number the response that it names, if the labels and the fields' names agree."""
    if (field := _label_field(row)) in _COUNTINGS:
        return _COUNTINGS[field]
    names = _response_fields(row)
    ends = "".join(sorted(_ends(names)))
    if ends == "01" and numbers <= {"0", "1"}:
        return {n: _place(names, n, "01") for n in "01"}
    if ends == "12" and numbers & {"2"} and len(numbers - {"1", "2"}) < 2:
        return _COUNTINGS[FROM_1] | {n: _place(names, n, "12") for n in "12"}
    if ends != "01" and numbers == {"1", "2"}:
        return {"1": 0, "2": 1}
    theirs = _source_of_label(row)
    raise row.fault(
        f"the winners are {', '.join(sorted(numbers))[:60]}, which does not show how they count. "
        f"In `columns`, write '{FROM_1}={theirs}' if 1 is the first response, 2 the second and 0 a "
        f"tie; or '{FROM_0}={theirs}' if 0 is the first, 1 the second and 2 a tie."
    )


def _place(names: Sequence[str], mark: str, marks: str) -> int:
    """`responses=answer_b+answer_a` does not change which of them is A."""
    ends = _ends(names)
    return ends.index(mark) if sorted(ends) == [*marks] else marks.index(mark)


def _ends(names: Sequence[str]) -> list[str]:
    """The number of a column with no header says nothing."""
    return [name[-1] for name in names if not name.isdigit()]


def _response_fields(row: Row) -> tuple[str, ...]:
    if "chosen" in row.columns and "rejected" in row.columns:
        both = (*row.columns["chosen"], *row.columns["rejected"])
        is_undecided = both[0][:-1] == both[-1][:-1] or "winner" in row.fields.keys() - row.renamed
        return both if is_undecided or row.columns.keys() & _LABELS else ()
    if "responses" in row.fields:
        return row.columns.get("responses", ("responses",))
    return tuple(row.columns.get(name, (name,))[0] for name in _series(row))


def _series(row: Row) -> tuple[str, ...]:
    return series_names((*row.columns,), _STEMS) or series_names((*sorted(row.names),), _STEMS)


def _responses(row: Row, names: Sequence[str]) -> list[Any]:
    """A null is an empty response."""
    if "chosen" in row.columns:
        found = [row.fields.get("chosen"), row.fields.get("rejected")]
    elif "responses" in row.fields:
        found = row.items("responses", row.fields["responses"])
        found = found + [""] * (len(names) - len(found))
    else:
        found = [row.fields.get(name) for name in _series(row)]
    if len(found) != 2:
        raise row.fault(
            f"{len(found)} response(s) to choose a winner from. Name two, as in "
            "`columns='responses=FIRST+SECOND'`."
        )
    return ["" if each is None else each for each in found]


def _label_field(row: Row) -> str | None:
    """One that `columns` names comes first."""
    names = [name for name in _LABELS if name in row.columns] or _LABELS
    return next((name for name in names if name in row.names), None)


def _source_of_label(row: Row) -> str:
    field = _label_field(row) or ""
    return "+".join(row.columns.get(field, (field,)))


def _label(row: Row) -> Any:
    if (field := _label_field(row)) is None:
        raise row.missing("winner")
    if row.fields.get(field) in (None, ""):
        raise row.fault("the winner is empty. Write it, as 'tie' if need be, or remove the row.")
    return parse_cell(row.fields[field])


def _is_number(label: str) -> bool:
    return label.removeprefix("-").isdigit()


def _score(row: Row, given: Any) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        raise row.fault(f"the score {given!r:.40} is no number. Correct it.") from None
