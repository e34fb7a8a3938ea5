"""The estimators of a call: what they need, and the fields that they give a line."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from catto_jax.confidence import ESTIMATORS, Answers, Estimator
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Grader
from catto_jax.grading.statements import final_part
from catto_jax.inference.evidence import MODEL, NEEDS, SAMPLES, SIMILARITY, Case, Evidence, Reply
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.settings import EstimatorSettings
from catto_jax.inference.similarity import JUDGE, WORDS, name_of, similarity_named
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.runtime import files
from catto_jax.runtime.doubles import in_double_precision
from catto_jax.runtime.errors import UserError, first_line
from catto_jax.runtime.settings import FUNCTION, nearest
from catto_jax.store import Store

_DEFAULTS = ("cocoa", "similarity", "mean_token")  # The first that can run.

_Settings = TypeVar("_Settings", bound=EstimatorSettings)


@dataclasses.dataclass(frozen=True)
class Estimation:
    """The first estimator gives the confidence, and each gives a score."""

    estimators: Sequence[Estimator]
    needs: Mapping[str, set[str]]  # By estimator.
    similarity: str | Callable[..., Any]
    reader: Grader

    @classmethod
    def of(
        cls,
        settings: EstimatorSettings,
        grader: Grader,
        fitted: origins.Origin,
        at_hand: Collection[str] = (),
    ) -> "Estimation":
        """Those that the settings name, or else the best that what is `at_hand` allows.

        Replies are read as they were for the rows that a calibrator was `fitted` on, if any.
        """
        names = [name for name in _DEFAULTS if can_run(name, at_hand)] or ["similarity"]
        estimators = [x for each in settings.estimator or names[:1] for x in _named(each)]
        needs = {each.name: _needs(each) for each in estimators}
        if len(needs) < len(estimators):
            raise UserError("`estimator` has two of one name. Give each a name of its own.")
        reader = grader.for_unlabelled(fitted.get("read_by", ""))
        return cls(estimators, needs, settings.similarity or WORDS, reader)

    def reply(self, question: OpenQuestion, sample: Sample) -> Reply:
        """The right answers have no say, so a row gets the same score without them."""
        unlabelled = dataclasses.replace(question, answers=(), unanswerable=False)
        read = self.reader.by_rule(unlabelled, sample)
        said = sample.text[slice(*read.span)] if read.span else final_part(sample.text)
        return Reply(said.strip(), read.answer, sample.logps[read.tokens])

    def case(self, question: OpenQuestion, answer: Sample, *samples: Sample) -> Case:
        reply, *others = (self.reply(question, each) for each in (answer, *samples))
        return Case(question, reply, others)

    def wants(self, need: str) -> bool:
        return any(need in each for each in self.needs.values())

    def refuse_lacking(self, lacking: Mapping[str, str]) -> None:
        """`lacking` says, of each need that cannot be met, why and what to do."""
        for name, needs in self.needs.items():
            for need in sorted(needs & lacking.keys()):
                at_hand = set().union(*NEEDS.values()) - lacking.keys()
                others = ", ".join(x for x in ESTIMATORS if can_run(x, at_hand))
                raise UserError(
                    f"The estimator {name} needs {need}. {lacking[need]} "
                    + (f"These would run as it is: {others}." if others else "No other can run.")
                )

    def origin(self, samples: int) -> origins.Origin:
        """What a line says of it, with what each score costs."""
        similarity = name_of(self.similarity)
        named = {SAMPLES: f"{samples} samples", SIMILARITY: f"{SIMILARITY} by {similarity}"}
        costs = {k: ", ".join(sorted(named.get(x, x) for x in v)) for k, v in self.needs.items()}
        found: origins.Origin = {origins.ESTIMATOR: ",".join(costs), "costs": costs}
        found["read_by"] = self.reader.rule(OpenQuestion("", "", ""))
        found |= {"num_samples": samples} if self.wants(SAMPLES) else {}
        return found | ({"similarity": similarity} if self.wants(SIMILARITY) else {})

    @property
    def asks_the_model(self) -> bool:
        return self.wants(MODEL) or (self.wants(SIMILARITY) and self.similarity == JUDGE)

    def with_model(
        self, model: LanguageModel | HostedModel | None, store: Store
    ) -> Callable[[Sequence[Case]], list[Line]]:
        """What gives each case its `confidence` and `scores`, or the reason that it has none.

        The similarity is loaded now, so that it cannot fail after the long work.
        """
        given = self.similarity if self.wants(SIMILARITY) else WORDS
        similarity = similarity_named(given, model, store)

        def fields(cases: Sequence[Case]) -> list[Line]:
            if not cases:
                return []
            evidence = Evidence(cases, similarity, model, store)
            for name in sorted(set().union(*(each.reads() for each in self.estimators))):
                evidence.read(name)  # Models run now, outside double precision.
            scores, confidence = _computed(self.estimators, evidence)
            rows, failed = zip(*scores.values(), confidence, strict=True), similarity.failed
            return [
                _without("its answers could not be compared")
                if case.question.text in failed
                else _fields(dict(zip(scores, row, strict=False)), row[-1])
                for case, row in zip(cases, rows, strict=True)
            ]

        return fields


@in_double_precision()
def _computed(
    estimators: Sequence[Estimator], evidence: Evidence
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    answers = Answers(lambda name: jnp.asarray(evidence.read(name)))
    scores, confidences = {}, []
    for each in estimators:
        with _blaming(each):
            scores[each.name] = own = np.asarray(each.function(answers), float)
            confidences.append(shown := np.asarray(each.as_confidence(jnp.asarray(own))))
            if not ((shown >= 0) & (shown <= 1))[np.isfinite(own)].all():
                raise ValueError("its as_confidence must give values from 0 to 1")
    return scores, confidences[0]


def _fields(scores: dict[str, float], confidence: float) -> Line:
    if lacking := [name for name, score in scores.items() if not np.isfinite(score)]:
        return _without(f"{lacking[0]} gave it no finite score")
    # Scores that are equal but for rounding must tie.
    return {
        "confidence": float(confidence),
        "scores": {k: float(f"{x:.12g}") for k, x in scores.items()},
    }


def _without(reason: str) -> Line:
    return {"confidence": None, "no_confidence": reason}


def can_run(name: str, at_hand: Collection[str]) -> bool:
    return _needs(ESTIMATORS[name]) <= {SIMILARITY, *at_hand}


def _needs(estimator: Estimator) -> set[str]:
    with _blaming(estimator):
        return set().union(*(NEEDS[name] for name in estimator.reads()))


@contextlib.contextmanager
def _blaming(estimator: Estimator) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        raise UserError(
            f"The estimator {estimator.name} fails: {type(error).__name__}: {first_line(error)}."
        ) from None


def _named(given: Any) -> Iterable[Estimator]:
    """A file is run, so name only one that you trust."""
    if isinstance(given, str) and not given.lower().endswith(".py"):
        if (name := given.lower().replace("-", "_")) in ESTIMATORS:
            return [ESTIMATORS[name]]
        hint = f" Did you mean {near}?" if (near := nearest(name, ESTIMATORS)) else ""
        raise UserError(
            f"`estimator={given!r}` is not a Python file, nor one of {', '.join(ESTIMATORS)}.{hint}"
        )
    found: Any = [given]
    if isinstance(given, str):
        path = files.local_path(given)
        found = files.run_python(path).get("ESTIMATORS") if path.is_file() else None
        if not found or not isinstance(found, list | tuple):
            raise UserError(f"{path} must set ESTIMATORS = [catto.Estimator(NAME, FUNCTION)].")
    for each in found:
        if not isinstance(each, Estimator) or not re.fullmatch(r"[a-z][a-z0-9_]*", str(each.name)):
            raise UserError(
                f"`estimator` holds {each!r:.80}. Make it a catto.Estimator(NAME, FUNCTION), with "
                "a name of small letters, digits and underscores."
            )
        if ESTIMATORS.get(each.name, each) != each:
            raise UserError(
                f"The estimator {each.name} has a built-in one's name. Give it another."
            )
    return found


def as_the_calibrator_asks(settings: _Settings, calibrator: FittedCalibrator | None) -> _Settings:
    """With the estimators that it reads and their similarity, unless others are given.

    A calibrator's file must make nothing run or load, so the user's own must be given again.
    """
    if not calibrator or origins.ESTIMATOR not in calibrator.asked:
        return settings
    own: dict[str, Any] = {"estimator": calibrator.estimators}
    own |= {name: str(calibrator.asked.get(name, "")) for name in ("similarity", "answer_pattern")}
    own = {name: value for name, value in own.items() if not getattr(settings, name)}
    code = [("estimator", name) for name in own.get("estimator", ()) if name not in ESTIMATORS]
    if own.get("similarity", "") not in ("", WORDS, JUDGE):
        code.append(("similarity", own["similarity"].removeprefix(FUNCTION)))
    for setting, name in code:
        raise UserError(f"{calibrator} was fitted on {name}. Give it again as `{setting}`.")
    return dataclasses.replace(settings, **own)  # type: ignore[type-var]
