"""`generate`: questions to answers with their confidence. Of samples, Confidence@k picks one."""

from collections.abc import Sequence
from typing import Any

from catto_jax.inference.answering import QuestionsToAnswer, count_faults
from catto_jax.inference.calibrating import calibrated, check_calibrator
from catto_jax.inference.load import check_processes_agree, local_or_hosted
from catto_jax.inference.settings import GenerateSettings
from catto_jax.predictions import calibrator_files, origins
from catto_jax.predictions.arrays import outcomes_of_answers
from catto_jax.predictions.returned import Line, Lines
from catto_jax.predictions.samples import accuracy_of_picks
from catto_jax.reports.summary import figures, summarize
from catto_jax.runtime import files, hosts
from catto_jax.runtime.settings import takes
from catto_jax.store import Store


@takes(GenerateSettings)
def generate(settings: GenerateSettings) -> Lines:
    """The model's answer to each question, with its confidence; of several samples, the surest.

    It takes values as `score` does. A question may be a string, `judge_model` a loaded model, and
    `grade` a function of a question and a reply that returns True, False or None.

    Returns:
        A dict for each row, in order, which `evaluate` takes. Its `question` is what was asked.
        Its `prompt` is the text that the model read, with any shots and chat template; for a chat
        endpoint, the messages that were sent. With two samples' `text` it makes a pair to train on.
    """
    inputs = settings.data, settings.shot_data, settings.calibrator
    with hosts.sharing_errors():
        calibrator = calibrator_files.load(settings.calibrator) if settings.calibrator else None
        output = files.output_file(settings.output, *inputs) if settings.output else None
        questions = QuestionsToAnswer.read(settings)
        model = local_or_hosted(settings)
        check_processes_agree(model, questions.records)
    if calibrator:
        check_calibrator(calibrator, model, questions)

    store = Store.beside(output)
    lines = origins.stamped(questions.predict(model, store), questions.origins(model.identity))
    if calibrator:
        lines = calibrated(lines, calibrator)

    if output:
        hosts.on_leader(lambda: files.write_jsonl(output, lines))
    was_refused = settings.base_url and any("skipped" in line for line in lines)
    if not was_refused and not _lacks_verdicts(lines):  # Else a second try need ask only for those.
        store.clear()
    return Lines(lines, {"output": output and str(output), **_summary(questions, lines)})


def _lacks_verdicts(lines: Sequence[Line]) -> bool:
    replies = (x for line in lines for x in (*line.get("samples", [line]), line.get("greedy", {})))
    return any("ungraded" in each for each in replies)


def _summary(questions: QuestionsToAnswer, lines: Sequence[Line]) -> dict[str, Any]:
    summary: dict[str, Any] = {"rows": len(lines), **count_faults(questions.records, lines)}
    if graded := [line for line in lines if "correct" in line]:
        used = map(questions.grader.origin, questions.records)
        summary["grade"] = ",".join(sorted({each.get("grader", each["grade"]) for each in used}))
        summary |= figures(summarize(outcomes_of_answers(graded)))
        if "greedy" in questions.decodings:
            summary["accuracy_of"] = accuracy_of_picks(graded)
    return summary
