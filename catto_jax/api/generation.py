"""`generate`: questions to answers with their confidence. Of samples, Confidence@k picks one."""

from collections.abc import Sequence
from typing import Any, cast

from catto_jax.api.lines import Lines
from catto_jax.api.models import AnyModel, local_or_hosted, name_of, ready_together, second_model
from catto_jax.api.stamping import Stamp, given_calibrator
from catto_jax.data.readers.python_rows import Data, as_source, second_source
from catto_jax.inference.answering import ToAnswer, count_faults
from catto_jax.inference.journal import Journal
from catto_jax.inference.judge import GradingObjects
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.options import GenerateOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.options.ready_made import with_ready_made_flags
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.samples import accuracy_of_picks
from catto_jax.reports.summary import figures, summarize
from catto_jax.runtime import files, hosts


def generate(model: AnyModel, data: Data | Sequence[str], **keywords: Any) -> Lines:
    """The model's answer to each question, with its confidence; of several samples, the surest.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder. With `base_url`,
            the name of a hosted model.
        data: Questions: a list of dicts or of strings, a `datasets.Dataset`, or a path or name.
        **keywords: The other flags of `catto generate`. With `output` the lines are also written
            there, and the same call resumes. `calibrator` may be what `calibrate` returned.
            `grade` may be a function of a question and a reply that returns True, False or None,
            and `judge_model` a loaded model.

    Returns:
        A dict for each row, in order, which `evaluate` takes.
    """
    if isinstance(data, list | tuple):
        data = [{"question": row} if isinstance(row, str) else row for row in data]
    source, shots = as_source(cast(Data, data), "data"), second_source(keywords, "shot_data")
    amateur = second_model(keywords, "amateur_model")
    calibrator, grading = given_calibrator(keywords), GradingObjects.take(keywords)
    named = {"model": name_of(model), "data": str(source)}
    options = from_keywords(
        GenerateOptions, with_ready_made_flags(GenerateOptions, named | keywords)
    )
    shots = shots or options.shot_data
    inputs = source, shots, options.calibrator
    with hosts.sharing_errors():
        output = files.output_file(options.output, *inputs) if options.output else None
        _, questions, grader, decodings = content = ToAnswer.read(source, shots, options, grading)
        writer = local_or_hosted(model, options, keywords)
        ready_together(writer, questions)
    journal, rescorer, weaker = Journal.beside(output), None, None
    if isinstance(writer, LanguageModel):
        rescorer = Rescorer(writer, options.litcab) if options.litcab else None
        weaker = writer.open().partner(amateur, "amateur_model") if amateur else None
    stamp = Stamp(writer, content, calibrator)
    responses = content.responses(writer, journal, weaker)
    responses = rescorer.responses(questions, responses) if rescorer else responses
    lines = stamp(content.lines(responses, journal))
    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    was_refused = options.base_url and any(each.skipped for each in responses)
    replies = (x for line in lines for x in (*line.get("samples", [line]), line.get("greedy", {})))
    if not was_refused and not any("ungraded" in each for each in replies):
        journal.remove()
    result: dict[str, Any] = {
        "output": output and str(output),
        "rows": len(lines),
        **count_faults(questions, lines),
    }
    if graded := [line for line in lines if "correct" in line]:
        used = (grader.origin(question) for question in questions)
        result["grade"] = ",".join(sorted({each.get("grader", each["grade"]) for each in used}))
        result |= figures(summarize(outcomes_of_answers(graded)))
        if "greedy" in decodings:
            result["accuracy_of"] = accuracy_of_picks(graded)
    return Lines(lines, result)
