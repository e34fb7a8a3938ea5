"""Multiple-choice questions: their options, their answer and the prompt that asks them."""

import re
from typing import Any

from catto_jax.data.pairs import text_or_messages
from catto_jax.data.records import LETTERS, Prompt, Question, Request
from catto_jax.data.rows import Row
from catto_jax.data.tables import field_name
from catto_jax.errors import UserError

_QUESTION = ("question", "question_stem")
_CHOICES = ("choices", "options")
_ANSWER = ("answer", "answerkey", "label")
FIELDS = {"prompt", *_QUESTION, *_CHOICES, *_ANSWER}

_PLACEHOLDER = re.compile(r"\{([\w ]+)\}")

Options = list[tuple[str | None, str]]  # Each option's label in the file, if any, and its text.


def parse_choices(text: str) -> Options:
    """`--choices 'no,yes'`, or with the file's labels, `--choices 'neg=bad,pos=good'`."""
    options: Options = []
    for part in text.split(",") if text.strip() else []:
        label, _, option = (piece.strip() for piece in part.partition("="))
        options.append((label, option or label))
    labels = {label for label, _ in options if label}
    if options and not 2 <= len(labels) == len(options) <= len(LETTERS):
        raise UserError(
            f"--choices={text}: give 2 to {len(LETTERS)} different options, with commas."
        )
    return options


def template_fields(template: str) -> set[str]:
    return {field_name(name) for name in _PLACEHOLDER.findall(template)}


def read_question(row: Row, row_id: str | int, choices: Options, template: str) -> Question:
    """`choices` serves for a row that lists no options of its own."""
    options = _options(row, choices)
    prompt: Prompt
    if row.fields.get("prompt"):
        prompt = text_or_messages(row, "prompt")
    else:
        prompt = Request(_ask(row, options, template))
    return Question(row_id, row.where, prompt, len(options), _answer(row, options))


def _options(row: Row, shared: Options) -> Options:
    listed = row.first(*_CHOICES)
    if listed is None:
        if not shared:
            raise row.fault(
                f"neither a pair ('chosen', 'rejected') nor a question with 'choices' (the row "
                f"has: {', '.join(row.fields)[:300]}). Name your fields with --columns, or list "
                "the options with --choices."
            )
        return shared
    labels = None
    if isinstance(listed, dict):  # ARC's layout.
        parts = {field_name(key): value for key, value in listed.items()}
        listed, labels = parts.get("text"), parts.get("label")
    texts = row.items("choices", listed)
    if not 2 <= len(texts) <= len(LETTERS):
        raise row.fault(f"{len(texts)} option(s). A question needs 2 to {len(LETTERS)}.")
    if any(text is None or isinstance(text, dict | list) for text in texts):
        raise row.fault("an option in 'choices' is not text. Write each as a string.")
    if labels is None:
        return [(None, str(text)) for text in texts]
    if len(row.items("choices.label", labels)) != len(texts):
        raise row.fault("'choices' has more or fewer labels than texts. Give one for each.")
    return [(str(label), str(text)) for label, text in zip(labels, texts, strict=True)]


def _ask(row: Row, options: Options, template: str) -> str:
    listing = "\n".join(f"{LETTERS[i]}. {text}" for i, (_, text) in enumerate(options))
    values = row.fields | {"question": row.first(*_QUESTION), "choices": listing}

    def fill(match: re.Match[str]) -> str:
        name = field_name(match[1])
        if values.get(name) is None:
            raise row.missing(name)
        if isinstance(values[name], dict | list) or not str(values[name]).strip():
            raise row.fault(f"{name!r} is empty or not text. Write it, or remove the row.")
        return str(values[name]).strip()

    return _PLACEHOLDER.sub(fill, template.replace(r"\n", "\n"))


def _answer(row: Row, options: Options) -> int | None:
    """By the file's own labels first; then a 0-based index, a letter or the option's text."""
    given = row.first(*_ANSWER)
    if given is None or not (answer := _plain(given)):
        return None
    labels = [_plain(label) for label, _ in options if label is not None]
    spellings = [labels, list(LETTERS[: len(options)].lower())]
    # Where options are labelled 1, 2, ..., a number that is no label must not pass as an index.
    if not any(label.isdigit() for label in labels):
        spellings.append([str(i) for i in range(len(options))])
    if not answer.isdigit():
        spellings.append([_plain(text) for _, text in options])
    for spelling in spellings:
        if spelling.count(answer) == 1:
            return spelling.index(answer)
    raise row.fault(
        f"the answer {str(given)[:80]!r} names none of the {len(options)} options. Use a 0-based "
        "index or a letter, or give the labels with --choices 'LABEL=TEXT,...'."
    )


def _plain(label: Any) -> str:
    """A label without the letter case, spaces or `.0` that a spreadsheet may have added."""
    return re.sub(r"^(\d+)\.0+$", r"\1", str(label).strip().lower())
