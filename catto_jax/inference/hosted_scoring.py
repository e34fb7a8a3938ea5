"""The probabilities of a question's replies, from the top tokens that an endpoint lists."""

import math
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import Question, Scored
from catto_jax.inference.hosted import Json, Refusal, prompt_fields, send_all
from catto_jax.inference.journal import Journal
from catto_jax.options import ScoreOptions

TopTokens = list[tuple[str, float]]

_UNLIKELY = -9999  # OpenAI's stand-in for a value that it does not give.
_ROUNDING = 1e-4  # By which the listed probabilities may overstate their sum.


def score_replies(
    questions: Sequence[Question], options: ScoreOptions, journal: Journal
) -> list[Scored]:
    requests = [_request(question, options) for question in questions]
    results = send_all(requests, _top_tokens, options, journal)
    return [
        Scored(skipped=top.reason) if isinstance(top, Refusal) else _scored(question.replies, top)
        for question, top in zip(questions, results, strict=True)
    ]


def _request(question: Question, options: ScoreOptions) -> Json:
    # Some servers list probabilities after the temperature, so it has to be 1.
    body = {"model": options.model, "max_tokens": 1, "temperature": 1}
    if "prompt" in (asked := prompt_fields(question.prompt)):
        return body | asked | {"logprobs": options.top_logprobs}
    return body | asked | {"logprobs": True, "top_logprobs": options.top_logprobs}


def _top_tokens(reply: Json) -> TopTokens | Refusal:
    """From the chat API's form, which llama.cpp also gives for completions, or from theirs."""
    try:
        choice = reply["choices"][0]
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("content"):
            listed = [(t["token"], t["logprob"]) for t in logprobs["content"][0]["top_logprobs"]]
        elif logprobs.get("top_logprobs"):
            listed = list(logprobs["top_logprobs"][0].items())
        elif not (choice.get("text") or (choice.get("message") or {}).get("content")):
            return Refusal("the model wrote no token, so none is listed")
        else:
            listed = []
        # JSON has no -inf, and servers write null for it.
        top = [(str(token), min(float(logp), 0.0)) for token, logp in listed if logp is not None]
    except (AttributeError, LookupError, TypeError, ValueError):
        top = []
    if top := [(token, logp) for token, logp in top if logp > _UNLIKELY]:
        return top
    return Refusal("the reply lists no top log-probabilities, which the model must support")


def _scored(replies: Sequence[str], top: TopTokens) -> Scored:
    """Spellings that differ in spaces add up. An unlisted reply gets its upper bound."""
    # "yes" is Yes, but "a" is the article.
    words = [(word.capitalize() if len(word := t.strip()) > 1 else word, logp) for t, logp in top]
    found = [[logp for word, logp in words if word == reply] for reply in replies]
    if not any(found):
        return Scored(skipped=f"no option is among the top {len(top)} tokens")
    unlisted = max(1 - math.fsum(math.exp(logp) for _, logp in top), 0) + _ROUNDING
    bound = min(math.log(unlisted), *(logp for _, logp in top))
    logits = [float(np.logaddexp.reduce(logps)) if logps else bound for logps in found]
    return Scored(logits, tuple(i for i, logps in enumerate(found) if not logps))
