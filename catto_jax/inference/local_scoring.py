"""Log-probabilities from a model on this machine's devices."""

import logging
from collections.abc import Sequence, Sized
from typing import Any, cast

from catto_jax.data.examples import as_pairs, option_examples, pair_examples, truncate
from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair, Question, Scored, is_blank
from catto_jax.inference.forward import response_logps
from catto_jax.inference.loading import Opened, open_model
from catto_jax.models import litcab
from catto_jax.options import ReplyOptions

_log = logging.getLogger(__name__)


def pair_lines(pairs: Records, options: ReplyOptions) -> list[dict[str, Any]]:
    opened = open_model(options, options.max_length)
    limit = opened.spec.max_length
    whole = pair_examples(as_pairs(pairs, seed=0), opened.encoder, None)
    cuts = [None if isinstance(each, str) else truncate(each, limit) for each in whole]
    lines = []
    for pair, uncut, cut, logps in zip(
        cast(Sequence[Pair], pairs), whole, cuts, _logps(opened, cuts, options), strict=True
    ):
        chosen, rejected, *_ = [*(logps or []), None, None]
        lengths = [*(cut.target_counts if cut else ()), 0, 0]
        line = {"id": pair.id, "chosen_logp": chosen, "rejected_logp": rejected}
        line |= {"chosen_tokens": lengths[0], "rejected_tokens": lengths[1]}
        if any(map(is_blank, pair.responses)):
            line["empty"] = True
        if isinstance(uncut, str):
            line["skipped"] = uncut
        elif cut is not uncut:
            line |= {"truncated": True} if cut else {"skipped": f"longer than {limit} tokens"}
        lines.append(line)
    return lines


def score_replies(questions: Sequence[Question], options: ReplyOptions) -> list[Scored]:
    opened = open_model(options, options.max_length)
    limit = opened.spec.max_length
    whole = option_examples(questions, opened.encoder, None)
    # Part of an option is no option.
    fitting = [example if truncate(example, limit) is example else None for example in whole]
    results = []
    for question, example, logps in zip(
        questions, whole, _logps(opened, fitting, options), strict=True
    ):
        if logps and options.length_norm != "none":
            by_tokens = options.length_norm == "tokens"
            replies: Sequence[Sized] = example.responses if by_tokens else question.replies
            logps = [logp / max(len(reply), 1) for logp, reply in zip(logps, replies, strict=True)]
        logps = logps and question.without_empty(logps)
        results.append(Scored(logps, skipped="" if logps else f"longer than {limit} tokens"))
    return results


def _logps(
    opened: Opened, examples: Sequence[Example | None], options: ReplyOptions
) -> list[list[float] | None]:
    scored = [example for example in examples if example]
    opened.check_tokens(scored)
    layer = litcab.load(options.litcab, opened.source) if options.litcab else None
    _log.info("Scoring with %s in %s.", opened.source.name, opened.spec.dtype)
    logps = iter(list(response_logps(opened.load(), scored, "scoring", layer)))
    return [next(logps) if example else None for example in examples]
