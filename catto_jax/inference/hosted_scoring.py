"""The probabilities of a question's replies, from the top tokens that an endpoint lists."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import Question, Scored
from catto_jax.data.thought_tags import OPENING_TAG
from catto_jax.inference.hosted import prompt_fields, send_all
from catto_jax.inference.hosted_endpoint import Json, Refusal, Reply
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import HostedModel

TopTokens = list[tuple[str, float]]

_UNLIKELY = -9999  # OpenAI's stand-in for a value that it does not give.
_ROUNDING = 1e-4  # By which the listed probabilities may overstate their sum.
_LEAST_SHARE = 0.05  # Of the first token's probability that the options hold, without a warning.
_THINKS = (
    "the model begins with a thought, so its first token is no answer. Turn thinking off on the "
    "server, or use `catto generate`"
)

_log = logging.getLogger(__name__)


def score_replies(
    model: HostedModel, questions: Sequence[Question], journal: Journal, top_logprobs: int
) -> list[Scored]:
    requests = [_request(model.name, question, top_logprobs) for question in questions]
    results = send_all(requests, _top_tokens, model.options, journal)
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


def _request(model: str, question: Question, top_logprobs: int) -> Json:
    # Some servers list probabilities after the temperature, so it has to be 1.
    body = {"model": model, "max_tokens": 1, "temperature": 1}
    if "prompt" in (asked := prompt_fields(question.prompt)):
        return body | asked | {"logprobs": top_logprobs}
    return body | asked | {"logprobs": True, "top_logprobs": top_logprobs}


def _top_tokens(reply: Reply) -> TopTokens | Refusal:
    """From the chat API's form, which llama.cpp also gives for completions, or from theirs."""
    try:
        choice = reply.body["choices"][0]
        message = choice.get("message") or {}
        if message.get("reasoning_content") or message.get("reasoning"):
            return Refusal(_THINKS)
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("content"):
            listed = [(t["token"], t["logprob"]) for t in logprobs["content"][0]["top_logprobs"]]
        elif logprobs.get("top_logprobs"):
            listed = list(logprobs["top_logprobs"][0].items())
        elif not (choice.get("text") or message.get("content")):
            return Refusal("the model wrote no token, as when it first thinks, so none is listed")
        else:
            listed = []
        # JSON has no -inf, and servers write null for it.
        top = [(str(token), min(float(logp), 0.0)) for token, logp in listed if logp is not None]
    except (AttributeError, LookupError, TypeError, ValueError):
        top = []
    if top := [(token, logp) for token, logp in top if logp > _UNLIKELY]:
        return top
    return reply.lacks_logprobs("top log-probabilities")


def _scored(replies: Sequence[str], top: TopTokens) -> Scored:
    """Spellings that differ in spaces add up. An unlisted reply gets its upper bound."""
    likeliest = max(top, key=lambda listed: listed[1])[0].strip()
    if OPENING_TAG.match(likeliest) or likeliest == "<|channel|>":
        return Scored(skipped=_THINKS)
    # "yes" is Yes, but "a" is the article.
    words = [(word.capitalize() if len(word := t.strip()) > 1 else word, logp) for t, logp in top]
    found = [[logp for word, logp in words if word == reply] for reply in replies]
    if not any(found):
        return Scored(skipped=f"no option is among the top {len(top)} tokens")
    unlisted = max(1 - math.fsum(math.exp(logp) for _, logp in top), 0) + _ROUNDING
    bound = min(math.log(unlisted), *(logp for _, logp in top))
    logits = [float(np.logaddexp.reduce(logps)) if logps else bound for logps in found]
    return Scored(logits, tuple(i for i, logps in enumerate(found) if not logps))
