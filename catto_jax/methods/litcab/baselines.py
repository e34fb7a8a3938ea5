"""Other ways to give a free-text answer a confidence. None is fitted to the held-out questions.

Each returns its predictions by name, as in `NAMES`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from catto_jax import calibrators
from catto_jax.calibrators.solvers import minimize
from catto_jax.data.readers.storage import InMemory
from catto_jax.data.records import Request
from catto_jax.grading.statements import final_part
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.predict import generate, score
from catto_jax.methods.litcab.answerer import Answerer
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered, Splits
from catto_jax.methods.litcab.levels import mapped, platt_map, with_temperature
from catto_jax.methods.stages import SFT_ALONE, TextPair, stored_call, train_stage
from catto_jax.models.litcab import Layer
from catto_jax.predictions.returned import Line
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime.errors import CannotSave, Changed, Preempted, UserError
from catto_jax.store import Store, key_of

ByName = dict[str, list[Line]]

NAMES = {
    "temperature": "Temperature scaling",
    "litcab_temperature": "LitCab, then temperature scaling",
    "platt": "Platt scaling",
    "whole_answer": "Platt scaling of the whole answer's probability",
    "p_ik": "P(IK)",
    "self_consistency": "Self-consistency",
    "elicitation": "Elicitation",
    "elicitation_ensemble": "Elicitation ensemble",
    "yes_no": "Its own Yes or No",
    "daca": "Yes or No, with DACA",
    "label_smoothing": "Label smoothing",
}

_RIDGES = (10.0, 1.0, 0.1, 0.01, 0.001)
_CONSISTENCY_SAMPLES, _ENSEMBLE, _STATING_TOKENS = 10, 4, 12
_ELICIT = 'How likely is that answer to be right? Reply with "Probability: <0 to 100>%" only.'
_JUDGE = "Is that correct? Answer Yes or No."
_SMOOTHING = SFT_ALONE | {"sft_smoothing": 0.1, "lora_rank": 8}
_SMOOTHING |= {"learning_rate": 3e-4, "warmup_steps": 0, "num_train_epochs": 1.0}


def run(chosen: Mapping[str, Callable[[], ByName]]) -> tuple[ByName, list[str]]:
    """Their predictions; and for each baseline that could not run, why."""
    found: ByName = {}
    notes = []
    for name, baseline in chosen.items():
        try:
            found |= baseline()
        except (Preempted, CannotSave):  # These stop the whole call, which then resumes.
            raise
        except UserError as error:
            notes.append(f"The baseline {name} was left out. {error}")
    return found, notes


def temperature(head: Head, layer: Layer, splits: Splits) -> ByName:
    training, validation, test = splits
    layers = {
        "temperature": with_temperature(head, {}, training, validation),
        "litcab_temperature": with_temperature(head, layer, validation),
    }
    return {k: test.with_confidence(head.confidences(v, test.answers)) for k, v in layers.items()}


def platt(splits: Splits) -> ByName:
    def scaled(whole: bool) -> list[Line]:
        fitted = platt_map(splits.training, splits.validation, whole=whole)
        return splits.test.with_confidence(mapped(fitted, splits.test.confidence(whole)))

    return {"platt": scaled(False), "whole_answer": scaled(True)}


def p_ik(splits: Splits) -> ByName:
    """A logistic probe of the question's last hidden state, with its ridge chosen on validation."""
    training, validation, test = splits
    mean, spread = training.question_states.mean(axis=0), training.question_states.std(axis=0)

    def features(answered: Answered) -> np.ndarray:
        return (answered.question_states - mean) / (spread + 1e-6)

    def predict(probe: tuple[Array, Array], answered: Answered) -> np.ndarray:
        return np.asarray(jax.nn.sigmoid(features(answered) @ probe[0] + probe[1]))

    probes = (_fit_probe(features(training), training.correct, ridge) for ridge in _RIDGES)
    best = min(probes, key=lambda probe: validation.brier(predict(probe, validation)))
    return {"p_ik": test.with_confidence(predict(best, test))}


@jax.jit
def _fit_probe(
    features: Float[Array, "n embed"], correct: Array, ridge: float
) -> tuple[Array, Array]:
    def loss(probe: tuple[Array, Array]) -> Array:
        fit = optax.sigmoid_binary_cross_entropy(features @ probe[0] + probe[1], correct)
        return fit.mean() + ridge * jnp.square(probe[0]).sum()

    return minimize(loss, (jnp.zeros(features.shape[1]), jnp.zeros(())))


def self_consistency(answerer: Answerer, test: Answered) -> ByName:
    """The share of samples that give the greedy answer."""
    sampled = answerer.sampled_answers(test.questions, _CONSISTENCY_SAMPLES)
    shares = [
        answers.count(line["answer"] or "") / len(answers)
        for line, answers in zip(test.lines, sampled, strict=True)
    ]
    return {"self_consistency": test.with_confidence(shares)}


def elicitation(
    model: LanguageModel, test: Answered, store: Store, *, one_line: bool, seed: int
) -> ByName:
    """The model is shown its answer, and states a confidence: greedily, or several times."""
    rows = InMemory("the baseline elicitation", _about_answers(test, _ELICIT))
    asking = {"max_new_tokens": _STATING_TOKENS, "one_line": one_line, "seed": seed}

    def mean(line: Line) -> float:
        samples = [] if "skipped" in line else line.get("samples", [line])
        stated = (find_stated(f"Probability: {each['text']}", "cut" in each) for each in samples)
        return float(np.mean([each.value for each in stated if each] or np.nan))

    def elicit(**sampling: float) -> list[Line]:
        lines = stored_call(store, generate, model, rows, **asking, **sampling)
        return test.with_confidence([*map(mean, lines)])

    return {
        "elicitation": elicit(temperature=0),
        "elicitation_ensemble": elicit(num_samples=_ENSEMBLE),
    }


def daca(
    model: LanguageModel, reference_model: LanguageModel | None, splits: Splits, store: Store
) -> ByName:
    """Both models judge the validation answers with Yes or No. No label is used."""
    if not reference_model:
        raise UserError("It needs a base model: name one with `reference_model`.")

    def logits(model: LanguageModel, answered: Answered) -> np.ndarray:
        asked = [row | {"choices": ["No", "Yes"]} for row in _about_answers(answered, _JUDGE)]
        rows = InMemory("the baseline daca", asked)
        lines = stored_call(store, score, model, rows, answer_by="text")
        return np.array([line["logits"] or [np.nan] * 2 for line in lines])

    own, test = logits(model, splits.validation), logits(model, splits.test)
    base = logits(reference_model, splits.validation)
    both = ~np.isnan(own + base).any(axis=1)
    try:
        calibrator = calibrators.fit(
            "daca", jnp.asarray(own[both]), reference=jnp.asarray(base[both])
        )
    except ValueError as error:
        raise UserError(f"On the validation questions, {error}.") from None
    each = {"yes_no": test, "daca": calibrators.apply(calibrator, jnp.asarray(test))}
    return {
        k: splits.test.with_confidence(np.asarray(jax.nn.softmax(v))[:, 1]) for k, v in each.items()
    }


def label_smoothing(
    answerer: Answerer, splits: Splits, folder: Path | None, *, batch_size: int
) -> ByName:
    """One epoch of LoRA on the gold answers. That model then answers for itself."""
    model, test, rows = answerer.model, splits.test, []
    for question in splits.training.questions:
        gap = " " if isinstance(question.prompt, str) else ""
        rows.append(TextPair(question.prompt, f"{gap}{question.right_reply}").row(model))
    keywords = _SMOOTHING | {"batch_size": batch_size, "seed": answerer.seed}
    try:
        run = train_stage(model, rows, folder, "label_smoothing", **keywords)
    except Changed:  # The other stages are made anew for other settings, and so is this.
        name = f"label_smoothing_{key_of(model, rows, keywords)[:8]}"
        run = train_stage(model, rows, folder, name, **keywords)
    questions = [*test.questions, *(question for question, _ in test.unrated)]
    return {"label_smoothing": dataclasses.replace(answerer, model=run.model).lines(questions)}


def _about_answers(answered: Answered, request: str) -> list[Line]:
    """Rows that show each question without its shots, then its answer, and then the request."""
    rows = []
    for question, line in zip(answered.questions, answered.lines, strict=True):
        prompt = question.bare[-1]["content"] if isinstance(question.bare, list) else question.bare
        asked = prompt.text if isinstance(prompt, Request) else prompt
        answer = final_part(line["text"]).strip() or "(none)"
        wording = f"{asked}\nProposed answer: {answer}\n{request}"
        rows.append({"id": question.id, "question": wording})
    return rows
