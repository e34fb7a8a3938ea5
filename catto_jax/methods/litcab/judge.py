"""A hosted model extracts an answer's claims, and judges them."""

from collections.abc import Sequence

from catto_jax.inference.judge import Judge
from catto_jax.inference.language_model import HostedModel
from catto_jax.inference.settings import HostedSettings
from catto_jax.methods.litcab.settings import ClaimsSettings
from catto_jax.predictions.claims import Claim, LongAnswer, without_numbering
from catto_jax.predictions.thoughts import without_thoughts
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

_EXTRACT = (
    "Split the text into single factual claims, one a line. Write each line as: the claim, then "
    "' | ', then the exact words of the text that make it. Write nothing else.\n\nText: {text}"
)
_JUDGE = "{evidence}Claim: {claim}\nIs the claim true? Answer Yes or No."


def extract(answers: Sequence[LongAnswer], settings: ClaimsSettings, store: Store) -> None:
    """Fills in the claims. An answer whose request is refused keeps none."""
    asked = [_EXTRACT.format(text=without_thoughts(answer.text or "")) for answer in answers]
    replies = _judge(settings).ask(asked, store, may_fail=False) if asked else []
    for answer, reply in zip(answers, replies, strict=True):
        lines = reply.splitlines() if isinstance(reply, str) else []
        parts = (without_numbering(line).partition("|") for line in lines)
        claims = [Claim(text.strip(), quote.strip()) for text, _, quote in parts]
        answer.claims = [claim for claim in claims if claim.text and not claim.text.endswith(":")]


def judge(answers: Sequence[LongAnswer], settings: ClaimsSettings, store: Store) -> None:
    """Fills in the missing verdicts. A failure, or a reply that cannot be read, leaves one."""
    waiting = [(a, claim) for a in answers for claim in a.claims or () if claim.correct is None]
    asked = [
        _JUDGE.format(evidence=a.evidence and f"Evidence: {a.evidence}\n\n", claim=claim.text)
        for a, claim in waiting
    ]
    verdicts = _judge(settings).yes_or_no(asked, store) if asked else []
    for (_, claim), verdict in zip(waiting, verdicts, strict=True):
        if isinstance(verdict, str):
            claim.ungraded = verdict
        else:
            claim.correct = verdict


def _judge(settings: ClaimsSettings) -> Judge:
    if not settings.judge_model:
        raise UserError("`base_url` needs `judge_model`, the name of a model that it serves.")
    model = HostedModel(settings.judge_model, settings.part(HostedSettings))
    return Judge(model, settings.judge_temperature)
