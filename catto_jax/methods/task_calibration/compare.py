"""`compare`: one task's beliefs, decided in every way that task calibration is compared against."""

import dataclasses
from collections.abc import Iterator

from matplotlib.figure import Figure

from catto_jax.methods import output
from catto_jax.methods.task_calibration import sources
from catto_jax.methods.task_calibration.deciders import compare_deciders
from catto_jax.methods.task_calibration.settings import CompareSettings
from catto_jax.predictions import chance
from catto_jax.predictions.returned import Line
from catto_jax.reports import plots, sections
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files
from catto_jax.runtime.settings import takes
from catto_jax.store import Store
from catto_jax.tasks.catalogue import find_task
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification

_NAMES = {
    "constant": "Best constant decision",
    "greedy": "Greedy",
    "beam": "Beam search",
    "contrastive": "Contrastive decoding",
    "mbr": "MBR on raw beliefs",
    "most_probable": "Most probable calibrated class",
    "temperature": "MBR after temperature scaling",
    "decision": "MBR after decision calibration",
    "task_calibrated": "Task-calibrated MBR",
}
_METHOD = (
    "Every calibrator is fitted on four folds of the questions and judged on the fifth. The "
    "constant decision is the best one in hindsight."
)
_BELIEFS = "beliefs.jsonl"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        summary: What the command prints. Under "methods" is each way to decide, with its loss.
        beliefs: The raw beliefs as predictions, which `calibrate` and `decide` take.
        responses: For each question, its texts by decoding. Empty unless the beliefs are samples'.
    """

    summary: Summary
    beliefs: list[Line] = dataclasses.field(repr=False)
    responses: list[Line] = dataclasses.field(repr=False)

    def plot(self) -> Figure:
        """The mean loss of each way to decide, on its 95% interval."""
        return plots.intervals(_by_title(self.summary["methods"]), "loss")


@takes(CompareSettings)
def compare(settings: CompareSettings) -> Comparison:
    """On one task, the loss of task-calibrated MBR beside that of the other ways to decide.

    `model` may be a loaded model, `data` and `predictions` rows or a frame, and `task` one that you
    made from `catto.tasks`. With `output_dir` it writes a report there, and keeps the model's
    responses for the next call.
    """
    task = find_task(settings.task)
    settings = dataclasses.replace(
        settings,
        task=settings.task if isinstance(settings.task, str) else type(task).__name__,
        max_new_tokens=settings.max_new_tokens or task.max_new_tokens,
    )
    # The input is checked before any folder is made.
    predicted = sources.predicted(task, settings) if settings.predictions else None
    questions = [] if predicted else sources.read_questions(task, settings)
    with output.output_folder(settings.output_dir, "compare") as folder:
        if folder:
            files.output_file(str(folder / _BELIEFS), settings.predictions)
        ask = sources.exact if settings.beliefs == "exact" else sources.sampled
        beliefs = predicted or ask(task, questions, settings, Store(folder))

        abstains = isinstance(task, AnswerOrAbstain)
        found = compare_deciders(beliefs, task.costs(), with_bas=abstains)
        if isinstance(task, Classification):
            at_chance = chance.of_choices(beliefs.probs.argmax(axis=1), beliefs.labels)
        else:
            at_chance = chance.of_answers(beliefs.labels)
        warnings = output.warn([*beliefs.warnings, *at_chance])

        lines, responses = beliefs.lines(abstains), [*beliefs.responses]
        output.save(folder, {_BELIEFS: lines, "responses.jsonl": responses or None})
        title, notes = f"Deciding on {settings.task}", [f"{beliefs.origin} {_METHOD}", *warnings]
        summary: Summary = {
            "report": output.report(folder, settings, title, notes, _sections(found)),
            "n": len(beliefs.ids),
            "skipped": beliefs.skipped,
            "unread": dict(beliefs.unread),
            "unread_charge": task.unread_charge(),
            **found,
            "beliefs": {name: figures(each) for name, each in found["beliefs"].items()},
            "warnings": warnings,
        }
        output.save(folder, {"results.json": summary})
    return Comparison(summary, lines, responses)


def _by_title(losses: dict[str, Summary]) -> dict[str, Summary]:
    return {_NAMES[name]: summary for name, summary in losses.items()}


def _sections(found: Summary) -> Iterator[sections.Section]:
    losses = _by_title(found["methods"])
    headings = {
        "loss": "Mean loss",
        "against_constant": "Loss minus the best constant's",
        "against_greedy": "Loss minus greedy's",
        "against_mbr": "Loss minus raw MBR's",
    }
    blocks: list[sections.Block] = [
        sections.table(losses, headings),
        "Lower is better. Small figures are 95% intervals over questions; those of the "
        "differences are paired.",
        {"Mean loss": plots.intervals(losses, "loss")},
        sections.table({"raw beliefs": found}, {"tce": "Task calibration error"}),
        "TCE estimates how much loss calibration can save. The last row's difference from raw MBR "
        "is what it did save.",
    ]
    yield "Decisions", blocks
    yield sections.evaluation_section("beliefs", found["beliefs"])
