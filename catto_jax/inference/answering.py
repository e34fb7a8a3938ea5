"""What `generate` does around the sampler: the questions as they are asked, and graded lines."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from catto_jax.data.readers.open_questions import as_asked, read_open_questions
from catto_jax.data.records import OpenQuestion, Pair, Question, Sample
from catto_jax.grading.grader import Graded, Grader
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.estimation import Estimation, as_the_calibrator_asks
from catto_jax.inference.evidence import SAMPLES
from catto_jax.inference.judge import grader_for
from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses, prompt_as_read, respond, sampling
from catto_jax.inference.settings import GenerateSettings
from catto_jax.predictions import origins
from catto_jax.predictions.calibrator_files import FittedCalibrator
from catto_jax.predictions.returned import Line
from catto_jax.predictions.samples import sureness
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE, Store

Found = Sequence[tuple[OpenQuestion, Responses]]

_log = logging.getLogger(__name__)


class QuestionsToAnswer(NamedTuple):
    """The questions of `generate`, read and checked."""

    settings: GenerateSettings
    records: list[OpenQuestion]  # With their shots.
    grader: Grader
    decodings: dict[str, Decoding]
    estimation: Estimation | None = None

    @classmethod
    def read(
        cls, settings: GenerateSettings, calibrator: FittedCalibrator | None = None
    ) -> "QuestionsToAnswer":
        settings, fitted = (
            as_the_calibrator_asks(settings, calibrator),
            calibrator and calibrator.asked,
        )
        questions = as_asked(
            read_open_questions(settings.data, settings), settings, settings.shot_data
        )
        grader, decodings = grader_for(questions, settings), {"samples": _decoding(settings)}
        estimation = Estimation.of(settings, grader, fitted or {}) if settings.estimator else None
        reads_samples = estimation and estimation.wants(SAMPLES)
        if decodings["samples"].samples > 1:
            if reads_samples or any(map(grader.can_grade, questions)):
                decodings["greedy"] = Decoding(settings.max_new_tokens)
        elif estimation:
            estimation.refuse_lacking({SAMPLES: "Draw some, as with `num_samples=10`."})
        return cls(settings, questions, grader, decodings, estimation)

    def predict(self, model: LanguageModel | HostedModel, store: Store = NO_STORE) -> list[Line]:
        """A graded line for each question. What the store holds is not computed again."""
        settings, questions = self.settings, self.records
        rescorer, estimated = None, self.estimation and self.estimation.with_model(model, store)
        if isinstance(model, LanguageModel) and settings.litcab:
            rescorer = Rescorer(model, settings.litcab)
        responses = respond(
            model,
            questions,
            self.decodings,
            store,
            seed=settings.seed,
            one_line=settings.one_line,
            stop=settings.stop_text,
            batch_size=settings.batch_size,
            amateur=settings.amateur_model,
        )
        if rescorer:
            responses = rescorer.responses(questions, responses)
        lines = answer_lines([*zip(questions, responses, strict=True)], self.grader, store)
        if self.estimation and estimated:
            if by_greedy := self.estimation.wants(SAMPLES):
                lines = [*map(_of_greedy, lines)]
            cases = {
                i: self.estimation.case(questions[i], *_answer_and_samples(line, own, by_greedy))
                for i, (line, own) in enumerate(zip(lines, responses, strict=True))
                if not own.skipped and "no_confidence" not in line
            }
            for i, fields in zip(cases, estimated([*cases.values()]), strict=True):
                lines[i] |= fields
        return [
            {"id": each.id, "question": each.text, "prompt": prompt_as_read(model, each)} | line
            for each, line in zip(questions, lines, strict=True)
        ]

    def origins(self, model: str) -> list[origins.Origin]:
        """For each question's line, from the model's identity."""
        asked = origins.of_questions(model, self.settings, self.records)
        how = self.estimation.origin(self.settings.num_samples) if self.estimation else {}
        return [
            own | how | self.grader.origin(q) for q, own in zip(self.records, asked, strict=True)
        ]


def answer_lines(found: Found, grader: Grader, store: Store) -> list[Line]:
    """The `store` keeps a judge's replies."""
    grader.prepare(every_sample(found), store)
    return [_line(*each, grader) for each in found]


def every_sample(found: Found) -> list[tuple[OpenQuestion, Sample]]:
    return [(q, each) for q, own in found for group in own.samples.values() for each in group]


def _line(question: OpenQuestion, responses: Responses, grader: Grader) -> Line:
    if responses.skipped:
        return {"id": question.id, "text": None, "confidence": None, "skipped": responses.skipped}
    found = {
        name: [answer_entry(sample, grader.grade(question, sample)) for sample in samples]
        for name, samples in responses.samples.items()
    }
    samples = found["samples"]
    best = max(samples, key=sureness)  # Confidence@k.
    line = {"id": question.id, **best, **({"samples": samples} if len(samples) > 1 else {})}
    return line | ({"greedy": found["greedy"][0]} if "greedy" in found else {})


def _of_greedy(line: Line) -> Line:
    """Samples that are to confirm an answer must not have chosen it."""
    if "greedy" not in line:
        return line
    return {"id": line["id"], **line["greedy"], "samples": line["samples"]}


def _answer_and_samples(line: Line, responses: Responses, by_greedy: bool) -> list[Sample]:
    samples, entries = responses.samples["samples"], line.get("samples", [line])
    surest = samples[entries.index(max(entries, key=sureness))]
    return [responses.samples["greedy"][0] if by_greedy else surest, *samples]


def count_faults(questions: Sequence[OpenQuestion], lines: Sequence[Line]) -> dict[str, int]:
    """Also logs each count, with its first case."""
    samples = [
        (f"{question.where}: {sample['text'][:80]!r}", sample)
        for question, line in zip(questions, lines, strict=True)
        if "skipped" not in line
        for sample in line.get("samples", [line])
    ]
    unread = [place for place, sample in samples if sample["answer"] is None]
    cut = [place for place, sample in samples if "cut" in sample]
    noted = functools.partial(count_noted, questions, lines)
    counts = {
        "skipped": noted("skipped", "row(s) were skipped"),
        "unread": _count(unread, "response(s) hold no answer, and count as wrong"),
        "cut": _count(cut, "response(s) were cut at `max_new_tokens`"),
        "ungraded": noted("ungraded", "row(s) could not be graded, and are in no figure"),
    }
    noted("no_confidence", "row(s) have no confidence")
    return counts


def count_noted(
    records: Sequence[Pair | Question | OpenQuestion], lines: Sequence[Line], note: str, what: str
) -> int:
    """The lines that have the field `note`, which may hold a reason. It warns of any."""
    noted = [(x.where, line[note]) for x, line in zip(records, lines, strict=True) if note in line]
    return _count([f"{at}: {why}" if isinstance(why, str) else at for at, why in noted], what)


def _count(places: Sequence[str], what: str) -> int:
    if places:
        _log.warning("%d %s (first: %s).", len(places), what, places[0])
    return len(places)


def _decoding(settings: GenerateSettings) -> Decoding:
    if settings.amateur_model and not settings.contrastive:
        raise UserError("`amateur_model` is for `contrastive`. Add that, or leave this out.")
    if settings.num_beams > 1 or settings.contrastive:
        if settings.num_samples > 1 or (settings.num_beams > 1 and settings.contrastive):
            raise UserError("Choose one of `num_samples`, `num_beams` and `contrastive`.")
        return Decoding(
            settings.max_new_tokens, beams=settings.num_beams, contrastive=settings.contrastive
        )
    if settings.num_samples > 1 and not settings.temperature:
        _log.warning("At `temperature=0` all samples are alike, so one is drawn.")
    return sampling(
        settings.max_new_tokens,
        settings.num_samples,
        settings.temperature,
        settings.top_k,
        settings.top_p,
    )


def answer_entry(sample: Sample, graded: Graded) -> Line:
    return {"text": sample.text} | graded.fields() | ({"cut": True} if sample.cut else {})
