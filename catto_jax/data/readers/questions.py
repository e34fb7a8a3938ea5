"""How a question is put to a model, and the replies that it chooses from."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from catto_jax.data.readers import answers, background, choices
from catto_jax.data.readers.messages import text_or_messages
from catto_jax.data.readers.pairs import CONTEXT_FIELDS, with_context
from catto_jax.data.readers.rotations import movable_count, rotated
from catto_jax.data.readers.rows import Row, from_cell
from catto_jax.data.readers.unread import Unread
from catto_jax.data.readers.wording import Wording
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
    """Rows to questions, worded as the flags say."""

    def __init__(self, options: DataSettings, cape: bool = False) -> None:
        self._answer_by, self._cape = options.answer_by, cape
        self._shared = choices.parse_choices(options.choices)
        self._wording = Wording(options.question_template or TEMPLATES[options.answer_by])
        self.fields = {"prompt", "correct", *CONTEXT_FIELDS, *choices.FIELDS, *self._wording.fields}
        if cape and self._answer_by == "yes_no":
            raise UserError("`cape` reorders the options, and `answer_by='yes_no'` lists none.")
        if cape and not self._wording.lists_options:
            raise UserError("`cape` reorders the options. Put {choices} in `question_template`.")

    def read(self, named: Sequence[tuple[Row, str | int]]) -> list[Question]:
        """All of a source's rows with their ids."""
        rows = [row for row, _ in named]
        if self._answer_by == "yes_no":
            found = choices.where_wanted(rows, _proposes_an_option, [])
        else:
            found = choices.read_choices(rows, self._shared)
        unread = Unread()
        asked = [self._question(*both, own, unread) for both, own in zip(named, found, strict=True)]
        unread.refuse()
        if self._cape and (held := [q for q in asked if 1 + len(q.rotated) < len(q.replies)]):
            _log.info(
                "`cape`: in %d question(s) an option points at others, so some or all of the "
                "options keep their places (first: %s).",
                *(len(held), held[0].where),
            )
        return asked

    def _question(
        self, row: Row, row_id: str | int, own: choices.Choices, unread: Unread
    ) -> Question:
        texts, answer = own
        if self._answer_by == "yes_no":
            texts, replies, answer = [], ["No", "Yes"], row.truth("correct")
        elif self._answer_by == "letter":
            replies = list(choices.letters(row, len(texts)))
        elif not (any(texts) if answer is None else texts[answer]):
            raise row.fault("the right option is empty, so it has no text to score. Write it.")
        else:
            replies = texts
        if has_own_prompt(row):
            if self._cape:
                raise row.fault(
                    "`cape` cannot reorder the options in a 'prompt'. Give a 'question'."
                )
            return Question(row_id, row.where, given_prompt(row, unread), (*replies,), answer)
        judged = {"answer": _proposed(row, own)} if self._answer_by == "yes_no" else {}
        movable = movable_count(texts) if self._cape else 1
        prompt, *reordered = (
            worded_prompt(row, self._wording, rotated(texts, start, movable), unread, judged)
            for start in range(movable)
        )
        return Question(row_id, row.where, prompt, (*replies,), answer, (*reordered,))


def has_own_prompt(row: Row) -> bool:
    """Not if `columns` makes something else of it, as `question=prompt` does."""
    return bool(row.fields.get("prompt")) and "prompt" not in row.renamed


def given_prompt(row: Row, unread: Unread) -> Prompt:
    """The row's `prompt` with its passages, after its system text and earlier turns."""
    prompt = text_or_messages(row, "prompt")
    named = [name for name in CONTEXT_FIELDS if from_cell(row.fields.get(name))]
    if named and isinstance(prompt, str):
        raise row.fault(
            f"a {named[0]!r} field needs a chat, and this 'prompt' is plain text. Call it "
            "'question', write it as messages, or remove that field."
        )
    whole = background.with_background(row, with_context(row, prompt))
    unread.note(row, whole, {"prompt", *CONTEXT_FIELDS, *choices.lettered_fields(row)})
    return whole


def worded_prompt(
    row: Row, wording: Wording, options: Sequence[str], unread: Unread, more: Mapping[str, Any] = {}
) -> Prompt:
    """The row's question, after its system text and earlier turns unless the template has them."""
    request = Request(wording.fill(row, options, more))
    prompt = request if wording.places_context else with_context(row, request)
    read = {*wording.named - {"question"}, *choices.lettered_fields(row)}
    if not wording.places_context:
        read |= {*CONTEXT_FIELDS}
    read.add("tools" if "question" in wording.named else "question")  # A template may omit it.
    if "answer" in more and "answer" not in row.fields:
        read.add("text")  # It is the answer to judge.
    unread.note(row, prompt, read)
    return prompt


def as_plain_text(questions: Sequence[Q], options: ShotSettings) -> list[Q]:
    """If `plain` says so."""
    if not options.plain:
        return list(questions)
    if chats := [each.where for each in questions if isinstance(each.prompt, list)]:
        raise UserError(
            f"{chats[0]}: messages, a 'system' or a 'history' need the chat template, which "
            "`plain` leaves out. Pass `plain=False`, or place the text yourself, as in "
            r"`question_template`'{system}\n{question}'."
        )
    cue = options.answer_cue.replace(r"\n", "\n")
    return [
        dataclasses.replace(each, prompt=each.prompt.as_text(cue))
        if isinstance(each.prompt, Request)
        else each
        for each in questions
    ]


def _proposes_an_option(row: Row) -> bool:
    if has_own_prompt(row) or ("text" in row.fields and "answer" not in row.fields):
        return False
    return row.first(*answers.FIELDS) is not None and bool(choices.listed_in(row))


def _proposed(row: Row, own: choices.Choices) -> object:
    """The answer that the model is to judge."""
    given = from_cell(row.first("answer", "text")) if own.answer is None else own.texts[own.answer]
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
    stem, own = stem_and_options(question.prompt)
    shots_stem, other = stem_and_options(shot.prompt)
    return stem == shots_stem and (not own or not other or bool(set(own) & set(other)))


def _request(prompt: Prompt, question: Question | OpenQuestion) -> Request:
    if not isinstance(prompt, Request):
        raise UserError(
            f"{question.where}: a 'prompt' is sent as it is, so `shots` cannot apply. "
            "Give a 'question' instead, with no 'system' or 'history'."
        )
    return prompt
