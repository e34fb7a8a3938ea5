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
from catto_jax.calibrators.solvers import minimize
from catto_jax.data.records import OpenQuestion, Question, Request
from catto_jax.grading.grader import Grader
from catto_jax.grading.statements import final_part
from catto_jax.inference.answering import answer_lines
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel, open_model
from catto_jax.inference.local_scoring import Scorer
from catto_jax.inference.responses import Responses, respond
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.graded_states import Answered
from catto_jax.methods.litcab.levels import mapped, platt_map, with_temperature
from catto_jax.methods.litcab.settings import BASELINES, LitcabSettings
from catto_jax.methods.stages import SFT_ALONE, TextPair, train_stage
from catto_jax.models.litcab import Layer
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime import files
from catto_jax.runtime.errors import CannotSave, Changed, Preempted, UserError

Lines = list[dict[str, Any]]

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


class Context(NamedTuple):
    """What LitCab's own stages have made, which the baselines use too."""

    model: LanguageModel
    options: LitcabSettings
    folder: Path
    grader: Grader
    head: Head
    layer: Layer
    training: Answered
    validation: Answered
    test: Answered

    @property
    def journal(self) -> Journal:
        return Journal(self.folder / "samples.journal")

    def ask(
        self,
        questions: Sequence[OpenQuestion],
        model: LanguageModel | None = None,
        **decodings: Decoding,
    ) -> list[Responses]:
        seed, one_line = self.options.seed, self.options.one_line
        return respond(
            model or self.model, questions, decodings, self.journal, seed=seed, one_line=one_line
        )


def base_model(options: LitcabSettings) -> LanguageModel:
    return open_model(dataclasses.replace(options, model=options.reference_model, tokenizer=""))


def run(context: Context) -> tuple[dict[str, Lines], list[str]]:
    """Each method's predictions; and for each baseline that could not run, why."""
    found: dict[str, Lines] = {}
    notes = []
    for name in filter(context.options.wants, BASELINES):
        try:
            found |= _BASELINES[name](context)
        except (Preempted, CannotSave):  # These stop the command, which then resumes.
            raise
        except UserError as error:
            notes.append(f"The baseline {name} was left out. {error}")
    return found, notes


def with_confidence(answered: Answered, confidences: Sequence[float] | np.ndarray) -> Lines:
    """A line for every question. Those that were not rated, or are NaN, have no confidence."""
    unread = {"confidence": None, "no_confidence": "no confidence could be read"}
    ungraded = {"confidence": None, "no_confidence": "an ungraded answer is not rated"}
    return [ungraded | line | {"confidence": None} for _, line in answered.unrated] + [
        line | (unread if np.isnan(value) else {"confidence": float(value)})
        for line, value in zip(answered.lines, confidences, strict=True)
    ]


def _temperature(context: Context) -> dict[str, Lines]:
    head, validation, test = context.head, context.validation, context.test
    layers = {
        "temperature": with_temperature(head, {}, context.training, validation),
        "litcab_temperature": with_temperature(head, context.layer, validation),
    }
    return {k: with_confidence(test, head.confidences(v, test.answers)) for k, v in layers.items()}


def _platt(context: Context) -> dict[str, Lines]:
    def scaled(whole: bool) -> Lines:
        platt = platt_map(context.training, context.validation, whole=whole)
        return with_confidence(context.test, mapped(platt, context.test.confidence(whole)))

    return {"platt": scaled(False), "whole_answer": scaled(True)}


def _p_ik(context: Context) -> dict[str, Lines]:
    """A logistic probe of the question's last hidden state, with its ridge chosen on validation."""
    training = context.training
    mean, spread = training.question_states.mean(axis=0), training.question_states.std(axis=0)

    def features(answered: Answered) -> np.ndarray:
        return (answered.question_states - mean) / (spread + 1e-6)

    def predict(probe: tuple[Array, Array], answered: Answered) -> np.ndarray:
        return np.asarray(jax.nn.sigmoid(features(answered) @ probe[0] + probe[1]))

    probes = (_fit_probe(features(training), training.correct, ridge) for ridge in _RIDGES)
    best = min(
        probes, key=lambda probe: context.validation.brier(predict(probe, context.validation))
    )
    return {"p_ik": with_confidence(context.test, predict(best, context.test))}


@jax.jit
def _fit_probe(
    features: Float[Array, "n embed"], correct: Array, ridge: float
) -> tuple[Array, Array]:
    def loss(probe: tuple[Array, Array]) -> Array:
        fit = optax.sigmoid_binary_cross_entropy(features @ probe[0] + probe[1], correct)
        return fit.mean() + ridge * jnp.square(probe[0]).sum()

    return minimize(loss, (jnp.zeros(features.shape[1]), jnp.zeros(())))


def _self_consistency(context: Context) -> dict[str, Lines]:
    """The share of samples that give the greedy answer."""
    decoding = Decoding(context.options.max_new_tokens, _CONSISTENCY_SAMPLES, temperature=1.0)
    test = context.test
    rows = zip(
        test.questions, test.lines, context.ask(test.questions, samples=decoding), strict=True
    )
    shares = [
        np.mean(
            [
                context.grader.by_rule(q, s).answer == (line["answer"] or "")
                for s in r.samples["samples"]
            ]
        )
        for q, line, r in rows
    ]
    return {"self_consistency": with_confidence(test, np.array(shares))}


def _elicitation(context: Context) -> dict[str, Lines]:
    """The model is shown its answer, and states a confidence: greedily, or several times."""
    found = context.ask(
        _about_answers(context.test, _ELICIT),
        elicitation=Decoding(_STATING_TOKENS),
        elicitation_ensemble=Decoding(_STATING_TOKENS, _ENSEMBLE, temperature=1.0),
    )

    def mean(responses: Responses, name: str) -> float:
        samples = responses.samples.get(name, ())
        stated = (find_stated(f"Probability: {each.text}", each.cut) for each in samples)
        return float(np.mean([each.value for each in stated if each] or np.nan))

    names = ("elicitation", "elicitation_ensemble")
    return {name: with_confidence(context.test, [mean(r, name) for r in found]) for name in names}


def _daca(context: Context) -> dict[str, Lines]:
    """Both models judge the validation answers with Yes or No. No label is used."""
    options = context.options
    if not options.reference_model:
        raise UserError("It needs a base model: name one with `reference_model`.")

    def logits(model: LanguageModel, answered: Answered) -> np.ndarray:
        asked = _about_answers(answered, _JUDGE)
        questions = [Question(q.id, q.where, q.prompt, ("No", "Yes"), None) for q in asked]
        scored = Scorer(model, context.journal).replies(questions)
        return np.array([each.logits or [np.nan] * 2 for each in scored])

    own, test = logits(context.model, context.validation), logits(context.model, context.test)
    base = logits(base_model(options), context.validation)
    both = ~np.isnan(own + base).any(axis=1)
    try:
        calibrator = calibrators.fit(
            "daca", jnp.asarray(own[both]), reference=jnp.asarray(base[both])
        )
    except ValueError as error:
        raise UserError(f"On the validation questions, {error}.") from None
    each = {"yes_no": test, "daca": calibrators.apply(calibrator, jnp.asarray(test))}
    return {
        k: with_confidence(context.test, np.asarray(jax.nn.softmax(v))[:, 1])
        for k, v in each.items()
    }


def _label_smoothing(context: Context) -> dict[str, Lines]:
    """One epoch of LoRA on the gold answers. That model then answers for itself."""
    pairs = []
    for question in context.training.questions:
        gap = " " if isinstance(question.prompt, str) else ""
        pairs.append(TextPair(question.prompt, f"{gap}{question.right_reply}"))
    model, options = context.model, context.options
    flags = _SMOOTHING | {"batch_size": options.batch_size, "seed": options.seed}
    try:
        run = train_stage(model, pairs, context.folder, "label_smoothing", {}, **flags)
    except Changed:  # The command's other stages are made anew for other flags, and so is this.
        name = files.digest(model.fingerprint, model.spec.dtype, pairs, flags)[:8]
        run = train_stage(model, pairs, context.folder, f"label_smoothing_{name}", {}, **flags)
    questions = [*context.test.questions, *(question for question, _ in context.test.unrated)]
    greedy = Decoding(options.max_new_tokens)
    found = zip(questions, context.ask(questions, run.model, samples=greedy), strict=True)
    return {"label_smoothing": answer_lines([*found], context.grader, context.journal)}


def _about_answers(answered: Answered, request: str) -> list[OpenQuestion]:
    def asked(question: OpenQuestion, text: str) -> OpenQuestion:
        prompt = question.bare
        if isinstance(prompt, list):
            prompt = prompt[-1]["content"]
        original = prompt.text if isinstance(prompt, Request) else prompt
        wording = f"{original}\nProposed answer: {final_part(text).strip() or '(none)'}\n{request}"
        return dataclasses.replace(question, prompt=Request(wording))

    return [
        asked(q, line["text"]) for q, line in zip(answered.questions, answered.lines, strict=True)
    ]


_BASELINES: dict[str, Callable[[Context], dict[str, Lines]]] = {
    "temperature": _temperature,
    "platt": _platt,
    "p_ik": _p_ik,
    "self_consistency": _self_consistency,
    "elicitation": _elicitation,
    "daca": _daca,
    "label_smoothing": _label_smoothing,
}
