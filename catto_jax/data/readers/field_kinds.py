"""What a field's name says of its content: a passage, other text, a label or the answer's side."""

import functools
import re
from typing import Literal

# In the order in which they are shown. `input` follows the request, and the others precede it.
PASSAGES = (
    *("instruction", "background", "context", "contexts", "passage", "passages", "article"),
    *("story", "paragraph", "paragraphs", "document", "documents", "dialogue", "premise", "input"),
)
# A name with one of these words holds an answer, a reply or the reasons for one ...
_ANSWER_WORDS = {
    *("answer", "choice", "option", "ending", "distractor", "gold", "truth", "aliases"),
    *("reply", "replies", "response", "output", "completion", "prediction", "pred", "generation"),
    *("chosen", "rejected", "solution", "explanation", "rationale", "reasoning", "reason"),
    *("thought", "thinking", "cot", "justification", "critique", "verdict", "judgment"),
}
# ... unless it also has one of these, as `gold_passage` and `answer_context` do ...
_PROMPT_WORDS = {*PASSAGES, "question", "prompt"}
# ... or says that it is one to be asked about, as `student_answer` and `program_output` do.
_OTHERS = {"student", "user", "customer", "candidate", "proposed", "program", "tool", "console"}
_NOT_FOR_THE_MODEL = {
    *("support", "target", "targets", "samples", "greedy", "tokens", "proof", "expected", "exp"),
    *("correct", "meta", "metadata", "made_by", "skipped"),
    # Of When2Call, ProtoQA, OpenBookQA, QASC, FactualityPrompts, HotpotQA, PopQA and MedQA.
    *("target_tool", "orig_tools", "orig_question", "normalized", "fact1", "fact2", "combinedfact"),
    *("formatted_question", "evidence_info", "supporting_facts", "obj", "metamap_phrases"),
    *("labelling_prompt", "generation_prompt", "text_prompt"),  # How a set of pairs was made.
}
# A name that ends in one of these holds a label.
_LABEL_WORDS = {
    *("id", "uuid", "url", "link", "path", "file", "filename", "date", "time", "timestamp", "at"),
    *("subject", "category", "categories", "subcategory", "topic", "domain", "field", "subfield"),
    *("type", "label", "tag", "task", "skill", "level", "title", "name", "author", "model"),
    *("source", "src", "dataset", "split", "subset", "license", "concept"),
}
# A name that ends in one of these holds text, however short.
_TEXT_WORDS = {"sentence", "hypothesis", "statement", "claim", "hint", "evidence", "word", "phrase"}
_TEXT_WORDS |= {"expression", "equation", "passage"}


@functools.lru_cache(maxsize=4096)
def kind_of(name: str) -> Literal["answer", "label", "text", "unknown"]:
    words = _words(name)
    if name in _NOT_FOR_THE_MODEL:
        return "answer"
    if not _ANSWER_WORDS.isdisjoint(words) and _PROMPT_WORDS.isdisjoint(words):
        return "text" if words[0] in _OTHERS and words[-1] in _ANSWER_WORDS else "answer"
    if not _LABEL_WORDS.isdisjoint(words[-1:]):
        return "label"
    return "unknown" if _TEXT_WORDS.isdisjoint(words[-1:]) else "text"


def may_tell_the_answer(name: str) -> bool:
    """Of a field within a passage, such as MS MARCO's `is_selected`."""
    return kind_of(name) == "answer" or name.startswith(("is_", "has_", "label"))


def _words(name: str) -> list[str]:
    """In the singular, and without what counts: `model_a` and `models2` give `model`."""
    known = _ANSWER_WORDS | _LABEL_WORDS | _TEXT_WORDS
    return [w if w in known else w.removesuffix("s") for w in re.findall("[a-z]{2,}", name)]
