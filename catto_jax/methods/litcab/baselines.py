"""Other ways to give a free-text answer a confidence. None is fitted to the held-out questions."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy.optimize import minimize_scalar

from catto_jax import calibrators, confidence
from catto_jax.calibrators.solvers import minimize
from catto_jax.data.records import OpenQuestion, Request, Sample
from catto_jax.grading.statements import final_part
from catto_jax.inference.answering import answer_lines
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.settings import ModelSettings
from catto_jax.inference.verdicts import is_it_right, verdict_logps
from catto_jax.methods.litcab.answerer import Answerer
from catto_jax.methods.litcab.answers import Answered, mapped, platt_map
from catto_jax.methods.litcab.fitting import Head
from catto_jax.methods.litcab.settings import BASELINES, LitcabSettings
from catto_jax.methods.stages import SFT_ALONE, train_stage, training_row
from catto_jax.models.litcab import Layer
from catto_jax.predictions.returned import Line
from catto_jax.predictions.stated import find_stated
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import CannotSave, Changed, Preempted, UserError
from catto_jax.store import key_of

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

_LOG_BOUNDS = (math.log(0.25), math.log(4))  # Of a temperature.
_RIDGES = (10.0, 1.0, 0.1, 0.01, 0.001)
_CONSISTENCY_SAMPLES, _ENSEMBLE, _STATING_TOKENS = 10, 4, 12
_ELICIT = "{}\nProposed answer: {}\nHow likely is that answer to be right? "
_ELICIT += 'Reply with "Probability: <0 to 100>%" only.'
_SMOOTHING = SFT_ALONE | {"sft_smoothing": 0.1, "lora_rank": 8}
_SMOOTHING |= {"learning_rate": 3e-4, "warmup_steps": 0, "num_train_epochs": 1.0}


@dataclasses.dataclass(frozen=True)
class Baselines:
    """A method for each of `BASELINES`, which returns predictions by name, as in `NAMES`."""

    answerer: Answerer
    head: Head
    layer: Layer
    training: Answered
    validation: Answered
    test: Answered
    folder: Path | None

    def run(self) -> tuple[ByName, list[str]]:
        """The predictions of those that are wanted; and for each that could not run, why."""
        found: ByName = {}
        notes = []
        for name in filter(self.answerer.settings.wants, BASELINES):
            try:
                found |= getattr(self, name)()
            except (Preempted, CannotSave):  # These stop the whole call, which then resumes.
                raise
            except UserError as error:
                notes.append(f"The baseline {name} was left out. {error}")
        return found, notes

    def temperature(self) -> ByName:
        head, test = self.head, self.test
        layers = {
            "temperature": with_temperature(head, {}, self.training, self.validation),
            "litcab_temperature": with_temperature(head, self.layer, self.validation),
        }
        return {
            k: test.with_confidence(head.confidences(v, test.answers)) for k, v in layers.items()
        }

    def platt(self) -> ByName:
        def scaled(whole: bool) -> list[Line]:
            fitted = platt_map(self.training, self.validation, whole=whole)
            return self.test.with_confidence(mapped(fitted, self.test.confidence(whole)))

        return {"platt": scaled(False), "whole_answer": scaled(True)}

    def p_ik(self) -> ByName:
        """A logistic probe of the question's last hidden state. Validation picks its ridge."""
        training, validation = self.training, self.validation
        mean, spread = training.question_states.mean(axis=0), training.question_states.std(axis=0)

        def features(answered: Answered) -> np.ndarray:
            return (answered.question_states - mean) / (spread + 1e-6)

        def predict(probe: tuple[Array, Array], answered: Answered) -> np.ndarray:
            return np.asarray(jax.nn.sigmoid(features(answered) @ probe[0] + probe[1]))

        probes = (_fit_probe(features(training), training.correct, ridge) for ridge in _RIDGES)
        best = min(probes, key=lambda probe: validation.brier(predict(probe, validation)))
        return {"p_ik": self.test.with_confidence(predict(best, self.test))}

    def self_consistency(self) -> ByName:
        """The share of samples that give the greedy answer."""
        answerer, test, same = self.answerer, self.test, []
        decoding = Decoding(answerer.settings.max_new_tokens, _CONSISTENCY_SAMPLES, temperature=1.0)
        responses = answerer.respond(test.questions, samples=decoding)
        for question, line, own in zip(test.questions, test.lines, responses, strict=True):
            answers = [answerer.grader.by_rule(question, x).answer for x in own.samples["samples"]]
            same.append([each == (line["answer"] or "") for each in answers])
        with in_double_precision():
            shares = np.asarray(confidence.similarity(jnp.asarray(same)))
        return {"self_consistency": test.with_confidence(shares)}

    def elicitation(self) -> ByName:
        """The model is shown its answer, and states a confidence: greedily, or several times."""
        questions = [
            OpenQuestion(q.id, q.where, Request(_ELICIT.format(*shown)))
            for q, shown in zip(self.test.questions, _as_shown(self.test), strict=True)
        ]
        decodings = {
            "elicitation": Decoding(_STATING_TOKENS),
            "elicitation_ensemble": Decoding(_STATING_TOKENS, _ENSEMBLE, temperature=1.0),
        }
        responses = self.answerer.respond(questions, **decodings)

        def mean(samples: list[Sample]) -> float:
            stated = (find_stated(f"Probability: {each.text}", each.cut) for each in samples)
            return float(np.mean([each.value for each in stated if each] or np.nan))

        means = {name: [mean(x.samples.get(name, [])) for x in responses] for name in decodings}
        return {name: self.test.with_confidence(each) for name, each in means.items()}

    def daca(self) -> ByName:
        """Both models judge the validation answers with Yes or No. No label is used."""
        model, store = self.answerer.model, self.answerer.store / "baselines"
        if not (reference := reference_model(model, self.answerer.settings)):
            raise UserError("It needs a base model: name one with `reference_model`.")

        def logits(model: LanguageModel, answered: Answered) -> np.ndarray:
            return verdict_logps(model, [is_it_right(*x) for x in _as_shown(answered)], store)

        own, test = logits(model, self.validation), logits(model, self.test)
        self._make_room()
        base = logits(reference, self.validation)
        both = ~np.isnan(own + base).any(axis=1)
        try:
            daca = calibrators.fit(
                "daca", jnp.asarray(own[both]), reference=jnp.asarray(base[both])
            )
        except ValueError as error:
            raise UserError(f"On the validation questions, {error}.") from None
        each = {"yes_no": test, "daca": calibrators.apply(daca, jnp.asarray(test))}
        says_yes = {name: np.asarray(jax.nn.softmax(x))[:, 1] for name, x in each.items()}
        return {name: self.test.with_confidence(x) for name, x in says_yes.items()}

    def label_smoothing(self) -> ByName:
        """One epoch of LoRA on the gold answers. That model then answers for itself."""
        answerer, model, settings = self.answerer, self.answerer.model, self.answerer.settings
        rows = []
        for question in self.training.questions:
            gap = " " if isinstance(question.prompt, str) else ""
            rows.append(training_row(model, question.prompt, chosen=f"{gap}{question.right_reply}"))
        keywords = _SMOOTHING | {"batch_size": settings.batch_size, "seed": settings.seed}
        try:
            run = train_stage(model, rows, self.folder, "label_smoothing", **keywords)
        except Changed:  # The other stages are made anew for other settings, and so is this.
            name = f"label_smoothing_{key_of(model, rows, keywords)[:8]}"
            run = train_stage(model, rows, self.folder, name, **keywords)
        questions = [*self.test.questions, *(question for question, _ in self.test.unrated)]
        self._make_room()
        trained = dataclasses.replace(answerer, model=run.model)
        responses = trained.respond(questions, samples=Decoding(settings.max_new_tokens))
        found = [*zip(questions, responses, strict=True)]
        return {"label_smoothing": answer_lines(found, answerer.grader, answerer.store / "judge")}

    def _make_room(self) -> None:
        """For a second model. One that the caller loaded stays as it is."""
        if isinstance(self.answerer.settings.model, str):
            self.answerer.model.forget_weights()


def reference_model(model: LanguageModel, settings: LitcabSettings) -> LanguageModel | None:
    """Computed as `model` is. Weights that it reads from files are freed with it."""
    if not (settings.reference_model and settings.wants("daca")):
        return None
    own = model.settings.part(ModelSettings, model=settings.reference_model, tokenizer="")
    return local_model(own).open()


def with_temperature(head: Head, layer: Layer, *unseen: Answered) -> Layer:
    """For the token logits. `unseen` are answers that the layer was not fitted to."""

    def scaled(log_temperature: float) -> Layer:
        return layer | {"temperature": jnp.float32(math.exp(log_temperature))}

    def brier(log_temperature: float) -> float:
        scores = [x.brier(head.confidences(scaled(log_temperature), x.answers)) for x in unseen]
        return float(np.average(scores, weights=[len(x.answers) for x in unseen]))

    found = minimize_scalar(brier, bounds=_LOG_BOUNDS, method="bounded", options={"xatol": 0.01})
    return scaled(found.x)


@jax.jit
def _fit_probe(
    features: Float[Array, "n embed"], correct: Array, ridge: float
) -> tuple[Array, Array]:
    def loss(probe: tuple[Array, Array]) -> Array:
        fit = optax.sigmoid_binary_cross_entropy(features @ probe[0] + probe[1], correct)
        return fit.mean() + ridge * jnp.square(probe[0]).sum()

    return minimize(loss, (jnp.zeros(features.shape[1]), jnp.zeros(())))


def _as_shown(answered: Answered) -> Iterator[tuple[str, str]]:
    """Each question without its shots, and its answer."""
    for question, line in zip(answered.questions, answered.lines, strict=True):
        prompt = question.bare[-1]["content"] if isinstance(question.bare, list) else question.bare
        asked = prompt.text if isinstance(prompt, Request) else prompt
        yield asked, final_part(line["text"]).strip() or "(none)"
