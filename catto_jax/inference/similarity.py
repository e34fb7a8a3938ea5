"""How far one answer supports another: by their words, or as a model or a user's function says."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from catto_jax.grading.overlap import word_overlap
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.verdicts import verdict_logps
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.runtime.settings import FUNCTION
from catto_jax.store import Store

WORDS, JUDGE = "words", "judge"

Claim = tuple[str, str, str]  # A question, an answer, and the other answer that may support it.

_SUPPORTED = 0.5  # Above this in both directions, two answers mean the same.
_ASK = "{}\nFirst answer: {}\nSecond answer: {}\nDoes the first imply the second? Answer Yes or No."


@dataclasses.dataclass
class Similarity:
    """It asks about each distinct claim once, and never about an answer and itself."""

    _measure: Callable[[Sequence[Claim]], Iterable[float]]
    _known: dict[Claim, float] = dataclasses.field(default_factory=dict)

    @property
    def failed(self) -> set[str]:
        """The questions of the claims for which a judge gave NaN."""
        return {claim[0] for claim, value in self._known.items() if np.isnan(value)}

    def __call__(self, claims: Sequence[Claim]) -> list[float]:
        """An empty answer supports nothing, and nothing supports it."""
        distinct = dict.fromkeys(x for x in claims if x[1] and x[2] and x[1] != x[2])
        if new := [claim for claim in distinct if claim not in self._known]:
            self._known.update(zip(new, self._measure(new), strict=True))
        return [self._known.get(claim, float(bool(claim[1] and claim[2]))) for claim in claims]

    def classes(self, groups: Sequence[tuple[str, Sequence[str]]]) -> list[list[int]]:
        """For each question's answers, the number of the first that means the same as each.

        An answer is compared only with the first of each class, and the other way only if that
        holds. So few of all the pairs are asked about.
        """
        found = [[*range(len(answers))] for _, answers in groups]
        left = [[*own] for own in found]
        while pairs := [(g, own[0], i) for g, own in enumerate(left) for i in own[1:]]:
            for way in (1, -1):
                claims = [(groups[g][0], *[groups[g][1][n] for n in at][::way]) for g, *at in pairs]
                supported = np.greater(self(claims), _SUPPORTED)  # type: ignore[arg-type]
                pairs = [*itertools.compress(pairs, supported)]
            for g, first, i in pairs:
                found[g][i] = first
            left = [[i for i in own[1:] if found[g][i] == i] for g, own in enumerate(left)]
        return found


def name_of(given: str | Callable[..., Any]) -> str:
    """As files keep it."""
    if callable(given):
        return FUNCTION + getattr(given, "__name__", type(given).__name__)
    return FUNCTION + files.local_path(given).name if given.lower().endswith(".py") else given


def similarity_named(
    given: str | Callable[..., Any], model: LanguageModel | HostedModel | None, store: Store
) -> Similarity:
    """Whatever can fail does so now, before any long work."""
    if callable(given):
        return _of_function(given)
    if given.lower().endswith(".py"):
        path = files.local_path(given)
        if not path.is_file() or not callable(own := files.run_python(path).get("similarity")):
            raise UserError(f"{path} must define `def similarity(question, answer, other):`.")
        return _of_function(own)
    if given == WORDS:
        return Similarity(functools.partial(itertools.starmap, word_overlap))
    if given != JUDGE:
        measure = _encoder(given)
        return Similarity(lambda claims: store.each(given, claims, measure, "comparing"))
    if not model:
        raise UserError("`similarity='judge'` asks a model. Name one with `model`.")

    def judged(claims: Sequence[Claim]) -> np.ndarray:
        asked = [_ASK.format(question, other, answer) for question, answer, other in claims]
        no, yes = verdict_logps(model, asked, store).T
        return expit(yes - no)

    return Similarity(judged)


def _of_function(function: Callable[..., Any]) -> Similarity:
    def checked(claim: Claim) -> float:
        try:
            value = float(function(*claim))
        except Exception as error:  # The user's code may raise anything.
            raise UserError(
                f"`similarity` raised {type(error).__name__}: {first_line(error)}. It is given a "
                "question and two answers, and must return a number."
            ) from None
        if not 0 <= value <= 1:
            raise UserError(f"`similarity` gave {value} for {claim[1][:40]!r}. Give 0 to 1.")
        return value

    return Similarity(functools.partial(map, checked))


def _encoder(name: str) -> Callable[[Sequence[Claim]], list[float]]:
    """An entailment model, a cross-encoder that scores pairs, or a model of embeddings."""
    try:
        import sentence_transformers as library
    except ImportError:
        raise UserError(
            f"`similarity={name!r}` is not {WORDS}, {JUDGE} or a Python file. If it names a model, "
            "install the extra: pip install '.[similarity]'."
        ) from None
    from transformers import AutoConfig

    safely: dict[str, Any] = {"model_kwargs": {"use_safetensors": True}, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        reads_pairs = any("SequenceClassification" in x for x in config.architectures or ())
        model = (library.CrossEncoder if reads_pairs else library.SentenceTransformer)(
            name, **safely
        )
    except (OSError, ValueError) as error:
        raise UserError(f"`similarity={name!r}` cannot be loaded: {first_line(error)}") from None
    labels = [label.lower() for _, label in sorted(config.id2label.items())]
    if reads_pairs and len(labels) > 1 and "entailment" not in labels:
        raise UserError(
            f"{name} has no label 'entailment'. Name a model of entailment or similarity."
        )

    def of_pairs(claims: Sequence[Claim]) -> list[float]:
        pairs = [
            (f"{question} {other}", f"{question} {answer}") for question, answer, other in claims
        ]
        logits = model.predict(pairs, activation_fn=lambda x: x, show_progress_bar=False)
        found = (
            softmax(logits, axis=1)[:, labels.index("entailment")] if labels[1:] else expit(logits)
        )
        return found.tolist()

    vectors: dict[str, np.ndarray] = {}

    def of_embeddings(claims: Sequence[Claim]) -> list[float]:
        texts = sorted({text for claim in claims for text in claim[1:]} - vectors.keys())
        found = model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        vectors.update(zip(texts, found, strict=True))
        return [float(np.clip(vectors[a] @ vectors[b], 0, 1)) for _, a, b in claims]

    return of_pairs if reads_pairs else of_embeddings
