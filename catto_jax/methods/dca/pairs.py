"""What DCA's two stages train on: the format, and then the right number."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from catto_jax.data.records import OpenQuestion, Prompt, Request
from catto_jax.grading.grader import Grader
from catto_jax.grading.settings import AnswerSettings
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.responses import respond
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.dca.soft_targets import nearest_level, with_level
from catto_jax.methods.stages import training_row
from catto_jax.predictions.calibrate import calibrate
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store

_OWN_ANSWER_TOKENS = 8


def format_examples(
    model: LanguageModel, questions: Sequence[OpenQuestion], store: Store, seed: int
) -> list[Line]:
    """The model's own answers, each with a number drawn at random and never `C_i`.

    Gold answers that it could not have found would teach it to doubt every answer alike.
    """
    unformatted = [dataclasses.replace(each, prompt=_briefly(each)) for each in questions]
    greedy = {"": Decoding(_OWN_ANSWER_TOKENS)}
    found = respond(model, unformatted, greedy, store, seed=seed, one_line=True)
    grader, draw, pairs = Grader(questions, AnswerSettings()), np.random.RandomState(seed), []
    for question, responses in zip(questions, found, strict=True):
        for sample in responses.samples.get("", ()):
            graded = grader.grade(question, sample)
            own = graded.answer if question.options else sample.text[slice(*graded.span or (0, 0))]
            if answer := own or question.right_reply:
                chosen = f"Answer: {answer.strip()}\nProbability: {draw.randint(101)}%"
                pairs.append(training_row(model, question.prompt, chosen=chosen))
    if not pairs:
        raise UserError("The model gives no answer to teach the format with. Add right answers.")
    return pairs


def _briefly(question: OpenQuestion) -> Prompt:
    if not isinstance(question.bare, Request):
        return question.bare
    length = "one letter" if question.options else "a few words"
    return Request(f"{question.bare.text}\nAnswer with {length}.")


def aligning_pairs(
    model: LanguageModel,
    questions: Sequence[OpenQuestion],
    answers: Sequence[Line],
    settings: DcaSettings,
) -> tuple[list[Line], list[float], dict[str, int], FittedCalibrator | None]:
    """The pairs, their targets, the responses' counts by use, and any map that gave the targets.

    The response as written is rejected, and the same with the target number is chosen. For soft
    targets there is no rejected response, and the chosen one has the nearest level.
    """
    read = [line for line in answers if line.get("verbalized") is not None]
    targets = [line["confidence"] for line in read]
    calibrator = None
    if read and settings.align_to == "calibrated":
        rows = {"confidence": targets, "correct": [line["correct"] for line in read]}
        calibrator = calibrate(rows, method="platt")
        targets = [line["confidence"] for line in calibrator.apply(rows)]
    prompts, pairs, used = {question.id: question.prompt for question in questions}, [], []
    for line, target in zip(read, targets, strict=True):
        prompt, text = prompts[line["id"]], line["text"]
        if settings.loss == "soft_targets":
            pairs.append(
                training_row(model, prompt, chosen=with_level(text, nearest_level(target)))
            )
        elif (stated := find_stated(text)) and (chosen := stated.replaced(text, target)) != text:
            pairs.append(training_row(model, prompt, chosen=chosen, rejected=text))
        else:
            continue
        used.append(target)
    skipped = sum("skipped" in line for line in answers)
    counts = {"used": len(pairs), "unread": len(answers) - len(read) - skipped}
    counts |= {"already_equal": len(read) - len(pairs), "skipped": skipped}
    return pairs, used, counts, calibrator
