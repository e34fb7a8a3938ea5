"""How a question is put to a model, and the replies that it chooses from."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any, TypeVar

from catto_jax.data.readers import answers, choices
from catto_jax.data.readers.cells import from_cell
from catto_jax.data.readers.messages import CONTEXT_FIELDS
from catto_jax.data.readers.rotations import movable_count, rotated
from catto_jax.data.readers.rows import Row
from catto_jax.data.readers.unread import Unread
from catto_jax.data.readers.wording import Wording, has_ready_prompt
from catto_jax.data.records import OpenQuestion, Prompt, Question, Request, stem_and_options
from catto_jax.data.settings import DataSettings, ShotSettings
from catto_jax.runtime.errors import UserError

TEMPLATES = {
    "letter": "{question}\n{choices}\nAnswer with one letter.",
    "text": "{question}",
    "yes_no": "{question}\nProposed answer: {answer}\nIs that correct? Answer Yes or No.",
}

Q = TypeVar("Q", Question, OpenQuestion)

_log = logging.getLogger(__name__)


class QuestionReader:
    """Rows to questions, worded as the settings say."""

    def __init__(self, settings: DataSettings, cape: bool = False) -> None:
        self._answer_by, self._cape = settings.answer_by, cape
        self._shared = choices.parse_choices(settings.choices)
        self._wording = Wording(settings.question_template or TEMPLATES[settings.answer_by])
        self.fields = {"prompt", "correct", *CONTEXT_FIELDS, *choices.FIELDS, *self._wording.fields}
        if cape and self._answer_by == "yes_no":
            raise UserError("`cape` reorders the options, and `answer_by='yes_no'` lists none.")
        if cape and not self._wording.lists_options:
            raise UserError("`cape` reorders the options. Put {choices} in `question_template`.")

    def read(self, rows: Sequence[Row]) -> list[Question]:
        """All of a source's rows."""
        if self._answer_by == "yes_no":
            found = choices.read_choices(rows, [], _proposes_an_option)
        else:
            found = choices.read_choices(rows, self._shared)
        unread = Unread()
        asked = [self._question(*both, unread) for both in zip(rows, found, strict=True)]
        unread.refuse()
        if self._cape and (held := [q for q in asked if 1 + len(q.rotated) < len(q.replies)]):
            _log.info(
                "`cape`: in %d question(s) an option points at others, so some or all of the "
                "options keep their places (first: %s).",
                *(len(held), held[0].where),
            )
        return asked

    def _question(self, row: Row, found: choices.Choices, unread: Unread) -> Question:
        texts, answer = found
        if self._answer_by == "yes_no":
            texts, replies, answer = [], ["No", "Yes"], row.truth("correct")
        elif self._answer_by == "letter":
            replies = list(choices.letters(row, len(texts)))
        elif not (any(texts) if answer is None else texts[answer]):
            raise row.fault("the right option is empty, so it has no text to score. Write it.")
        else:
            replies = texts
        if self._cape and has_ready_prompt(row):
            raise row.fault("`cape` cannot reorder the options in a 'prompt'. Give a 'question'.")
        judged = {"answer": _proposed(row, found)} if self._answer_by == "yes_no" else {}
        movable = movable_count(texts) if self._cape else 1
        prompt, *reordered = (
            self._wording.prompt(row, rotated(texts, start, movable), unread, judged)
            for start in range(movable)
        )
        return Question(row.id, row.where, prompt, (*replies,), answer, (*reordered,))


def as_plain_text(questions: Sequence[Q], settings: ShotSettings) -> list[Q]:
    """If `plain` says so."""
    if not settings.plain:
        return list(questions)
    if chats := [each.where for each in questions if isinstance(each.prompt, list)]:
        raise UserError(
            f"{chats[0]}: messages, a 'system' or a 'history' need the chat template, which "
            "`plain` leaves out. Pass `plain=False`, or place the text yourself, as in "
            r"`question_template='{system}\n{question}'`."
        )
    cue = settings.answer_cue.replace(r"\n", "\n")
    return [
        dataclasses.replace(each, prompt=each.prompt.as_text(cue))
        if isinstance(each.prompt, Request)
        else each
        for each in questions
    ]


def _proposes_an_option(row: Row) -> bool:
    if has_ready_prompt(row) or ("text" in row.fields and "answer" not in row.fields):
        return False
    return row.first(*answers.FIELDS) is not None and bool(choices.listed_in(row))


def _proposed(row: Row, found: choices.Choices) -> object:
    """The answer that the model is to judge."""
    texts, index = found
    given = from_cell(row.first("answer", "text")) if index is None else texts[index]
    given = given[0] if isinstance(given, list) and len(given) == 1 else given
    return "(none)" if given == "" else given  # A model may reply nothing.


def with_shots(question: Q, answered: Sequence[Q], count: int) -> Q:
    """After the first `count` of `answered`, of which none is the question itself."""
    apart = (shot for shot in answered if not _gives_away(shot, question))
    others = list(itertools.islice(apart, count))
    if len(others) < count:
        raise UserError(
            f"{question.where}: `shot_data` has only {len(others)} other row(s). Lower `shots`."
        )
    shots = []
    for shot in others:
        if shot.right_reply is None:
            raise UserError(f"{shot.where}: a shot needs its answer. Add it, or remove the row.")
        shots.append((_request(shot.prompt, shot).text, shot.right_reply))

    def shown(prompt: Prompt) -> Request:
        return Request(_request(prompt, question).text, tuple(shots))

    changes: dict[str, Any] = {"prompt": shown(question.prompt)}
    if isinstance(question, Question):
        changes["rotated"] = tuple(map(shown, question.rotated))
    return dataclasses.replace(question, **changes)


def _gives_away(shot: Question | OpenQuestion, question: Question | OpenQuestion) -> bool:
    """Whether it asks the same, perhaps with the options in another order or some of them new."""
    stem, options = stem_and_options(question.prompt)
    shot_stem, shot_options = stem_and_options(shot.prompt)
    return stem == shot_stem and not (
        options and shot_options and set(options).isdisjoint(shot_options)
    )


def _request(prompt: Prompt, question: Question | OpenQuestion) -> Request:
    if not isinstance(prompt, Request):
        raise UserError(
            f"{question.where}: a 'prompt' is sent as it is, so `shots` cannot apply. "
            "Give a 'question' instead, with no 'system' or 'history'."
        )
    return prompt
