"""`score`: pairs to log-probabilities, and questions to predictions."""

import collections
import logging
from collections.abc import Sequence
from typing import Any, cast

from catto_jax.api.lines import Line, Lines
from catto_jax.api.models import AnyModel, local_or_hosted, name_of, ready_together
from catto_jax.api.stamping import Stamp, given_calibrator
from catto_jax.data.readers.python_rows import Data, as_source, second_source
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.scoring import NOTES, ToScore
from catto_jax.options import ScoreOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.options.ready_made import with_ready_made_flags
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError

_log = logging.getLogger(__name__)


def score(model: AnyModel, data: Data, **keywords: Any) -> Lines:
    """The log-probability of each option of a question, or of each response of a pair.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder. With `base_url`,
            the name of a hosted model.
        data: Questions or pairs: a list of dicts, a `datasets.Dataset`, or a path or name.
        **keywords: The other flags of `catto score`. With `output` the lines are also written
            there, and the same call resumes. `calibrator` may be what `calibrate` returned.

    Returns:
        A dict for each row, in order. Those of questions are what `evaluate` takes.
    """
    source, shots = as_source(data, "data"), second_source(keywords, "shot_data")
    calibrator = given_calibrator(keywords)
    named = {"model": name_of(model), "data": str(source)}
    options = from_keywords(ScoreOptions, with_ready_made_flags(ScoreOptions, named | keywords))
    shots = shots or options.shot_data
    inputs = source, shots, options.calibrator
    with hosts.sharing_errors():
        output = files.output_file(options.output, *inputs) if options.output else None
        content, ties = _without_ties(ToScore.read(source, shots, options))
        scorer = local_or_hosted(model, options, keywords)
        ready_together(scorer, content.records)
    journal = Journal.beside(output)
    stamp = list if content.holds_pairs else Stamp(scorer, content, calibrator)
    lines, records = stamp(_lines(scorer, content, journal)), content.records
    counts = {name: sum(name in line for line in lines) for name in NOTES}
    if counts["skipped"] == len(lines):
        raise UserError(
            f"No row could be scored ({records[0].where}: {lines[0]['skipped']}). Check "
            "--max_length or, for an endpoint, --top_logprobs and --question_template."
        )
    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    if not (options.base_url and counts["skipped"]):  # Else a second try need ask only for those.
        journal.remove()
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


def _lines(model: LanguageModel | HostedModel, content: ToScore, journal: Journal) -> list[Line]:
    options = content.options
    if isinstance(model, HostedModel):
        from catto_jax.inference import hosted_scoring  # The client is slow to import.

        asked, listed = content.askings(), options.top_logprobs
        return content.lines(hosted_scoring.score_replies(model, asked, journal, listed))
    scorer = Scorer(
        model,
        journal,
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
