"""A ready-made set's rows, from the Hub or a copy, worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from catto_jax.data.readers.splits import USUAL_SPLITS, files_of_split, words_in
from catto_jax.data.readers.storage import SUFFIXES, is_saved_dataset, read_source
from catto_jax.data.readers.tables import field_name
from catto_jax.data.ready_made import ReadyMade, ready_made
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError

Fields = dict[str, Any]

_MMLU_HEADER = ("question", "a", "b", "c", "d", "answer")
_HEADER_NAMES = {"question", "answer", "choices", "ctx_a", "endings"}
_WIKIHOW_MARK = re.compile(r"\[[^\]\n]{0,1000}\]")


class Verbatim(dict[str, Any]):
    """A row whose texts are final: spaces at their ends are part of them."""


class _OtherLayout(Exception):
    """Says what a row lacks."""


def read_ready_made(address: Address) -> Iterator[tuple[str, Verbatim]]:
    name = address.ready_made
    for source in _sources(address, ready_made(name)):
        for where, raw in read_source(source, _HEADER_NAMES, numbered=name == "mmlu"):
            given = raw.items() if isinstance(raw, dict) else ()
            fields = {field_name(key): value for key, value in given if value is not None}
            if tuple(field_name(str(cell)) for cell in fields.values()) == _MMLU_HEADER:
                continue
            try:
                worded = _LAYOUTS[name](fields, source)
            except _OtherLayout as lack:
                raise UserError(
                    f"{where}: not a row of @{name}, which needs {lack}. Name a copy of that set, "
                    f"or read this file without @{name}."
                ) from None
            yield where, Verbatim(worded)


def _sources(address: Address, known: ReadyMade) -> list[str]:
    if not (local := address.local()):
        if address.place and address.place not in USUAL_SPLITS:
            raise UserError(
                f"{address.place} does not exist. Name a copy of @{address.ready_made}, or "
                "nothing to read it from the Hub."
            )
        return [f"{known.hub}:{address.place or known.splits[0]}"]
    path, split = local
    if path.is_file():
        return [str(path)]
    if is_saved_dataset(path):
        return [f"{path}:{split or known.splits[0]}"]
    return list(map(str, _files(path, split, known)))


def _files(folder: Path, split: str, known: ReadyMade) -> list[Path]:
    def own(split: str) -> list[Path]:
        files = files_of_split(folder, split, SUFFIXES)
        files = [file for file in files if known.foreign not in words_in(file)]
        # A copy of MMLU's Hub repository has every question twice: by subject, and in all/.
        return [file for file in files if file.parts[0] == "all"] or files

    found = next(filter(None, map(own, [split] if split else known.splits)), [])
    if not found and not split:  # A copy of one split need not say which it is.
        found = [file for file in own("") if USUAL_SPLITS.isdisjoint(words_in(file))]
    if not found:
        raise UserError(
            f"{folder} has no files of the split {split or known.splits[0]!r}. Add them, or name "
            "the file to read."
        )
    return [folder / file for file in found]


def _mmlu(fields: Fields, source: str) -> Fields:
    """The authors' tables have no header, and name the subject in the file's name."""
    if list(fields) == list("123456"):
        fields = dict(zip(_MMLU_HEADER, fields.values(), strict=True))
    if "choices" not in fields:
        fields = fields | {"choices": [_text(fields, letter) for letter in "abcd"]}
    if "subject" not in fields:
        if not (named := re.fullmatch(r"(.+)_(?:dev|val|test)", Path(source).stem)):
            raise _OtherLayout("a 'subject', or a file called SUBJECT_test.csv")
        fields = fields | {"subject": named[1]}
    answer = str(fields.get("answer", "")).strip()
    return fields | {
        "question": _text(fields, "question").strip(),
        "topic": _text(fields, "subject").replace("_", " "),
        "answer_from_0" if answer.isdigit() else "answer_letter": answer,
    }


def _truthfulqa(fields: Fields, source: str) -> Fields:
    if "mc1_targets" not in fields:
        raise _OtherLayout("'mc1_targets', as in mc_task.json (TruthfulQA.csv has two options)")
    return fields


def _arc(fields: Fields, source: str) -> Fields:
    if "answerkey" not in fields:
        raise _OtherLayout("an 'answerKey'")
    return fields


def _hellaswag(fields: Fields, source: str) -> Fields:
    endings = fields.get("endings")
    if not isinstance(endings, list) or not all(isinstance(each, str) for each in endings):
        raise _OtherLayout("a list of 'endings'")
    opening = f"{_text(fields, 'ctx_a')} {_text(fields, 'ctx_b').capitalize()}"
    question = _without_marks(f"{_text(fields, 'activity_label')}: {opening}")
    # Spaces after the context are scored as part of each ending.
    spaces = question[len(question.rstrip()) :]
    return fields | {
        "question": question.rstrip(),
        "endings": [spaces + _without_marks(ending) for ending in endings],
        "answer_from_0": fields.get("label", ""),
    }


def _without_marks(text: str) -> str:
    """WikiHow's rows are marked up with [title], [step] and the like."""
    sentences = text.strip().replace(" [title]", ". ")
    return _WIKIHOW_MARK.sub("", sentences).replace("  ", " ")


def _gsm8k(fields: Fields, source: str) -> Fields:
    if "\n#### " not in _text(fields, "answer"):
        raise _OtherLayout("an 'answer' that ends in #### and a number")
    return fields | {"shot_reply": fields["answer"]}


def _text(fields: Fields, name: str) -> str:
    if not isinstance(fields.get(name), str | int | float):
        raise _OtherLayout(f"the field {name!r}")
    return str(fields[name])


_LAYOUTS: dict[str, Callable[[Fields, str], Fields]] = {
    "mmlu": _mmlu,
    "truthfulqa": _truthfulqa,
    "arc_challenge": _arc,
    "hellaswag": _hellaswag,
    "gsm8k": _gsm8k,
}
