"""A row's options and its right answer, from the layouts that data sets use."""

from typing import Any, NamedTuple

from catto_jax.data.readers.rows import Row, plain_label
from catto_jax.data.readers.tables import field_name
from catto_jax.data.records import LETTERS
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

MAX_OPTIONS = 1000

_LISTS = ("choices", "options", "endings", "mc1_targets")
_SERIES = ("answer", "option", "choice", "ending")
_ANSWER = ("answer", "answerkey", "label", "correct_answer")
_RIGHT, _WRONG = ("correct_answer", "best_answer"), ("distractors", "best_incorrect_answer")
FIELDS = {"answer_text", *_LISTS, *_ANSWER, *_RIGHT, *_WRONG}


class Option(NamedTuple):
    label: str | None  # What the file calls it.
    text: str


def parse_choices(text: str) -> list[Option]:
    """`--choices 'no,yes'`, or with the file's labels, `--choices 'neg=bad,pos=good'`."""
    options = []
    for part in text.split(",") if text.strip() else []:
        label, _, option = (piece.strip() for piece in part.partition("="))
        options.append(Option(label, option or label))
    labels = {label for label, _ in options if label}
    if options and not 2 <= len(labels) == len(options) <= MAX_OPTIONS:
        raise UserError(
            f"--choices={text[:200]}: give 2 to {MAX_OPTIONS:,} different options, with commas."
        )
    return options


def has_choices(row: Row) -> bool:
    answers = row.first("answers")
    named = isinstance(answers, dict) and all(isinstance(text, str) for text in answers.values())
    return bool(named or row.first(*_LISTS, *_WRONG) or row.series("distractor", *_SERIES))


def read_choices(row: Row, shared: list[Option]) -> tuple[list[str], int | None]:
    """The options' texts and the right one's index. `shared` serves a row that lists none."""
    listed = row.first(*_LISTS)
    if listed is None and isinstance(row.first("answers"), dict):  # When2Call.
        listed = row.fields["answers"]
    if listed is None and not shared:
        right, wrong = row.first(*_RIGHT), row.first(*_WRONG) or row.series("distractor")
        if right is not None and wrong:  # SciQ, and TruthfulQA's table.
            return _shuffled(row, [right, *(wrong if isinstance(wrong, list) else [wrong])], 0)
        if not (listed := row.series(*_SERIES)):
            raise row.fault(
                f"neither a pair ('chosen', 'rejected') nor a question with 'choices' (the row "
                f"has: {', '.join(row.fields)[:300]}). Name your fields with --columns, or list "
                "the options with --choices."
            )
    if isinstance(listed, dict) and all(type(mark) in (int, bool) for mark in listed.values()):
        marks = list(listed.values())
        if set(marks) == {0, 1}:  # TruthfulQA's targets.
            return _shuffled(row, list(listed), _only_mark(row, marks))
    if isinstance(listed, dict) and listed.keys() == {"choices", "labels"}:  # Those on the Hub.
        marks = row.items("labels", listed["labels"])
        return _shuffled(row, row.items("choices", listed["choices"]), _only_mark(row, marks))
    options = shared if listed is None else _labelled(row, listed)
    return [option.text for option in options], _answer(row, options)


def letters(row: Row, count: int) -> str:
    if count > len(LETTERS):
        raise row.fault(
            f"{count} options, and there are {len(LETTERS)} letters. Score or train with "
            "--answer_by=text, and leave {choices} out of the template."
        )
    return LETTERS[:count]


def _labelled(row: Row, listed: Any) -> list[Option]:
    labels = None
    if isinstance(listed, dict):
        parts = {field_name(key): value for key, value in listed.items()}
        if "text" in parts:  # ARC.
            listed, labels = parts["text"], parts.get("label")
        else:
            listed, labels = list(listed.values()), list(listed)
    texts = _texts(row, row.items("choices", listed))
    if labels is None:
        return [Option(None, text) for text in texts]
    if len(labels := row.items("choices.label", labels)) != len(texts):
        raise row.fault("'choices' has more or fewer labels than texts. Give one for each.")
    return [Option(str(label), text) for label, text in zip(labels, texts, strict=True)]


def _texts(row: Row, values: list[Any]) -> list[str]:
    if not 2 <= len(values) <= MAX_OPTIONS:
        raise row.fault(f"{len(values)} option(s). A question needs 2 to {MAX_OPTIONS:,}.")
    if any(value is None or isinstance(value, dict | list) for value in values):
        raise row.fault("an option in 'choices' is not text. Write each as a string.")
    return [str(value).strip() for value in values]


def _only_mark(row: Row, marks: list[Any]) -> int:
    if marks.count(1) != 1:
        raise row.fault(f"{marks.count(1)} options are marked right. Use a set that marks one.")
    return marks.index(1)


def _shuffled(row: Row, values: list[Any], right: int) -> tuple[list[str], int]:
    """For layouts that put the right option first. The order depends on the texts alone."""
    texts = _texts(row, values)
    question = str(row.first("question", "prompt")).strip()
    order = sorted(range(len(texts)), key=lambda i: files.digest(question, texts, i))
    return [texts[i] for i in order], order.index(right)


def _answer(row: Row, options: list[Option]) -> int | None:
    """By the file's own labels first; then a 0-based index, a letter or the option's text."""
    given = row.first("answer_text", *_ANSWER)
    if given is None or not (answer := plain_label(given)):
        return None
    labels = [plain_label(label) for label, _ in options if label is not None]
    spellings = [labels, list(LETTERS[: len(options)].lower())]
    # Where options are labelled 1, 2, ..., a number that is no label must not pass as an index.
    if not any(label.isdigit() for label in labels):
        spellings.append([str(i) for i in range(len(options))])
    texts = [plain_label(text) for _, text in options]
    if "answer_text" in row.fields:
        spellings = [texts]
    elif not answer.isdigit():  # Were "42" read as text, another row's "2" would be misread.
        spellings.append(texts)
    for spelling in spellings:
        if spelling.count(answer) == 1:
            return spelling.index(answer)
    raise row.fault(
        f"the answer {str(given)[:80]!r} names none of the {len(options)} options. Use a 0-based "
        "index or a letter, give the labels with --choices 'LABEL=TEXT,...', or mark an option's "
        "text with --columns 'answer_text=YOUR_FIELD'."
    )
