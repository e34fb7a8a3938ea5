"""Stops at text that the model would not be shown, unless it is known not to be for it."""

import collections
import re
from collections.abc import Collection, Iterator
from typing import Any

from catto_jax.data.readers import background
from catto_jax.data.readers.cells import field_name, parse_cell
from catto_jax.data.readers.field_kinds import kind_of
from catto_jax.data.readers.rows import IGNORE, Row

SURVEYED = 200  # The first rows, which show whether a few words are a label or content.
_FEWEST = 8  # Fewer rows may all have different labels.
_LONGEST_LABEL, _LONGEST_OTHER = 15, 4  # Words.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Two make a word.
_SENTENCE_ENDS = tuple(".?!。？！")
_ID = re.compile(r"[\d\s.,:/%+-]*|\S*[_/]\S*|(?=\D*\d)[\w.:#@~=-]+")  # Or a number or a date.
# These hold content unless they hold one bare word, as in "code": "en".
_CONTENT = {"text", "code", "program", "snippet", "table", "review", "headline", "tweet", "body"}
# These are content only where questions are about them.
_ASKED_ABOUT = {
    name: re.compile(rf"({before}this|following|above) {name}\b|\b{name} (below|above)", re.I)
    for name, before in {
        "response": "the|'s|",
        "reply": "the|'s|",
        "output": "",
        "title": "",
    }.items()
}


class Unread:
    """Notes each row's text that is in no prompt, and then refuses all such fields at once."""

    def __init__(self, survey: bool = True) -> None:
        self._rows_to_survey = SURVEYED if survey else 0
        self._prompts: dict[str, str] = {}  # Of the surveyed rows, by their places.
        self._unshown: dict[str, tuple[Row, str]] = {}  # For each field, its first such text.
        # Short texts, which may be labels: by field, and then by their row's place.
        self._doubtful: dict[str, dict[str, tuple[Row, str]]] = collections.defaultdict(dict)

    def note(self, row: Row, prompt: object, read: Collection[str]) -> None:
        """`prompt` is all that the model is shown, and `read` the fields put to some other use."""
        if row.is_ready_made:
            return
        shown = ""
        if is_surveyed := len(self._prompts) < self._rows_to_survey:
            self._prompts[row.where] = shown = "\n".join(background.texts_in(prompt))
        for name, value in row.fields.items():
            if name in read or name in row.kept or _is_known(row, name):
                continue
            for path, text, is_sure in _texts(row, name, value):
                if is_sure:
                    shown = shown or "\n".join(background.texts_in(prompt))
                    if not background.is_within(text, shown):
                        self._unshown.setdefault(_column(row, name, path), (row, text))
                elif is_surveyed and text.strip().lower() not in shown.lower():
                    by_row = self._doubtful[_column(row, name, path)]
                    _, earlier = by_row.get(row.where, (row, ""))
                    by_row[row.where] = row, f"{earlier}\n{text}"

    def refuse(self) -> None:
        for path, by_row in self._doubtful.items():
            if self._is_content(path, {text for _, text in by_row.values()}):
                self._unshown.setdefault(path, next(iter(by_row.values())))
        if self._unshown:
            row, text = next(iter(self._unshown.values()))
            raise row.fault(_remedy(row, [*self._unshown], text))

    def _is_content(self, path: str, texts: set[str]) -> bool:
        """Unlike a label, it differs in nearly every row."""
        prompts = self._prompts.values()
        differs = len(prompts) >= _FEWEST and len(texts) >= 0.8 * len(prompts)
        if path not in _ASKED_ABOUT:
            ids = sum(bool(_ID.fullmatch(text.split("\n")[1][:100])) for text in texts)
            return differs and ids < len(texts) / 2
        asking = sum(bool(_ASKED_ABOUT[path].search(prompt)) for prompt in prompts)
        is_all_there_is = differs and len(set(prompts)) == 1 and path in ("response", "title")
        return asking > len(prompts) / 2 or is_all_there_is


def _is_known(row: Row, name: str) -> bool:
    if name == "text":
        response = row.first("chosen", "completion", "output")  # Alpaca's `text` ends in it.
        is_rendering = isinstance(response, str) and response.strip() in str(row.fields[name])
        # Beside an `answer`, `correct` may be about that one.
        is_short = len(str(row.fields[name]).split()) <= _LONGEST_OTHER
        is_judged = "correct" in row.fields and ("answer" not in row.fields or is_short)
        return is_rendering or is_judged or row.first("samples", "confidence") is not None
    if name == "constraints":  # Tulu's names for what its prompts ask.
        return "chosen" in row.fields and isinstance(parse_cell(row.fields[name]), list)
    return name == "source" and "best_answer" in row.fields  # TruthfulQA's citations.


def _texts(
    row: Row, path: str, value: Any, is_text: bool = False
) -> Iterator[tuple[str, str, bool]]:
    """The texts under a field, each between its path and whether it is surely more than a label."""
    kind = kind_of(path.rpartition(".")[2])
    if (kind == "answer" and path not in _ASKED_ABOUT) or (row.columns and path in row.renamed):
        return
    value = row.parsed(value)
    if isinstance(value, dict | list) and kind != "answer":
        is_text = is_text or path in _CONTENT or background.is_withheld(row, path)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            inner = f"{path}.{field_name(str(key))}"
            if not row.columns or inner not in row.renamed:
                yield from _texts(row, inner if isinstance(value, dict) else path, part, is_text)
    elif is_text and kind != "label" and value is not None and not isinstance(value, bool):
        yield path, str(value), True
    elif isinstance(value, str) and value.strip():
        if kind != "answer" and _is_prose(path, value):
            yield path, value, True
        elif path in _ASKED_ABOUT or kind == "unknown":
            yield path, value, False


def _is_prose(path: str, text: str) -> bool:
    name = path.rpartition(".")[2]
    count = len(text.split()) + (0 if text.isascii() else len(_UNSPACED_LETTER.findall(text)) // 2)
    is_sentence = count > 2 and text.rstrip().endswith(_SENTENCE_ENDS)
    if kind_of(name) == "label":
        # In data for translation, the source is the sentence to translate.
        return count > _LONGEST_LABEL or (is_sentence and name in ("source", "src"))
    if path in _CONTENT:
        return count > 1 or not re.fullmatch(r"[\w.-]+", text.strip())
    if kind_of(name) == "text":
        return True
    return count > _LONGEST_OTHER or is_sentence or "\n" in text.strip()


def _column(row: Row, name: str, path: str) -> str:
    """What `columns` is to name: the whole field, unless a part of it has another use."""
    is_in_parts = name == "question" or not background.can_be_shown(row, name)
    return path if is_in_parts and row.nested(path) is not None else name


def _remedy(row: Row, paths: list[str], text: str) -> str:
    earlier = row.columns.get("context", ("context",) if "context" in row.fields else ())
    others = (name for name in earlier if not any(path.startswith(f"{name}.") for path in paths))
    use = row.columns_with({"context": tuple(dict.fromkeys([*others, *paths]))})
    ignore = row.columns_with({IGNORE: (*row.columns.get(IGNORE, ()), *paths)})
    fields = "field {} holds" if len(paths) == 1 else "fields {} hold"
    return (
        f"the {fields.format(', '.join(map(repr, paths)))} text that the model would not be shown "
        f"({text.strip()[:40]!r}). To put it in the prompt, pass {use}; to leave it out, {ignore}."
        + (" One `columns` can hold both, each with some of the fields." if paths[1:] else "")
    )
