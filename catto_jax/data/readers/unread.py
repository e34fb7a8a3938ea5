"""Stops at a row's text that the model would not be shown, unless it is known not to be for it."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from catto_jax.data.readers import background
from catto_jax.data.readers.rows import IGNORE, Row, parse_cell
from catto_jax.data.readers.tables import field_name

# A name with one of these words holds an answer, a reply or the reasons for one ...
_ANSWER_WORDS = {
    *("answer", "choice", "option", "ending", "distractor", "gold", "truth"),
    *("reply", "replies", "response", "output", "completion", "prediction", "pred", "generation"),
    *("chosen", "rejected", "solution", "explanation", "rationale", "reasoning", "reason"),
    *("thought", "thinking", "cot", "justification", "critique", "verdict", "judgment"),
}
# ... unless it also has one of these, as `gold_passage` and `answer_context` do.
_PROMPT_WORDS = {*background.FIELDS, "question", "prompt"}
_NOT_FOR_THE_MODEL = {
    *("support", "target", "targets", "samples", "greedy", "tokens", "proof", "expected", "exp"),
    *("meta", "metadata", "made_by", "skipped"),
    # Of When2Call, ProtoQA, OpenBookQA and FactualityPrompts.
    *("target_tool", "orig_tools", "orig_question", "normalized", "fact1", "evidence_info"),
}
# A name that ends in one of these holds a label, which may run to `_LONGEST_LABEL` words.
_LABEL_WORDS = {
    *("id", "uuid", "url", "link", "path", "file", "filename", "date", "time", "timestamp", "at"),
    *("subject", "category", "categories", "subcategory", "topic", "domain", "field", "subfield"),
    *("type", "label", "tag", "task", "skill", "level", "title", "name", "author", "model"),
    *("source", "src", "dataset", "split", "subset", "license"),
}
# A name that ends in one of these holds text, however short.
_TEXT_WORDS = {"sentence", "hypothesis", "statement", "claim", "hint", "evidence", "word", "phrase"}
_TEXT_WORDS |= {"expression", "equation", "passage"}
_LONGEST_LABEL, _LONGEST_OTHER = 15, 4  # Words.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Two make a word.


def refuse_unread(row: Row, prompt: object, read: Collection[str]) -> None:
    """`prompt` is all that the model is shown, and `read` the fields put to some other use."""
    if row.is_ready_made:
        return
    shown = ""
    for name, value in row.fields.items():
        if name in read or name in row.kept or _is_known(row, name):
            continue
        for path, text in _prose(row, name, value):
            shown = shown or "\n".join(background.texts_in(prompt))
            if not background.is_within(text, shown):
                raise row.fault(_remedy(row, path, text))


def _is_known(row: Row, name: str) -> bool:
    if name == "text":
        response = row.first("chosen", "completion", "output")  # Alpaca's `text` ends in it.
        is_rendering = isinstance(response, str) and response.strip() in str(row.fields[name])
        # Beside an `answer`, `correct` may be about that one.
        is_judged = "correct" in row.fields and "answer" not in row.fields
        return is_rendering or is_judged or row.first("samples", "confidence") is not None
    return name == "source" and "best_answer" in row.fields  # TruthfulQA's citations.


def _prose(row: Row, path: str, value: Any) -> Iterator[tuple[str, str]]:
    """The strings under a field that are more than labels, each after its path."""
    name = path.rpartition(".")[2]
    if path in row.renamed or _is_answer_side(name):
        return
    value = parse_cell(value) if row.in_table else value
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _prose(row, f"{path}.{field_name(str(key))}", part)
    elif isinstance(value, list):
        for number, part in enumerate(value):
            if f"{path}.{number}" not in row.renamed:
                yield from _prose(row, path, part)
    elif isinstance(value, str) and _is_prose(name, value):
        yield path, value


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    """In the singular, and without what counts: `Model_A` and `models2` give `model`."""
    words = re.findall("[a-z]{2,}", name)
    known = _ANSWER_WORDS | _LABEL_WORDS | _TEXT_WORDS
    return tuple(word if word in known else word.removesuffix("s") for word in words)


@functools.lru_cache(maxsize=4096)
def _is_answer_side(name: str) -> bool:
    words = set(_words(name))
    is_an_answer = bool(words & _ANSWER_WORDS) and not words & _PROMPT_WORDS
    return is_an_answer or name in _NOT_FOR_THE_MODEL


def _is_prose(name: str, text: str) -> bool:
    count = len(text.split()) + len(_UNSPACED_LETTER.findall(text)) // 2
    is_sentence = count > 2 and text.rstrip().endswith(tuple(".?!。？！"))
    if not _LABEL_WORDS.isdisjoint(_words(name)[-1:]):
        # In data for translation, the source is the sentence to translate.
        return count > _LONGEST_LABEL or (is_sentence and name in ("source", "src"))
    if not _TEXT_WORDS.isdisjoint(_words(name)[-1:]):
        return bool(count)
    return count > _LONGEST_OTHER or is_sentence or "\n" in text.strip()


def _remedy(row: Row, path: str, text: str) -> str:
    earlier = row.columns.get("context", ("context",) if "context" in row.fields else ())
    shown = "+".join([*(name for name in earlier if not path.startswith(f"{name}.")), path])
    return (
        f"the field {path!r} holds text that the model would not be shown ({text.strip()[:40]!r}). "
        f"To put it in the prompt, pass --columns 'context={shown}'; to leave it out, --columns "
        f"'{IGNORE}={path}'. Join several fields with +."
    )
