"""What `generate` does around the sampler: the questions as they are asked, and graded lines."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from catto_jax.data.readers.open_questions import as_asked, read_open_questions
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.grading.grader import Graded, Grader
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.judge import grader_for
from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.inference.responses import Responses, respond, sampling
from catto_jax.inference.settings import GenerateSettings
from catto_jax.predictions import origins
from catto_jax.predictions.samples import sureness
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE, Store

Line = dict[str, Any]
Found = Sequence[tuple[OpenQuestion, Responses]]

_log = logging.getLogger(__name__)


class ToAnswer(NamedTuple):
    """A source, read and checked."""

    options: GenerateSettings
    records: list[OpenQuestion]  # With their shots.
    grader: Grader
    decodings: dict[str, Decoding]

    @classmethod
    def read(cls, options: GenerateSettings) -> "ToAnswer":
        questions = as_asked(read_open_questions(options.data, options), options, options.shot_data)
        grader, decodings = grader_for(questions, options), {"samples": _decoding(options)}
        if decodings["samples"].samples > 1 and any(map(grader.can_grade, questions)):
            decodings["greedy"] = Decoding(options.max_new_tokens)
        return cls(options, questions, grader, decodings)

    def responses(
        self,
        model: LanguageModel | HostedModel,
        store: Store = NO_STORE,
        amateur: LanguageModel | None = None,
    ) -> list[Responses]:
        options = self.options
        whole = respond(
            model,
            self.records,
            self.decodings,
            store,
            seed=options.seed,
            one_line=options.one_line,
            batch_size=options.batch_size,
            amateur=amateur,
        )
        return [_before(each, options.stop.replace(r"\n", "\n")) for each in whole]

    def origins(self, model: str) -> list[origins.Origin]:
        """For each question's line, from the model's identity."""
        both = zip(
            self.records, origins.of_questions(model, self.options, self.records), strict=True
        )
        return [origin | self.grader.origin(question) for question, origin in both]

    def lines(self, responses: Sequence[Responses], store: Store = NO_STORE) -> list[Line]:
        return answer_lines([*zip(self.records, responses, strict=True)], self.grader, store)


def _before(responses: Responses, stop: str) -> Responses:
    samples = {name: [x.before(stop) for x in each] for name, each in responses.samples.items()}
    return dataclasses.replace(responses, samples=samples)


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


def count_faults(questions: Sequence[OpenQuestion], lines: Sequence[Line]) -> dict[str, int]:
    """Also logs each count, with its first case."""
    places: dict[str, list[str]] = {"skipped": [], "unread": [], "cut": [], "ungraded": []}
    for question, line in zip(questions, lines, strict=True):
        if "skipped" in line:
            places["skipped"].append(f"{question.where}: {line['skipped']}")
            continue
        if "ungraded" in line:
            places["ungraded"].append(f"{question.where}: {line['ungraded']}")
        for sample in line.get("samples", [line]):
            for name, applies in (("unread", sample["answer"] is None), ("cut", "cut" in sample)):
                places[name] += [f"{question.where}: {sample['text'][:80]!r}"] * applies
    what = {
        "skipped": "row(s) were skipped",
        "unread": "response(s) hold no answer, and count as wrong",
        "cut": "response(s) were cut at `max_new_tokens`",
        "ungraded": "row(s) could not be graded, and are in no figure",
    }
    for name in filter(places.get, places):
        _log.warning("%d %s (first: %s).", len(places[name]), what[name], places[name][0])
    if unsure := [(q, x) for q, x in zip(questions, lines, strict=True) if "no_confidence" in x]:
        first = f"{unsure[0][0].where}: {unsure[0][1]['no_confidence']}"
        _log.warning("%d row(s) have no confidence (first: %s).", len(unsure), first)
    return {name: len(at) for name, at in places.items()}


def _decoding(options: GenerateSettings) -> Decoding:
    if options.amateur_model and not options.contrastive:
        raise UserError("`amateur_model` is for `contrastive`. Add that flag, or leave this out.")
    if options.num_beams > 1 or options.contrastive:
        if options.num_samples > 1 or (options.num_beams > 1 and options.contrastive):
            raise UserError("Choose one of `num_samples`, `num_beams` and `contrastive`.")
        return Decoding(
            options.max_new_tokens, beams=options.num_beams, contrastive=options.contrastive
        )
    if options.num_samples > 1 and not options.temperature:
        _log.warning("At `temperature=0` all samples are alike, so one is drawn.")
    return sampling(
        options.max_new_tokens,
        options.num_samples,
        options.temperature,
        options.top_k,
        options.top_p,
    )


def answer_entry(sample: Sample, graded: Graded) -> Line:
    return {"text": sample.text} | graded.fields() | ({"cut": True} if sample.cut else {})
