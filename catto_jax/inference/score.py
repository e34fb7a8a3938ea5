"""`score`: pairs to log-probabilities, and questions to predictions."""

import collections
import logging
from collections.abc import Sequence

from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair
from catto_jax.inference.calibrating import calibrated, check_calibrator
from catto_jax.inference.load import check_processes_agree, local_or_hosted
from catto_jax.inference.scoring import NOTES, RowsToScore
from catto_jax.inference.settings import ScoreSettings
from catto_jax.predictions import calibrator_files, origins
from catto_jax.predictions.returned import Line, Lines
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_log = logging.getLogger(__name__)


@takes(ScoreSettings)
def score(settings: ScoreSettings) -> Lines:
    """The log-probability of each option of a question, or of each response of a pair.

    `model` may be what `load` returned or a run's `.model`; with `base_url`, it is the name of a
    hosted model. `data` may be a list of dicts or a `datasets.Dataset`, and `calibrator` what
    `calibrate` returned. With `output` the lines are also written there, and the same call resumes.

    Returns:
        A dict for each row, in order. Those of questions are what `evaluate` takes.
    """
    inputs = settings.data, settings.shot_data, settings.calibrator
    with hosts.sharing_errors():
        calibrator = calibrator_files.load(settings.calibrator) if settings.calibrator else None
        output = files.output_file(settings.output, *inputs) if settings.output else None
        rows, ties = _without_ties(RowsToScore.read(settings))
        model = local_or_hosted(settings)
        check_processes_agree(model, rows.records)
    if calibrator:
        check_calibrator(calibrator, model, rows)

    store = Store.beside(output)
    lines = rows.predict(model, store)
    if not rows.holds_pairs:
        lines = origins.stamped(lines, rows.origins(model.identity))
    if calibrator:
        lines = calibrated(lines, calibrator)

    counts = {name: sum(name in line for line in lines) for name in NOTES}
    if counts["skipped"] == len(lines):
        raise UserError(
            f"No row could be scored ({rows.records[0].where}: {lines[0]['skipped']}). Check "
            "`max_length` or, for an endpoint, `top_logprobs` and `question_template`."
        )
    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    if not (settings.base_url and counts["skipped"]):  # Else a second try need ask only for those.
        store.clear()
    _warn_of_faults(rows.records, lines)
    counts |= {"ties": ties} if ties else {}
    return Lines(lines, {"output": output and str(output), "rows": len(lines), **counts})


def _without_ties(rows: RowsToScore) -> tuple[RowsToScore, int]:
    """With their number. A tie has no chosen response."""
    tied = [isinstance(record, Pair) and record.tied for record in rows.records]
    if not any(tied):
        return rows, 0
    first = rows.records[tied.index(True)].where
    if all(tied):
        raise UserError(f"{first} and all other rows are ties. Give rows that have a winner.")
    _log.warning(
        "%d of %d rows are ties, and are left out (first: %s).", sum(tied), len(tied), first
    )
    won = [i for i, is_tie in enumerate(tied) if not is_tie]
    records, kept = [rows.records[i] for i in won], [rows.kept[i] for i in won]
    return rows._replace(records=records, kept=kept), sum(tied)


def _warn_of_faults(records: Records, lines: Sequence[Line]) -> None:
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
