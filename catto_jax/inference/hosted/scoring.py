"""The probabilities of a question's replies, from the top tokens that an endpoint lists first.

vLLM and SGLang key their lists by a token's text. Two tokens may have one text, as `▁A` and `A`
do, and then the rarer overwrites the likelier. Shorter lists show what was overwritten.
"""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from catto_jax.data.records import Prompt, Question, Scored
from catto_jax.data.thought_tags import OPENING_TAG
from catto_jax.inference.hosted.protocol import Json, Refusal, Reply, prompt_fields
from catto_jax.inference.hosted.sending import send_all
from catto_jax.inference.hosted.tokens import SPACES
from catto_jax.inference.language_model import HostedModel
from catto_jax.store import Store

TopTokens = list[tuple[str, float]]

_THINKS = (
    "the model begins with a thought, so its first token is no answer. Turn thinking off on the "
    "server, or use `catto generate`"
)
_ROUNDING = 1e-4  # By which listed values may be off.
_UNLIKELY = -9999  # OpenAI's stand-in for a value that it does not give.
_OVERWRITTEN = Refusal(
    "the server lists two tokens under one text, and so loses the likelier. Upgrade it, or ask "
    "through the chat API"
)
_LEAST_SHARE = 0.05  # Of the first token's probability that the options hold, without a warning.

_log = logging.getLogger(__name__)


class Listing(NamedTuple):
    top: TopTokens  # In the server's order.
    is_keyed: bool
    sampled: TopTokens  # The token that was written, if the server gives its value apart.


def request(model: str, prompt: Prompt, count: int, temperature: float = 1) -> Json:
    """Some servers list probabilities after the temperature, unless it is 1 or 0."""
    body = {"model": model, "max_tokens": 1, "temperature": temperature}
    if "prompt" in (asked := prompt_fields(prompt)):
        return body | asked | {"logprobs": count}
    return body | asked | {"logprobs": True, "top_logprobs": count}


def listings(
    model: HostedModel, requests: Sequence[Json], store: Store, may_fail: bool = False
) -> list[Listing | Refusal]:
    results = send_all(model, requests, _listing, store, version=2, may_fail=may_fail)
    return [each if isinstance(each, Refusal) else Listing(*each) for each in results]


def score_replies(
    model: HostedModel, questions: Sequence[Question], store: Store, top_logprobs: int
) -> list[Scored]:
    results = _top_tokens(model, questions, store, top_logprobs)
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
        return Scored(skipped=_THINKS)
    found = [[logp for token, logp in top if _word(token) == reply] for reply in replies]
    if not any(found):
        return Scored(skipped=f"no option is among the top {len(top)} tokens")
    unlisted = max(1 - math.fsum(math.exp(logp) for _, logp in top), 0) + _ROUNDING
    bound = min(math.log(unlisted), *(logp for _, logp in top))
    logits = [float(np.logaddexp.reduce(logps)) if logps else bound for logps in found]
    return Scored(logits, tuple(i for i, logps in enumerate(found) if not logps))


def _top_tokens(
    model: HostedModel, questions: Sequence[Question], store: Store, count: int
) -> list[TopTokens | Refusal]:
    """For each question. Only its replies' overwritten tokens are looked for."""
    prompts = [question.prompt for question in questions]
    found = listings(model, [request(model.name, each, count) for each in prompts], store)
    results = [each if isinstance(each, Refusal) else each.top for each in found]
    waiting = {
        i: each
        for i, each in enumerate(found)
        if isinstance(each, Listing) and _may_hide_tokens(each, count)
    }
    ranked: dict[int, TopTokens] = {i: [] for i in waiting}
    for length in range(1, count + 1):
        if not waiting:
            break
        # Greedy, since vLLM adds the token that it writes to the list.
        requests = [request(model.name, prompts[i], length, temperature=0) for i in waiting]
        for i, short in zip([*waiting], listings(model, requests, store), strict=True):
            if isinstance(short, Refusal):
                results[i] = short
            elif len(short.top) > length:  # The server lists as many as it likes.
                results[i] = _from_one_list(waiting[i])
            else:
                ranked[i].append(_last_ranked(dict(short.top), dict(ranked[i])))
                whole, seen = waiting[i], dict(ranked[i])
                results[i] = ranked[i] + [token for token in whole.top if token[0] not in seen]
                wanted = (
                    x for x in whole.top + whole.sampled if _word(x[0]) in questions[i].replies
                )
                if not all(_is_among(ranked[i], *token) for token in wanted):
                    continue
            del waiting[i]
    return results


def _may_hide_tokens(listing: Listing, count: int) -> bool:
    logps = [logp for _, logp in listing.top]
    has_extra = logps[0] < logps[-1]  # vLLM puts the written token first, even an unlikely one.
    is_short = len(logps) < count + has_extra
    return listing.is_keyed and is_short and math.fsum(map(math.exp, logps)) < 1 - _ROUNDING


def _is_among(tokens: TopTokens, text: str, logp: float) -> bool:
    return any(text == other and abs(logp - value) <= _ROUNDING for other, value in tokens)


def _last_ranked(listed: dict[str, float], shorter: dict[str, float]) -> tuple[str, float]:
    """The token that one more place adds to a list: a new text, or a new value of an old one."""
    least = min(listed.values())
    texts = [t for t in listed if t not in shorter] or [t for t in listed if listed[t] == least]
    text = max(texts, key=lambda each: shorter.get(each, 0) - listed[each])
    return text, listed[text]


def _from_one_list(listing: Listing) -> TopTokens | Refusal:
    """An overwritten token keeps its place in the order. Only the written one can be restored."""
    listed, written = dict(listing.top), dict(listing.sampled)
    others = [logp for text, logp in listing.top if text not in written]
    if written and any(a < b for a, b in itertools.pairwise(others)):
        return _OVERWRITTEN
    lost = [
        (text, logp) for text, logp in written.items() if logp > listed.get(text, 0) + _ROUNDING
    ]
    return lost + listing.top


def _listing(reply: Reply) -> Listing | Refusal:
    """From the chat API's form, which llama.cpp also gives for completions, or from theirs."""
    listing = None
    try:
        choice = reply.body["choices"][0]
        message = choice.get("message") or {}
        if message.get("reasoning_content") or message.get("reasoning"):
            return Refusal(_THINKS)
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("content"):
            listed = [(t["token"], t["logprob"]) for t in logprobs["content"][0]["top_logprobs"]]
            is_sglang = "matched_stop" in choice  # It makes this form from the keyed one.
            listing = Listing(_known(listed), is_sglang, [])
        elif logprobs.get("top_logprobs"):
            written = (logprobs.get(name) or () for name in ("tokens", "token_logprobs"))
            sampled = _known([*zip(*written, strict=False)][:1])
            listing = Listing(_known(logprobs["top_logprobs"][0].items()), True, sampled)
        elif not (choice.get("text") or message.get("content")):
            return Refusal("the model wrote no token, as when it first thinks, so none is listed")
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    return listing if listing and listing.top else reply.lacks_logprobs("top log-probabilities")


def _known(listed: Sequence[tuple[str, float | None]]) -> TopTokens:
    """JSON has no -inf, and servers write null for it."""
    values = ((str(text), min(float(logp), 0.0)) for text, logp in listed if logp is not None)
    return [(text, logp) for text, logp in values if logp > _UNLIKELY]
