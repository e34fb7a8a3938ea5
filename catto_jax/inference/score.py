"""`score`: pairs to log-probabilities, and questions to predictions."""

import collections
import logging
from collections.abc import Sequence
from typing import cast

from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair
from catto_jax.inference.choosing import local_or_hosted, ready_together
from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.scoring import NOTES, ToScore
from catto_jax.inference.settings import ScoreSettings
from catto_jax.inference.stamping import Stamp
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.returned import Line, Lines
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_log = logging.getLogger(__name__)


@takes(ScoreSettings)
def score(options: ScoreSettings) -> Lines:
    """The log-probability of each option of a question, or of each response of a pair.

    `model` may be what `load` returned or a run's `.model`; with `base_url`, it is the name of a
    hosted model. `data` may be a list of dicts or a `datasets.Dataset`, and `calibrator` what
    `calibrate` returned. With `output` the lines are also written there, and the same call resumes.

    Returns:
        A dict for each row, in order. Those of questions are what `evaluate` takes.
    """
    inputs = options.data, options.shot_data, options.calibrator
    with hosts.sharing_errors():
        calibrator = calibrator_files.load(options.calibrator) if options.calibrator else None
        output = files.output_file(options.output, *inputs) if options.output else None
        content, ties = _without_ties(ToScore.read(options))
        scorer = local_or_hosted(options)
        ready_together(scorer, content.records)
    store = Store.beside(output)
    stamp = list if content.holds_pairs else Stamp(scorer, content, calibrator)
    lines, records = stamp(_lines(scorer, content, store)), content.records
    counts = {name: sum(name in line for line in lines) for name in NOTES}
    if counts["skipped"] == len(lines):
        raise UserError(
            f"No row could be scored ({records[0].where}: {lines[0]['skipped']}). Check "
            "`max_length` or, for an endpoint, `top_logprobs` and `question_template`."
        )
    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    if not (options.base_url and counts["skipped"]):  # Else a second try need ask only for those.
        store.clear()
    _report(records, lines)
    counts |= {"ties": ties} if ties else {}
    return Lines(lines, {"output": output and str(output), "rows": len(lines), **counts})


def _without_ties(content: ToScore) -> tuple[ToScore, int]:
    """With their number. A tie has no chosen response."""
    tied = [isinstance(record, Pair) and record.tied for record in content.records]
    if not any(tied):
        return content, 0
    first = content.records[tied.index(True)].where
    if all(tied):
        raise UserError(f"{first} and all other rows are ties. Give rows that have a winner.")
    _log.warning(
        "%d of %d rows are ties, and are left out (first: %s).", sum(tied), len(tied), first
    )
    won = [i for i, is_tie in enumerate(tied) if not is_tie]
    records, kept = [content.records[i] for i in won], [content.kept[i] for i in won]
    return content._replace(records=records, kept=kept), sum(tied)


def _lines(model: LanguageModel | HostedModel, content: ToScore, store: Store) -> list[Line]:
    options = content.options
    if isinstance(model, HostedModel):
        from catto_jax.inference import hosted_scoring  # The client is slow to import.

        asked, listed = content.askings(), options.top_logprobs
        return content.lines(hosted_scoring.score_replies(model, asked, store, listed))
    scorer = Scorer(
        model,
        store,
        max_length=options.max_length,
        layer=options.litcab,
        cache_dir=options.cache_dir,
        lora_layers=options.lora_layers,
    )
    if not content.holds_pairs:
        return content.lines(scorer.replies(content.askings(), options.length_norm))
    lines = scorer.pairs(cast(list[Pair], content.records))
    return [line | kept for line, kept in zip(lines, content.kept, strict=True)]


def _report(records: Records, lines: Sequence[Line]) -> None:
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
