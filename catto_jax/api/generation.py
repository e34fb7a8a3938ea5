"""`generate`: questions to answers with their confidence. Of samples, Confidence@k picks one."""

import collections
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from catto_jax.api.lines import Line, Lines
from catto_jax.api.models import AnyModel, local_or_hosted, name_of, second_model
from catto_jax.data.readers.open_questions import as_asked, read_open_questions
from catto_jax.data.readers.python_rows import Data, as_source, second_source
from catto_jax.data.records import OpenQuestion, Sample
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.responses import Responses, respond, sampling
from catto_jax.options import GenerateOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.grading import Graded, Grader
from catto_jax.reports.summary import figures, summarize
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

_log = logging.getLogger(__name__)


def generate(model: AnyModel, data: Data, **keywords: Any) -> Lines:
    """The model's answer to each question, with its confidence; of several samples, the surest.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder. With `base_url`,
            the name of a hosted model.
        data: Questions: a list of dicts, a `datasets.Dataset`, or a path or name.
        **keywords: The other flags of `catto generate`. With `output` the lines are also written
            there, and the same call resumes.

    Returns:
        A dict for each row, in order, which `evaluate` takes.
    """
    source, shots = as_source(data, "data"), second_source(keywords, "shot_data")
    amateur = second_model(keywords, "amateur_model")
    named = {"model": name_of(model), "data": str(source)}
    options = from_keywords(GenerateOptions, named | keywords)
    output = files.output_file(options.output, source, shots) if options.output else None
    questions = as_asked(read_open_questions(source, options), options, shots)
    grader, journal = Grader(questions, options), Journal.beside(output)
    decodings = {"samples": _decoding(options)}
    if decodings["samples"].samples > 1 and any(question.answers for question in questions):
        decodings["greedy"] = Decoding(options.max_new_tokens)
    writer, rescorer, weaker = local_or_hosted(model, options, keywords), None, None
    if isinstance(writer, LanguageModel):
        rescorer = Rescorer(writer, options.litcab) if options.litcab else None
        weaker = writer.open().partner(amateur, "amateur_model") if amateur else None
    responses = respond(
        writer,
        questions,
        decodings,
        journal,
        seed=options.seed,
        one_line=options.one_line,
        batch_size=options.batch_size,
        amateur=weaker,
    )
    responses = rescorer.responses(questions, responses) if rescorer else responses
    lines = [answer_line(*each, grader) for each in zip(questions, responses, strict=True)]
    if output:
        files.write_jsonl(output, lines)
    if not (options.base_url and any(each.skipped for each in responses)):
        journal.remove()
    result: dict[str, Any] = {
        "output": output and str(output),
        "rows": len(lines),
        **count_faults(questions, lines),
    }
    if graded := [line for line in lines if "correct" in line]:
        result["grade"] = ",".join(sorted({grader.rule(question) for question in questions}))
        result |= figures(summarize(outcomes_of_answers(graded)))
        result |= {"accuracy_of": _accuracies(graded)} if "greedy" in decodings else {}
    return Lines(lines, result)


def answer_line(question: OpenQuestion, responses: Responses, grader: Grader) -> Line:
    if responses.skipped:
        return {"id": question.id, "text": None, "confidence": None, "skipped": responses.skipped}
    found = {
        name: [answer_entry(sample, grader.grade(question, sample)) for sample in samples]
        for name, samples in responses.samples.items()
    }
    samples = found["samples"]
    # Confidence@k. A sample in which no answer was found is picked only if all are like it.
    best = max(samples, key=lambda sample: (sample["answer"] is not None, sample["confidence"]))
    line = {"id": question.id, **best, **({"samples": samples} if len(samples) > 1 else {})}
    return line | ({"greedy": found["greedy"][0]} if "greedy" in found else {})


def majority(samples: Sequence[Line]) -> Line:
    """The first sample with the commonest answer; of tied answers, the first that was given."""
    votes = collections.Counter(sample["answer"] for sample in samples)
    return max(samples, key=lambda sample: (sample["answer"] is not None, votes[sample["answer"]]))


def count_faults(questions: Sequence[OpenQuestion], lines: Sequence[Line]) -> dict[str, int]:
    """Also logs each count, with its first case."""
    places: dict[str, list[str]] = {"skipped": [], "unread": [], "cut": []}
    for question, line in zip(questions, lines, strict=True):
        if "skipped" in line:
            places["skipped"].append(f"{question.where}: {line['skipped']}")
            continue
        for sample in line.get("samples", [line]):
            for name, applies in (("unread", sample["answer"] is None), ("cut", "cut" in sample)):
                places[name] += [f"{question.where}: {sample['text'][:80]!r}"] * applies
    what = {
        "skipped": "row(s) were skipped",
        "unread": "response(s) hold no answer, and count as wrong",
        "cut": "response(s) were cut at --max_new_tokens",
    }
    for name in filter(places.get, places):
        _log.warning("%d %s (first: %s).", len(places[name]), what[name], places[name][0])
    return {name: len(at) for name, at in places.items()}


def _decoding(options: GenerateOptions) -> Decoding:
    if options.amateur_model and not options.contrastive:
        raise UserError("--amateur_model is for --contrastive. Add that flag, or leave this out.")
    if options.num_beams > 1 or options.contrastive:
        if options.num_samples > 1 or (options.num_beams > 1 and options.contrastive):
            raise UserError("Choose one of --num_samples, --num_beams and --contrastive.")
        return Decoding(
            options.max_new_tokens, beams=options.num_beams, contrastive=options.contrastive
        )
    if options.num_samples > 1 and not options.temperature:
        _log.warning("At --temperature=0 all samples are alike, so one is drawn.")
    return sampling(
        options.max_new_tokens,
        options.num_samples,
        options.temperature,
        options.top_k,
        options.top_p,
    )


def answer_entry(sample: Sample, graded: Graded) -> Line:
    entry = {"text": sample.text, "answer": graded.answer, "confidence": graded.confidence}
    entry |= {} if graded.correct is None else {"correct": graded.correct}
    return entry | ({"cut": True} if sample.cut else {})


def _accuracies(lines: Sequence[Line]) -> dict[str, float]:
    right = np.array([[sample["correct"] for sample in line["samples"]] for line in lines])
    each: dict[str, Any] = {
        "one_sample": right,
        "greedy": [line["greedy"]["correct"] for line in lines],
        "majority_vote": [majority(line["samples"])["correct"] for line in lines],
        "confidence_at_k": [line["correct"] for line in lines],
        "best_of_k": right.any(axis=1),
    }
    return {name: float(np.mean(values)) for name, values in each.items()}
