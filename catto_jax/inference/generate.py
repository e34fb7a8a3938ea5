"""`generate`: questions to answers with their confidence. Of samples, Confidence@k picks one."""

from typing import Any

from catto_jax.inference.answering import ToAnswer, count_faults
from catto_jax.inference.choosing import (
    local_or_hosted,
    ready_together,
)
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.rescoring import Rescorer
from catto_jax.inference.settings import GenerateSettings
from catto_jax.inference.stamping import Stamp
from catto_jax.predictions import calibrator_files
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.returned import Lines
from catto_jax.predictions.samples import accuracy_of_picks
from catto_jax.reports.summary import figures, summarize
from catto_jax.runtime import files, hosts
from catto_jax.runtime.settings import takes
from catto_jax.store import Store


@takes(GenerateSettings)
def generate(options: GenerateSettings) -> Lines:
    """The model's answer to each question, with its confidence; of several samples, the surest.

    It takes values as `score` does. A question may be a string, `judge_model` a loaded model, and
    `grade` a function of a question and a reply that returns True, False or None.

    Returns:
        A dict for each row, in order, which `evaluate` takes.
    """
    inputs, amateur = (options.data, options.shot_data, options.calibrator), options.amateur_model
    with hosts.sharing_errors():
        calibrator = calibrator_files.load(options.calibrator) if options.calibrator else None
        output = files.output_file(options.output, *inputs) if options.output else None
        _, questions, grader, decodings = content = ToAnswer.read(options)
        writer = local_or_hosted(options)
        ready_together(writer, questions)
    store, rescorer, weaker = Store.beside(output), None, None
    if isinstance(writer, LanguageModel):
        rescorer = Rescorer(writer, options.litcab) if options.litcab else None
        weaker = writer.open().partner(amateur, "amateur_model") if amateur else None
    stamp = Stamp(writer, content, calibrator)
    responses = content.responses(writer, store, weaker)
    responses = rescorer.responses(questions, responses) if rescorer else responses
    lines = stamp(content.lines(responses, store))
    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    was_refused = options.base_url and any(each.skipped for each in responses)
    replies = (x for line in lines for x in (*line.get("samples", [line]), line.get("greedy", {})))
    if not was_refused and not any("ungraded" in each for each in replies):
        store.clear()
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
