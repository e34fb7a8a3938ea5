"""The probabilities of a question's replies, from the top tokens that an endpoint lists."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import Question, Scored
from catto_jax.data.thought_tags import OPENING_TAG
from catto_jax.inference.hosted.listing import ROUNDING, THINKS, TopTokens, top_tokens
from catto_jax.inference.hosted.protocol import Refusal
from catto_jax.inference.hosted.tokens import SPACES
from catto_jax.inference.language_model import HostedModel
from catto_jax.store import Store

_LEAST_SHARE = 0.05  # Of the first token's probability that the options hold, without a warning.

_log = logging.getLogger(__name__)


def score_replies(
    model: HostedModel, questions: Sequence[Question], store: Store, top_logprobs: int
) -> list[Scored]:
    def is_option(row: int, token: str) -> bool:
        return _word(token) in questions[row].replies

    prompts = [question.prompt for question in questions]
    results = top_tokens(model, prompts, store, top_logprobs, is_option)
    scored = [
        Scored(skipped=top.reason) if isinstance(top, Refusal) else _scored(question.replies, top)
        for question, top in zip(questions, results, strict=True)
    ]
    unlikely = [
        question.where
        for question, each in zip(questions, scored, strict=True)
        if each.logits and np.exp(each.logits).sum() < _LEAST_SHARE
    ]
    if unlikely:
        _log.warning(
            "In %d request(s) the options hold under %.0f%% of the probability (first: %s). The "
            "model begins with other words, perhaps a thought, so these scores say little.",
            len(unlikely),
            100 * _LEAST_SHARE,
            unlikely[0],
        )
    return scored


def _word(token: str) -> str:
    """Without spaces, in any spelling. "yes" is Yes, but "a" is the article."""
    word = token.translate(SPACES).strip()
    return word.capitalize() if len(word) > 1 else word


def _scored(replies: Sequence[str], top: TopTokens) -> Scored:
    """Spellings that differ in spaces add up. An unlisted reply gets its upper bound."""
    likeliest = max(top, key=lambda listed: listed[1])[0].translate(SPACES).strip()
    if OPENING_TAG.match(likeliest) or likeliest == "<|channel|>":
        return Scored(skipped=THINKS)
    found = [[logp for token, logp in top if _word(token) == reply] for reply in replies]
    if not any(found):
        return Scored(skipped=f"no option is among the top {len(top)} tokens")
    unlisted = max(1 - math.fsum(math.exp(logp) for _, logp in top), 0) + ROUNDING
    bound = min(math.log(unlisted), *(logp for _, logp in top))
    logits = [float(np.logaddexp.reduce(logps)) if logps else bound for logps in found]
    return Scored(logits, tuple(i for i, logps in enumerate(found) if not logps))
