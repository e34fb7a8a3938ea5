"""Long answers, claim by claim: extract, map to a span, take its confidence, judge."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from catto_jax.data.records import Sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.judge import Judge
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import respond
from catto_jax.inference.settings import HostedSettings
from catto_jax.methods import output
from catto_jax.methods.litcab.settings import ClaimsSettings
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.claims import (
    Claim,
    LongAnswer,
    find_span,
    read_long_answers,
    without_numbering,
)
from catto_jax.predictions.returned import Line, Lines
from catto_jax.predictions.thoughts import without_thoughts
from catto_jax.reports import sections
from catto_jax.reports.summary import Summary, figures, summarize, with_auroc
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.store import Store

_EXTRACT = (
    "Split the text into single factual claims, one a line. Write each line as: the claim, then "
    "' | ', then the exact words of the text that make it. Write nothing else.\n\nText: {text}"
)
_JUDGE = "{evidence}Claim: {claim}\nIs the claim true? Answer Yes or No."
_SHOWN = 500  # Answers in the report.
_VERDICTS = {True: "true", False: "false", None: "not judged"}

_log = logging.getLogger(__name__)


@takes(ClaimsSettings)
def claims(settings: ClaimsSettings) -> Lines:
    """The model's confidence in each claim of some long answers.

    It takes values as `score` does. With `output_dir` the claims and a report are written there.

    Returns:
        A dict for each claim, which `evaluate` takes.
    """
    answers = read_long_answers(settings.data, settings.columns)
    unsplit = [answer for answer in answers if answer.claims is None]
    if unsplit and not settings.base_url:
        raise UserError(
            f"{unsplit[0].question.where}: no 'claims'. List them, or name an endpoint that "
            "extracts them with `base_url` and `judge_model`."
        )
    model = local_model(settings)
    rescorer = Rescorer(model, settings.litcab)
    with output.output_folder(settings.output_dir, "claims") as folder:
        store = Store(folder) / "replies"
        unwritten = [answer for answer in answers if answer.text is None]
        _write_answers(model, unwritten, settings.max_new_tokens, store)
        written = [answer for answer in answers if answer.text]
        if settings.base_url:
            extract_claims([answer for answer in unsplit if answer.text], settings, store)
            judge_claims(written, settings, store)
        texts = [str(answer.text).strip() for answer in written]
        scored = rescorer.texts([answer.question for answer in written], [[x] for x in texts])
        samples = [each[0] if each else None for each in scored]
        found = [list(_lines(*each)) for each in zip(written, samples, strict=True)]

        lines = [*itertools.chain(*found)]
        counts = {
            "answers": len(answers),
            "claims": len(lines),
            "answers_without_claims": len(answers) - sum(map(bool, found)),
            "without_span": sum("skipped" in line for line in lines),
            "not_judged": sum("correct" not in line for line in lines),
        }
        if reasons := [line["ungraded"] for line in lines if "ungraded" in line]:
            _log.warning("%d claim(s) could not be judged (first: %s).", len(reasons), reasons[0])
        summary = {}
        if judged := [line for line in lines if "correct" in line and "skipped" not in line]:
            outcomes = outcomes_of_answers(judged)
            summary = with_auroc(summarize(outcomes), outcomes)
        _log.info("%s", note := _describe(settings, counts))
        output.save(folder, {"claims.jsonl": lines})
        shown = _sections(str(settings.data), summary, texts, found)
        report = output.report(folder, settings, "Confidence, claim by claim", [note], shown)
    return Lines(lines, {"report": report, **counts, **figures(summary)})


def _write_answers(
    model: LanguageModel, answers: Sequence[LongAnswer], max_new_tokens: int, store: Store
) -> None:
    if not answers:
        return
    questions = [answer.question for answer in answers]
    found = respond(model, questions, {"": Decoding(max_new_tokens)}, store)
    for answer, responses in zip(answers, found, strict=True):
        if responses.skipped:
            _log.warning("%s was skipped: %s.", answer.question.where, responses.skipped)
        else:
            answer.text = responses.samples[""][0].text.strip()


def extract_claims(answers: Sequence[LongAnswer], settings: ClaimsSettings, store: Store) -> None:
    """Fills in the claims. An answer whose request is refused keeps none."""
    asked = [_EXTRACT.format(text=without_thoughts(answer.text or "")) for answer in answers]
    replies = _judge(settings).ask(asked, store, may_fail=False) if asked else []
    for answer, reply in zip(answers, replies, strict=True):
        lines = reply.splitlines() if isinstance(reply, str) else []
        parts = (without_numbering(line).partition("|") for line in lines)
        claims = [Claim(text.strip(), quote.strip()) for text, _, quote in parts]
        answer.claims = [claim for claim in claims if claim.text and not claim.text.endswith(":")]


def judge_claims(answers: Sequence[LongAnswer], settings: ClaimsSettings, store: Store) -> None:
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


def _lines(answer: LongAnswer, sample: Sample | None) -> Iterator[Line]:
    for number, claim in enumerate(answer.claims or ()):
        line: Line = {"id": f"{answer.question.id}/{number}", "claim": claim.text}
        line |= {} if claim.correct is None else {"correct": claim.correct}
        line |= {"ungraded": claim.ungraded} if claim.ungraded else {}
        if sample and (span := find_span(sample.text, claim)):
            confidence = sample.confidence(sample.spelling(*span))
            text, gap = sample.text[slice(*span)], len(sample.text) - len(sample.text.lstrip())
            yield line | {"confidence": confidence, "text": text, "span": [i - gap for i in span]}
        else:
            reason = "no span of the answer makes it" if sample else "the answer passes the context"
            yield line | {"confidence": None, "skipped": reason}


def _sections(
    name: str, summary: Summary, texts: Sequence[str], found: Sequence[list[Line]]
) -> Iterator[sections.Section]:
    if summary:
        yield sections.evaluation_section(name, {"claims": summary})
    note = f"Darker is surer. Up to {_SHOWN} answers are shown."
    yield "The answers", [note, *map(_shaded, texts[:_SHOWN], found)]


def _shaded(text: str, lines: Sequence[Line]) -> sections.Shaded:
    """Where spans overlap, the shortest gives the shade."""
    shades: list[float | None] = [None] * len(text)
    for line in sorted((x for x in lines if "span" in x), key=lambda x: -len(x["text"])):
        span = slice(*line["span"])
        shades[span] = [line["confidence"]] * len(shades[span])
    runs = itertools.groupby(zip(text, shades, strict=True), lambda each: each[1])
    return sections.Shaded(
        [("".join(letter for letter, _ in run), shade) for shade, run in runs],
        [(line["claim"], line["confidence"], _VERDICTS[line.get("correct")]) for line in lines],
    )


def _describe(settings: ClaimsSettings, counts: dict[str, int]) -> str:
    return (
        f"{counts['claims']:,} claims in {counts['answers']:,} answers, with the confidence of "
        f"{settings.model}{' and a LitCab layer' if settings.litcab else ''}. Left out of the "
        f"figures: {counts['without_span']:,} claim(s) with no span, and {counts['not_judged']:,} "
        f"with no verdict. {counts['answers_without_claims']:,} answer(s) have no claims."
    )
