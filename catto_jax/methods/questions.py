"""The questions that a method learns from, and those that it is measured on."""

import logging

from catto_jax.data.readers.open_questions import read_open_questions, some_of
from catto_jax.data.readers.questions import TEMPLATES
from catto_jax.data.records import OpenQuestion, prompt_identity
from catto_jax.data.settings import QuestionSettings
from catto_jax.methods.settings import MethodSettings
from catto_jax.runtime.errors import UserError

_log = logging.getLogger(__name__)


def train_and_held_out(
    options: MethodSettings, wording: QuestionSettings, letter_template: str = TEMPLATES["letter"]
) -> tuple[list[OpenQuestion], list[OpenQuestion]]:
    """A held-out question is never among those to learn from."""
    train, held_out = (
        read_open_questions(source, wording, letter_template)
        for source in (options.train_data, options.eval_data)
    )
    held_out = some_of(held_out, options.max_eval_rows, options.seed)
    prompts = {prompt_identity(question) for question in held_out}
    apart = [question for question in train if prompt_identity(question) not in prompts]
    if not apart:
        raise UserError(
            f"Every question of {options.train_data} is also held out. Give `eval_data` other "
            "questions, or hold out only some with `max_eval_rows`."
        )
    if shared := len(train) - len(apart):
        _log.warning("%d training question(s) are also held out, and are not trained on.", shared)
    return some_of(apart, options.max_train_rows, options.seed), held_out
