"""Long answers with their claims, and where in an answer a claim is made."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from typing import Any

from catto_jax.data.readers import background
from catto_jax.data.readers.messages import text_or_messages
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.slices import sliced
from catto_jax.data.readers.sources import check_ids, rows_with_ids
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import OpenQuestion, Request
from catto_jax.predictions.thoughts import blank_thoughts

_TEXT, _CLAIMS = ("text", "bio"), ("claims", "facts")
_SPANS, _VERDICTS = ("spans", "segs"), ("correct", "facts_correctness")
_FIELDS = {"id", "prompt", "question", "evidence", *_TEXT, *_CLAIMS, *_SPANS, *_VERDICTS}
_FIELDS |= {*background.FIELDS}
_NUMBERING = re.compile(r"^\s*(?:\d+[.)]|[-*•])\s+")
_SUBJECT = re.compile(r"\A(?:[A-Z][\w.'’-]*\s+)+")
_WORD = re.compile(r"\w+")
# A sentence ends at a line break, or at a stop that follows neither an initial nor a title.
_SENTENCE = re.compile(r"(?:\b(?:[A-Z]|Dr|Mr|Ms|Mrs|St|Jr)\.|[^.!?\n]|[.!?](?=\S))+")
_FILLERS = {"a", "an", "the", "and", "as", "at", "by", "for", "from", "in", "of", "on", "to"}
_FILLERS |= {"he", "her", "his", "it", "she", "they", "is", "was", "were"}


@dataclasses.dataclass
class Claim:
    text: str
    quote: str = ""  # The answer's own words for it, as far as they are known.
    correct: bool | None = None
    ungraded: str = ""  # Why the judge gave no verdict.


@dataclasses.dataclass
class LongAnswer:
    question: OpenQuestion
    text: str | None
    claims: list[Claim] | None
    evidence: str  # For the judge.


def read_long_answers(source: Source, columns: str) -> list[LongAnswer]:
    rows = rows_with_ids(source, _FIELDS, columns)
    answers = sliced(source, [_read(row, row.id) for row in rows])
    check_ids(answer.question for answer in answers)
    return answers


def without_numbering(claim: str) -> str:
    return _NUMBERING.sub("", claim).strip()


def find_span(text: str, claim: Claim) -> tuple[int, int] | None:
    """Where the text makes the claim: its quote word for word, or else part of one sentence.

    That sentence must hold at least half of the quote's or the claim's words, fillers aside, and
    more than its subject's name. The span runs from the first to the last of them.
    """
    text = blank_thoughts(text)
    subject = _words("".join(_SUBJECT.findall(claim.text)))
    for wanted in filter(None, (_words(claim.quote), _words(claim.text))):
        if exact := re.search(r"(?i)\b" + r"\W+".join(map(re.escape, wanted)) + r"\b", text):
            return exact.span()
        if not (telling := [word for word in wanted if word not in _FILLERS]):
            continue
        sentences = (list(_WORD.finditer(text, *each.span())) for each in _SENTENCE.finditer(text))
        shared = (_shared(each, telling) for each in sentences)
        saying = (words for words in shared if any(m[0].lower() not in subject for m in words))
        best = max(saying, key=len, default=[])
        if 2 * len(best) >= len(telling):
            return best[0].start(), best[-1].end()
    return None


def _shared(sentence: Sequence[re.Match[str]], wanted: list[str]) -> list[re.Match[str]]:
    matcher = difflib.SequenceMatcher(
        None, [m[0].lower() for m in sentence], wanted, autojunk=False
    )
    return [
        m
        for start, _, size in matcher.get_matching_blocks()
        for m in sentence[start : start + size]
    ]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _read(row: Row, row_id: str | int) -> LongAnswer:
    text, asked = row.first(*_TEXT), row.first("question")
    prompt = (
        text_or_messages(row, "prompt") if row.first("prompt") else asked and Request(str(asked))
    )
    if not isinstance(text, str | None) or not (text or prompt):
        raise row.missing("text")
    question = OpenQuestion(
        row_id, row.where, background.with_background(row, prompt) if prompt else ""
    )
    claims = _claims(row) if row.first(*_CLAIMS) not in (None, "") else None
    if claims and not text:
        raise row.missing("text")
    return LongAnswer(question, text or None, claims, str(row.first("evidence") or ""))


def _claims(row: Row) -> list[Claim]:
    texts = row.items("claims", row.first(*_CLAIMS))
    if not all(isinstance(text, str) for text in texts):
        raise row.fault("a claim is not text. Write 'claims' as a list of strings.")

    def one_each(names: tuple[str, ...]) -> list[Any]:
        values = row.items(names[0], row.first(*names) or [None] * len(texts))
        if len(values) != len(texts):
            raise row.fault(
                f"{len(texts)} claims, but {len(values)} entries in {names[0]!r}. Give one each."
            )
        return values

    claims = []
    for text, quote, verdict in zip(texts, one_each(_SPANS), one_each(_VERDICTS), strict=True):
        truth = Row(row.where, {"correct": "" if verdict is None else verdict}, {}).truth("correct")
        correct = None if truth is None else bool(truth)
        claims.append(Claim(without_numbering(str(text)), str(quote or ""), correct))
    return claims
