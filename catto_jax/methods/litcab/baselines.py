"""Other ways to give a free-text answer a confidence. None is fitted to the held-out questions."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from catto_jax import calibrators
from catto_jax.api.generation import answer_line
from catto_jax.calibrators.solvers import minimize
from catto_jax.data.records import OpenQuestion, Question, Request
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.local_scoring import score_replies
from catto_jax.inference.responses import Responses, respond
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered, States
from catto_jax.methods.stages import Lesson, tune
from catto_jax.models.hub import open_files
from catto_jax.models.litcab import Layer
from catto_jax.options import BASELINES, LitcabOptions, ModelOptions, ReplyOptions, SamplingOptions
from catto_jax.predictions.grading import Grader
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

Lines = list[dict[str, Any]]

NAMES = {
    "temperature": "Temperature scaling",
    "litcab_temperature": "LitCab, then temperature scaling",
    "p_ik": "P(IK)",
    "self_consistency": "Self-consistency",
    "elicitation": "Elicitation",
    "elicitation_ensemble": "Elicitation ensemble",
    "yes_no": "Its own Yes or No",
    "daca": "Yes or No, with DACA",
    "label_smoothing": "Label smoothing",
}

_TEMPERATURES = 2.0 ** np.linspace(-2, 2, 17)
_RIDGES = (10.0, 1.0, 0.1, 0.01, 0.001)
_CONSISTENCY_SAMPLES, _ENSEMBLE, _STATING_TOKENS = 10, 4, 12
_ELICIT = 'How likely is that answer to be right? Reply with "Probability: <0 to 100>%" only.'
_JUDGE = "Is that correct? Answer Yes or No."
_SMOOTHING = {"dpo_weight": 0.0, "sft_weight": 1.0, "sft_smoothing": 0.1, "lora_rank": 8}
_SMOOTHING |= {"learning_rate": 3e-4, "warmup_steps": 0, "num_train_epochs": 1.0}


class Given(NamedTuple):
    options: LitcabOptions
    folder: Path
    grader: Grader
    head: Head
    layer: Layer
    training: Sequence[tuple[OpenQuestion, Responses]]
    states: States
    validation: Answered
    test: Answered

    def ask(
        self, questions: Sequence[OpenQuestion], model: str = "", **decodings: Decoding
    ) -> list[Responses]:
        asking = self.options.as_(SamplingOptions, batch_size=0, model=model or self.options.model)
        return respond(questions, decodings, asking, Journal(self.folder / "samples.journal"))


def run(given: Given) -> tuple[dict[str, Lines], list[str]]:
    """Each method's predictions; and for each baseline that could not run, why."""
    found: dict[str, Lines] = {}
    notes = []
    for name in filter(given.options.wants, BASELINES):
        try:
            found |= _BASELINES[name](given)
        except UserError as error:
            notes.append(f"The baseline {name} was left out. {error}")
    return found, notes


def with_confidence(answered: Answered, confidences: Sequence[float] | np.ndarray) -> Lines:
    """A row whose confidence is NaN is marked as skipped."""
    unread = {"confidence": None, "skipped": "no confidence could be read"}
    return [
        line | (unread if np.isnan(value) else {"confidence": float(value)})
        for line, value in zip(answered.lines, confidences, strict=True)
    ]


def _temperature(given: Given) -> dict[str, Lines]:
    """Of the token logits, chosen for the Brier score on validation."""

    def scaled(layer: Layer) -> Lines:
        def confidences(temperature: float, answered: Answered) -> np.ndarray:
            own = layer | {"temperature": jnp.float32(temperature)}
            return given.head.confidences(own, answered.answers)

        best = min(
            _TEMPERATURES, key=lambda t: given.validation.brier(confidences(t, given.validation))
        )
        return with_confidence(given.test, confidences(best, given.test))

    return {"temperature": scaled({}), "litcab_temperature": scaled(given.layer)}


def _p_ik(given: Given) -> dict[str, Lines]:
    """A logistic probe of the question's last hidden state, with its ridge chosen on validation."""
    training = given.states.greedy(given.training)
    mean, spread = training.question_states.mean(axis=0), training.question_states.std(axis=0)

    def features(answered: Answered) -> np.ndarray:
        return (answered.question_states - mean) / (spread + 1e-6)

    def predict(probe: tuple[Array, Array], answered: Answered) -> np.ndarray:
        return np.asarray(jax.nn.sigmoid(features(answered) @ probe[0] + probe[1]))

    probes = (_fit_probe(features(training), training.correct, ridge) for ridge in _RIDGES)
    best = min(probes, key=lambda probe: given.validation.brier(predict(probe, given.validation)))
    return {"p_ik": with_confidence(given.test, predict(best, given.test))}


@jax.jit
def _fit_probe(
    features: Float[Array, "n embed"], correct: Array, ridge: float
) -> tuple[Array, Array]:
    def loss(probe: tuple[Array, Array]) -> Array:
        fit = optax.sigmoid_binary_cross_entropy(features @ probe[0] + probe[1], correct)
        return fit.mean() + ridge * jnp.square(probe[0]).sum()

    return minimize(loss, (jnp.zeros(features.shape[1]), jnp.zeros(())))


def _self_consistency(given: Given) -> dict[str, Lines]:
    """The share of samples that give the greedy answer."""
    decoding = Decoding(given.options.max_new_tokens, _CONSISTENCY_SAMPLES, temperature=1.0)
    test = given.test
    rows = zip(test.questions, test.lines, given.ask(test.questions, samples=decoding), strict=True)
    shares = [
        np.mean(
            [
                given.grader.grade(q, s).answer == (line["answer"] or "")
                for s in r.samples["samples"]
            ]
        )
        for q, line, r in rows
    ]
    return {"self_consistency": with_confidence(test, np.array(shares))}


def _elicitation(given: Given) -> dict[str, Lines]:
    """The model is shown its answer, and states a confidence: greedily, or several times."""
    found = given.ask(
        _about_answers(given.test, _ELICIT),
        elicitation=Decoding(_STATING_TOKENS),
        elicitation_ensemble=Decoding(_STATING_TOKENS, _ENSEMBLE, temperature=1.0),
    )

    def mean(responses: Responses, name: str) -> float:
        samples = responses.samples.get(name, ())
        stated = (find_stated(f"Probability: {each.text}", each.cut) for each in samples)
        return float(np.mean([each.value for each in stated if each] or np.nan))

    names = ("elicitation", "elicitation_ensemble")
    return {name: with_confidence(given.test, [mean(r, name) for r in found]) for name in names}


def _daca(given: Given) -> dict[str, Lines]:
    """Both models judge the validation answers with Yes or No. No label is used."""
    options = given.options
    if not options.reference_model:
        raise UserError("It needs a base model: name one with --reference_model.")

    def logits(answered: Answered, **model: str) -> np.ndarray:
        scoring = options.as_(ReplyOptions, ModelOptions, **model)
        asked = _about_answers(answered, _JUDGE)
        questions = [Question(q.id, q.where, q.prompt, ("No", "Yes"), None) for q in asked]
        key = files.digest(scoring, open_files(scoring.model).fingerprint, questions)
        journal = Journal(given.folder / "samples.journal")
        if not (found := journal.read({key})):
            found = {key: [each.logits for each in score_replies(questions, scoring)]}
            journal.add(found)
        return np.array([each or [np.nan] * 2 for each in found[key]])

    own, test = logits(given.validation), logits(given.test)
    base = logits(given.validation, model=options.reference_model, tokenizer="")
    both = ~np.isnan(own + base).any(axis=1)
    try:
        calibrator = calibrators.fit(
            "daca", jnp.asarray(own[both]), reference=jnp.asarray(base[both])
        )
    except ValueError as error:
        raise UserError(f"On the validation questions, {error}.") from None
    each = {"yes_no": test, "daca": calibrators.apply(calibrator, jnp.asarray(test))}
    return {
        k: with_confidence(given.test, np.asarray(jax.nn.softmax(v))[:, 1]) for k, v in each.items()
    }


def _label_smoothing(given: Given) -> dict[str, Lines]:
    """One epoch of LoRA on the gold answers. That model then answers for itself."""
    pairs = []
    for question, _ in given.training:
        gap = " " * isinstance(question.prompt, str)
        gold = f"{gap}{question.right_reply}"
        pairs.append(Lesson(question.prompt, gold, f"{gold}?"))  # The rejected one has no weight.
    trained = tune(given.options, given.folder / "label_smoothing", pairs, **_SMOOTHING)
    questions, greedy = given.test.questions, Decoding(given.options.max_new_tokens)
    found = zip(
        questions, given.ask(questions, str(trained.folder.model), samples=greedy), strict=True
    )
    return {"label_smoothing": [answer_line(*each, given.grader) for each in found]}


def _about_answers(answered: Answered, request: str) -> list[OpenQuestion]:
    def asked(question: OpenQuestion, text: str) -> OpenQuestion:
        prompt = question.bare
        if isinstance(prompt, list):
            prompt = prompt[-1]["content"]
        original = prompt.text if isinstance(prompt, Request) else prompt
        wording = f"{original}\nProposed answer: {text.strip() or '(none)'}\n{request}"
        return dataclasses.replace(question, prompt=Request(wording))

    return [
        asked(q, line["text"]) for q, line in zip(answered.questions, answered.lines, strict=True)
    ]


_BASELINES: dict[str, Callable[[Given], dict[str, Lines]]] = {
    "temperature": _temperature,
    "p_ik": _p_ik,
    "self_consistency": _self_consistency,
    "elicitation": _elicitation,
    "daca": _daca,
    "label_smoothing": _label_smoothing,
}
