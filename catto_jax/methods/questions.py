"""The questions that a method learns from, and those that it is measured on."""

import logging
from collections.abc import Sequence

import numpy as np

from catto_jax.data.readers.open_questions import read_open_questions, some_of
from catto_jax.data.readers.questions import TEMPLATES
from catto_jax.data.records import OpenQuestion, prompt_identity
from catto_jax.methods.output import warn
from catto_jax.methods.settings import MethodSettings
from catto_jax.predictions import chance
from catto_jax.predictions.returned import Line
from catto_jax.runtime.errors import UserError

_log = logging.getLogger(__name__)


def train_and_held_out(
    settings: MethodSettings, letter_template: str = TEMPLATES["letter"]
) -> tuple[list[OpenQuestion], list[OpenQuestion]]:
    """A held-out question is never among those to learn from."""
    train, held_out = (
        read_open_questions(source, settings, letter_template)
        for source in (settings.train_data, settings.eval_data)
    )
    held_out = some_of(held_out, settings.max_eval_rows, settings.seed)
    prompts = {prompt_identity(question) for question in held_out}
    apart = [question for question in train if prompt_identity(question) not in prompts]
    if not apart:
        raise UserError(
            f"Every question of {settings.train_data} is also held out. Give `eval_data` other "
            "questions, or hold out only some with `max_eval_rows`."
        )
    if shared := len(train) - len(apart):
        _log.warning("%d training question(s) are also held out, and are not trained on.", shared)
    return some_of(apart, settings.max_train_rows, settings.seed), held_out


def chance_warnings(questions: Sequence[OpenQuestion], answers: Sequence[Line]) -> list[str]:
    """They are logged too. Each graded question counts once, however many samples it has."""
    right = {line["id"]: line["correct"] for line in answers if "correct" in line}
    graded = [(right[q.id], len(q.options)) for q in questions if q.id in right]
    return warn(chance.of_answers(*np.array(graded, int).reshape(-1, 2).T))
