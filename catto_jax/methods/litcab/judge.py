"""A hosted model extracts an answer's claims, and judges them."""

import re
from collections.abc import Sequence

from catto_jax.inference.hosted import send_all
from catto_jax.inference.hosted_endpoint import Refusal, Reply
from catto_jax.inference.journal import Journal
from catto_jax.options import ClaimsOptions
from catto_jax.predictions.claims import Claim, LongAnswer, without_numbering
from catto_jax.predictions.thoughts import without_thoughts
from catto_jax.runtime.errors import UserError

_EXTRACT = (
    "Split the text into single factual claims, one a line. Write each line as: the claim, then "
    "' | ', then the exact words of the text that make it. Write nothing else.\n\nText: {text}"
)
_JUDGE = "{evidence}Claim: {claim}\nIs the claim true? Answer Yes or No."


def extract(answers: Sequence[LongAnswer], options: ClaimsOptions, journal: Journal) -> None:
    """Fills in the claims. An answer whose request is refused keeps none."""
    asked = [_EXTRACT.format(text=without_thoughts(answer.text or "")) for answer in answers]
    for answer, reply in zip(answers, _ask(asked, options, journal), strict=True):
        parts = (without_numbering(line).partition("|") for line in reply.splitlines())
        claims = [Claim(text.strip(), quote.strip()) for text, _, quote in parts]
        answer.claims = [claim for claim in claims if claim.text and not claim.text.endswith(":")]


def judge(answers: Sequence[LongAnswer], options: ClaimsOptions, journal: Journal) -> None:
    """Fills in the missing verdicts. A reply that is neither Yes nor No leaves one missing."""
    waiting = [(a, claim) for a in answers for claim in a.claims or () if claim.correct is None]
    asked = [
        _JUDGE.format(evidence=a.evidence and f"Evidence: {a.evidence}\n\n", claim=claim.text)
        for a, claim in waiting
    ]
    for (_, claim), reply in zip(waiting, _ask(asked, options, journal), strict=True):
        if verdict := re.match(r"(?i)\W*(?:(yes|true)|no|false)\b", reply):
            claim.correct = bool(verdict[1])


def _ask(texts: Sequence[str], options: ClaimsOptions, journal: Journal) -> list[str]:
    if not texts:
        return []
    if not options.judge_model:
        raise UserError("--base_url needs --judge_model, the name of a model that it serves.")
    body = {"model": options.judge_model, "temperature": options.judge_temperature}
    requests = [body | {"messages": [{"role": "user", "content": text}]} for text in texts]
    replies = send_all(requests, _text, options, journal)
    return ["" if isinstance(reply, Refusal) else without_thoughts(reply) for reply in replies]


def _text(reply: Reply) -> str | Refusal:
    try:
        return str(reply.body["choices"][0]["message"]["content"] or "")
    except (LookupError, TypeError):
        return Refusal("the reply holds no message")
