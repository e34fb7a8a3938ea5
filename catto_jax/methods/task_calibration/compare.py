"""One task's beliefs, decided in every way that task calibration is compared against."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from catto_jax.methods.task_calibration import sources
from catto_jax.methods.task_calibration.beliefs import Beliefs
from catto_jax.methods.task_calibration.deciders import Comparison, compare_deciders
from catto_jax.methods.task_calibration.settings import CompareSettings
from catto_jax.predictions import chance
from catto_jax.reports import page, plots, sections
from catto_jax.runtime import files, flag_files, folders
from catto_jax.runtime.errors import UserError
from catto_jax.tasks.catalogue import find_task
from catto_jax.tasks.kinds import AnswerOrAbstain, Classification, Task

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

_log = logging.getLogger(__name__)


def compare(options: CompareSettings) -> dict[str, Any]:
    task = find_task(options.task)
    options = dataclasses.replace(
        options, max_new_tokens=options.max_new_tokens or task.max_new_tokens
    )
    source, abstains = _source(task, options), isinstance(task, AnswerOrAbstain)
    with folders.claimed(options.output_dir, "compare") as folder:
        output = files.output_file(str(folder / _BELIEFS), options.predictions)
        beliefs, origin, skipped, warnings, unread = source(folder)
        found = compare_deciders(beliefs, task.costs(), with_bas=abstains)
        if isinstance(task, Classification):
            warnings = [*warnings, *chance.of_choices(beliefs.probs.argmax(1), beliefs.labels)]
        else:
            warnings = [*warnings, *chance.of_answers(beliefs.labels)]
        result = {
            "report": str(folder / "report.html"),
            "n": len(beliefs.ids),
            "skipped": skipped,
            "unread": unread,
            "unread_charge": sources.unread_charge(task),
            **found.result(),
            "warnings": warnings,
        }
        _write_beliefs(output, beliefs, abstains)
        if options.predictions or options.beliefs == "exact":
            files.remove(folder / "responses.jsonl")  # An earlier command's, of other beliefs.
        files.write_json(folder / "results.json", {"format_version": 1} | result)
        for warning in warnings:
            _log.warning("%s", warning)
        _write_report(folder / "report.html", options, found, [f"{origin} {_METHOD}", *warnings])
    return result


def _source(task: Task, options: CompareSettings) -> sources.Source:
    if options.predictions:
        if options.model or options.data:
            raise UserError("`predictions` takes the place of `model` and `data`. Give one kind.")
        return sources.predicted(task, options)
    for name in ("model", "data"):
        if not getattr(options, name):
            raise UserError(f"`{name}` is required, unless `predictions` gives the beliefs.")
    return (sources.exact if options.beliefs == "exact" else sources.sampled)(task, options)


def _write_beliefs(path: Path, beliefs: Beliefs, abstains: bool) -> None:
    sizes = np.bincount(beliefs.owners, minlength=len(beliefs.ids)).tolist()
    ids = [
        id_ if size == 1 else f"{id_}/{n}"
        for id_, size in zip(beliefs.ids, sizes, strict=True)
        for n in range(size)
    ]
    rows = zip(ids, beliefs.probs.tolist(), beliefs.labels.tolist(), strict=True)
    lines = (
        {"id": id_, "confidence": probs[1], "correct": bool(label)}
        if abstains
        else {"id": id_, "probs": probs, "label": label}
        for id_, probs, label in rows
    )
    files.write_jsonl(path, lines)


def _write_report(
    path: Path, options: CompareSettings, found: Comparison, notes: list[str]
) -> None:
    losses = {_NAMES[name]: summary for name, summary in found.losses.items()}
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
        sections.table({"raw beliefs": found.task_error}, {"tce": "Task calibration error"}),
        "TCE estimates how much loss calibration can save. The last row's difference from raw MBR "
        "is what it did save.",
    ]
    page.write_report(
        path,
        title=f"Deciding on {options.task}",
        notes=notes,
        evaluations={},
        runs={},
        more=[("Decisions", blocks), sections.evaluation_section("beliefs", found.summaries)],
        flags=flag_files.render(dataclasses.replace(options, base_url="")),
    )
