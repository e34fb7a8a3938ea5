"""Predictions from JSON Lines and tables. The numbers are gathered first, and checked as arrays."""

import array
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from catto_jax.data.readers.cells import by_field_name, field_name, parse_cell
from catto_jax.data.readers.rows import (
    Columns,
    Row,
    parse_columns,
    read_id,
    read_rows,
    series_names,
)
from catto_jax.data.readers.slices import row_numbers, unsliced
from catto_jax.data.readers.sources import repeated_id
from catto_jax.data.readers.storage import Source
from catto_jax.predictions import harness, origins
from catto_jax.predictions.arrays import NO_LABEL, Predictions, Seen, match, padded
from catto_jax.predictions.columns import columns_of_each, without_replaced
from catto_jax.predictions.labels import count_from_zero, read_label, read_outcome
from catto_jax.runtime.errors import UserError

SEEN_FIELD = "calibrator_saw_row"
MAX_CLASSES = 10_000
MAX_CELLS = 100_000_000  # Rows times the most classes of any row.

_FORMS = ("logits", "probs", "confidence")
_STEMS = {"logits": ("logit", "logits", "logprob"), "probs": ("prob", "probs", "p")}
_FIELDS = {"id", "logits", "probs", "label", "answer", "confidence", "correct"}
_FIELDS |= {f"{stem}{gap}{n}" for stem in ("logit", "prob") for gap in ("_", "") for n in "a1"}
_TOTALS = re.compile(r"(?i)((grand )?totals?|sum|mean|average):?")
_SUM_TOLERANCE = 0.021  # Admits four probabilities that were rounded to two decimals.
_ROUNDING = 1e-6  # By which float32 arithmetic may pass 1.


def read_predictions(
    source: Source, columns: str, *, by: str = "", scores: Sequence[str] = ()
) -> Predictions:
    """`by` names the field to keep as groups.

    Each row must have the `scores`, and then needs no confidence: the first one's order stands in.
    Without them, the scores are those of the rows' estimators.
    """
    (mapping,) = columns_of_each([source], parse_columns(columns), _known(by, *scores))
    return _read(source, mapping, field_name(by), scores)


def read_matched(
    first: Source, second: Source, columns: str, *, by: str = "", scores: Sequence[str] = ()
) -> tuple[Predictions, Predictions]:
    """The rows of both, paired by id. The groups and the `scores` are the first's."""
    ours, theirs = columns_of_each([first, second], parse_columns(columns), _known(by))
    own, other = match(_read(first, ours, field_name(by), scores), _read(second, theirs, ""))
    return own, dataclasses.replace(other, groups=own.groups)


def _known(by: str, *scores: str) -> set[str]:
    return {*_FIELDS, field_name(by) or "id", *scores}


def _read(source: Source, mapping: Columns, by: str, wanted: Sequence[str] = ()) -> Predictions:
    def as_written() -> Iterator[Row]:
        found = read_rows(source, _known(by, *wanted), mapping)
        return (without_replaced(row, mapping) for row in found)

    log = harness.Log(str(unsliced(source)), as_written)

    def rows() -> Iterator[Row]:
        return (log.as_prediction(r) if harness.FIELD in r.fields else r for r in as_written())

    flat = array.array("d")
    lengths, labels, numbers, seen = (array.array("q") for _ in range(4))
    ids, groups, bounded, ungraded, rated, skipped, form = [], [], [], [], [], {}, ""
    mapped = [name for name in _FORMS if name in mapping]
    names: tuple[str, ...] = ()  # Of the classes' columns.
    numeric = True  # Whether every label is a number of the user's own.
    makers, scores, score_names = origins.Tally(), array.array("d"), tuple(wanted)
    for number, row in enumerate(rows()):
        makers.add(row.fields.get(origins.FIELD))
        row_id = None if (given := read_id(row)) is None else str(given)
        lacks_confidence = bool(why_no_confidence(row, bool(mapped)))
        if not form and not wanted and origins.ESTIMATOR in makers.last:
            score_names = tuple(origins.estimators(makers.last))
        own = [np.nan] * len(score_names)
        if score_names and not lacks_confidence and not row.fields.get("skipped"):
            own = _scores(row, score_names, bool(wanted))
        if lacks_confidence:
            row_form, values = "confidence", [np.nan]
        elif wanted and not row.fields.get("skipped"):
            row_form, values = "confidence", [0.5 + math.atan(own[0]) / math.pi]
        else:
            is_estimated = origins.ESTIMATOR in makers.last  # Then other fields are the user's own.
            row_form, values = _values(row, ["confidence"] if is_estimated else mapped)
        if not values:
            skipped[number] = row_id
            continue
        scores.fromlist(own)
        if not form:
            names = mapping.get(row_form) or series_names(tuple(row.raw), _STEMS.get(row_form, ()))
        if row_form != (form := form or row_form):
            raise row.fault(f"it has {row_form!r} where earlier rows have {form!r}. Use one form.")
        try:
            flat.fromlist(values)
        except (TypeError, OverflowError):
            flat.fromlist([row.number(form, value) for value in values])
        if form == "confidence":
            labels.append(read_outcome(row))
        else:
            label, is_number = read_label(row, len(values), names, "label" in mapping)
            labels.append(label)
            numeric &= is_number and harness.FIELD not in row.fields
        lengths.append(len(values))
        numbers.append(number)
        ids.append(row_id)
        groups.append(_group(row, by) if by else "")
        bounded.append(row.fields.get("missing") not in (None, [], "", "[]"))
        ungraded.append(labels[-1] == NO_LABEL and bool(row.fields.get("ungraded")))
        seen.append(_seen(row, makers.last))
        rated.append(not lacks_confidence)
    if not form:
        raise UserError(f"{source}: every row was skipped. Its 'skipped' fields say why.")
    _refuse_totals(row)

    classes = np.asarray(lengths)
    if len(classes) * int(classes.max()) > MAX_CELLS:
        raise UserError(
            f"{source}: {len(classes):,} rows of up to {classes.max():,} classes pass the limit "
            f"of {MAX_CELLS:,} values. Split the file, or give only 'confidence' and 'correct'."
        )
    predictions = Predictions(
        source=str(source),
        form=form,
        values=np.asarray(flat) if form == "confidence" else padded(np.asarray(flat), classes),
        classes=classes,
        labels=np.asarray(labels),
        ids=np.array(ids, object),
        groups=np.array(groups, object),
        bounded=np.array(bounded),
        has_confidence=np.array(rated),
        ungraded=np.array(ungraded),
        seen=np.asarray(seen),
        numbers=np.asarray(numbers),
        rows=rows,
        skipped=tuple(skipped.values()),
        origins=makers.summary(),
        scores=np.asarray(scores).reshape(len(classes), len(score_names)),
        score_names=score_names,
    )
    _check_ids(predictions)
    if form != "confidence":
        count_from_zero(predictions, names, numeric)
    _check_values(predictions)
    return predictions if unsliced(source) == source else _sliced(source, predictions, skipped)


def _sliced(source: Source, whole: Predictions, skipped: dict[int, str | None]) -> Predictions:
    """In the file's order. `skipped` has the ids of the rows with no prediction, by number."""
    count = len(whole) + len(skipped)
    taken = np.isin(np.arange(count), row_numbers(source, count))
    if not len(part := whole.take(taken[whole.numbers])):
        raise UserError(f"{source}: every row was skipped. Its 'skipped' fields say why.")
    return dataclasses.replace(
        part,
        values=part.values if part.form == "confidence" else part.values[:, : part.classes.max()],
        numbers=np.cumsum(taken)[part.numbers] - 1,
        rows=lambda: itertools.compress(whole.rows(), taken),
        skipped=tuple(row_id for number, row_id in skipped.items() if taken[number]),
    )


def value_fields(row: Row, form: str, columns: Columns) -> set[str]:
    """The fields that hold a row's uncalibrated values."""
    series = series_names(tuple(row.raw), _STEMS.get(form, ()))
    return {*_FORMS, *series, *columns.get(form, ()), *harness.VALUE_FIELDS}


def why_no_confidence(row: Row, is_mapped: bool) -> str:
    """Empty unless the row is a reply that has none. `is_mapped`: `columns` names the values."""
    if row.fields.get("skipped"):
        return ""
    if row.fields.get("confidence", "") == "":
        return str(row.fields.get("no_confidence", ""))
    # Stored lines of `generate` may give an empty reply the probability of its end token.
    is_reply = "text" in row.raw and "answer" in row.raw and not is_mapped
    if is_reply and not any(str(row.fields.get(name, "")).strip() for name in ("text", "answer")):
        return "the reply is empty"
    return ""


def _seen(row: Row, origin: origins.Origin) -> Seen:
    """A calibrated row that does not say may have been fitted on."""
    if not (given := row.fields.get(SEEN_FIELD)):
        return Seen.UNKNOWN if "calibrator" in origin else Seen.NO
    return Seen.__members__.get(str(given).upper(), Seen.UNKNOWN)


def _refuse_totals(last: Row) -> None:
    """A spreadsheet's closing row of sums or means can pass for a prediction."""
    title = str(next(iter(last.raw.values()), "")).strip()
    is_label = title == str(last.first("label", "answer")).strip()
    if last.in_table and not is_label and _TOTALS.fullmatch(title):
        raise last.fault(f"{title!r} looks like a row of totals. Remove it, or rename it.")


def _values(row: Row, mapped: list[str]) -> tuple[str, list[Any]]:
    """The row's form and its numbers, of which a skipped row has none. `columns` comes first."""
    values: list[Any] = []
    for form in mapped or _FORMS:
        if (given := row.fields.get(form, "")) not in ("", []):
            values = [given] if form == "confidence" else row.items(form, given)
            break
    if not mapped and (not values or form == "confidence"):
        for stemmed, stems in _STEMS.items():
            if series := row.series(*stems):
                form, values = stemmed, series
                break
    if len(values) == 1 and form != "confidence":
        raise row.fault(f"{form!r} holds one class. Give every class, or give a 'confidence'.")
    if len(values) > MAX_CLASSES:
        raise row.fault(f"{len(values):,} classes, over the limit of {MAX_CLASSES:,}. Keep fewer.")
    if values:
        return form, values
    if row.fields.get("skipped"):
        return form, []
    if mapped:
        raise row.fault(f"no value in the field that `columns` names for {mapped[0]!r}. Add one.")
    raise row.fault(
        f"no value for 'logits', 'probs' or 'confidence' (the row has: "
        f"{', '.join(row.fields)[:300]}). Score questions, not pairs, or name your fields, as in "
        "`columns='probs=cat+dog,label=gold'`."
    )


def _scores(row: Row, names: Sequence[str], are_needed: bool) -> list[float]:
    """Each is in the row's `scores`, or is a field itself. One that is not needed may be NaN."""
    listed = parse_cell(row.fields.get("scores"))
    given = row.fields | (by_field_name(listed) if isinstance(listed, dict) else {})
    found = [row.number(x, given[x]) if given.get(x, "") != "" else math.nan for x in names]
    for name in (x for x, score in zip(names, found, strict=True) if not math.isfinite(score)):
        if are_needed:
            raise row.fault(
                f"no finite score {name!r} (the row has: {', '.join(given)[:300]}). Add it, as "
                f"`catto estimate` does with `estimator`."
            )
    return found


def _group(row: Row, by: str) -> str:
    if by not in row.fields and by not in map(field_name, row.raw):
        raise row.fault(
            f"no {by!r} field, which `by` names (the row has: {', '.join(row.fields)[:300]}). "
            "When you score, `keep` copies a field from the questions."
        )
    return str(row.fields.get(by, "")).strip()


def _check_ids(predictions: Predictions) -> None:
    ids = predictions.ids
    first: dict[str, int] = {}
    earlier = np.array(
        [i if id_ is None else first.setdefault(id_, i) for i, id_ in enumerate(ids)]
    )
    predictions.refuse(
        earlier != np.arange(len(ids)),
        lambda i: repeated_id(ids[i], predictions.row(earlier[i]).where),
    )


def _check_values(predictions: Predictions) -> None:
    """Probabilities become their logarithms, in place."""
    form, refuse = predictions.form, predictions.refuse
    values = predictions.values.reshape(len(predictions), -1)
    refuse(
        np.isnan(values).any(axis=1) & predictions.has_confidence,
        lambda _: f"{form!r} holds NaN. Write a plain number, or score that row again.",
    )
    if form == "logits":
        refuse(
            ~np.isfinite(values.max(axis=1)),
            lambda _: "'logits' needs a finite largest value. Score that row again.",
        )
        kept = np.where(predictions.present(), values, 0)
        sum_to_one = kept.min() >= 0 and np.abs(kept.sum(axis=1) - 1).max() <= _SUM_TOLERANCE
        if sum_to_one and len(kept) > 2 and (kept % 1).any():
            raise UserError(
                f"{predictions.source}: in every row the 'logits' are fractions that sum to 1. "
                "Call them 'probs', or read them so with `columns='probs=logits'`."
            )
        return
    if form == "probs":
        values[~predictions.present()] = 0
    outside = (values < 0) | (values > 1 + _ROUNDING)
    refuse(
        np.sum(outside, axis=1) > 0,
        lambda i: (
            f"{form!r} holds {values[i][outside[i]][0]:g}. Give fractions from 0 to 1, not "
            "percentages or logarithms."
            + (
                " Or calibrate it as a score: `scores='confidence'`."
                if form == "confidence"
                else ""
            )
        ),
    )
    np.minimum(values, 1, out=values)
    if form == "probs":
        sums = values.sum(axis=1)
        refuse(
            np.abs(sums - 1) > _SUM_TOLERANCE,
            lambda i: f"'probs' sum to {sums[i]:.4g}, not 1. Normalise them.",
        )
        with np.errstate(divide="ignore"):
            np.log(values, out=values)
