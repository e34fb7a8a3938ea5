"""A whole run, from its setup to a model and a report."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from catto_jax.benchmarks import named_entries
from catto_jax.data.examples import Tally
from catto_jax.inference.loading import LanguageModel
from catto_jax.models import weights
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.hub import open_files
from catto_jax.models.sharding import describe_mesh
from catto_jax.options import flagfile
from catto_jax.reports import overlays
from catto_jax.reports.page import write_report
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.evaluation import stored_results
from catto_jax.training.folder import Record, RunFolder, with_former_slices
from catto_jax.training.job import Job, prepare_job, read_inputs
from catto_jax.training.loop import Loop
from catto_jax.training.optimizers import AdamW
from catto_jax.training.recipe import Setup
from catto_jax.training.symptoms import symptoms
from catto_jax.training.trained import trained_model

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """What `catto.train` returns.

    Attributes:
        model: The trained model, with any LoRA adapters merged in.
        history: A dict for each update: the lines of `metrics.jsonl`.
        evaluations: For each held-out set, its figures "before" and "after".
        summary: What `catto train` prints.
        folder: Where the run is stored, if it was given an `output_dir`. Of several processes,
            only the first reads the history and the evaluations from there.
    """

    model: LanguageModel
    history: list[dict[str, Any]]
    evaluations: dict[str, dict[str, Summary]]
    summary: dict[str, Any]
    folder: RunFolder | None

    def __repr__(self) -> str:
        return f"Run(model={self.model.name!r}, updates={len(self.history)})"

    def plot(self) -> Figure:
        """The loss, each term, and confidence beside accuracy, over the updates."""
        return overlays.run_curves(self.history)


def train(setup: Setup, *, read_model: bool = False) -> Run:
    """Starts the run, or resumes the one in its folder.

    A finished run's weights are read when they are used or, with `read_model`, at once: a caller
    who keeps the result may later extend the run, which replaces them.
    """
    with contextlib.ExitStack() as held:
        with hosts.sharing_errors():
            folder = RunFolder(name) if (name := setup.options.output_dir) else None
            old = folder.record() if folder else None
            setup = _as_begun(old, setup)
            inputs = read_inputs(setup, old)
            old = held.enter_context(folder.claimed()) if folder else None
            job = prepare_job(setup, inputs, folder, old)
        if folder and hosts.on_leader(lambda: _is_finished(job, folder, old)):
            _log.info("%s is finished.", folder.path)
            model = trained_model(job, folder, None)
            is_exported = job.options.save_model and not files.is_remote(folder.path)
            if read_model and (is_exported or folder.saved_step):
                _ = model.open().weights
            return _result(job, folder, model, *_stored(job, folder))
        return _run(job, folder, new=not old)


def check_resume(setup: Setup, folder: RunFolder, old: Record) -> None:
    """Refuses what `train` would refuse of this folder, and trains nothing."""
    setup = _as_begun(old, setup)
    prepare_job(setup, read_inputs(setup, old), folder, old)


def _as_begun(old: Record | None, setup: Setup) -> Setup:
    """With the run's own dtype, and its own reading of a ready-made set's slices."""
    if not old:
        return setup
    model, options, former = setup.model, setup.options, with_former_slices(setup.options)
    if model.options.dtype == "auto":
        model = model.with_options(dtype=old.options.dtype)
    train_data, sets = setup.train_data, dict(setup.eval_data)
    if options.train_data != former.train_data == old.options.train_data:
        train_data = former.train_data
        options = dataclasses.replace(options, train_data=train_data)
    entries = list(options.eval_data)
    for i, (name, entry) in enumerate(zip(sets, former.eval_data, strict=True)):
        if entries[i] != entry and entry in old.options.eval_data and isinstance(sets[name], str):
            entries[i], sets[name] = entry, entry.partition("=")[2]
    options = dataclasses.replace(options, eval_data=tuple(entries))
    return dataclasses.replace(
        setup, model=model, options=options, train_data=train_data, eval_data=sets
    )


def _is_finished(job: Job, folder: RunFolder, old: Record | None) -> bool:
    """Whether the folder holds all that the command would write. The report is written last."""
    if not old or not folder.report.exists():
        return False
    new, was, saved = job.options, old.options, folder.saved_step
    trained = new.max_steps == was.max_steps and saved in (0, new.max_steps)
    exported = was.save_model and was.export_dtype == new.export_dtype and folder.model.exists()
    results = stored_results(folder.evaluations, job, new.max_steps)
    measured = all({0, new.max_steps} <= each.keys() for each in results.values())
    if trained and measured and (exported or not new.save_model):
        return True
    if not saved:
        raise UserError(
            f"{folder.path} is finished, and its checkpoints are gone, so it cannot be trained, "
            "measured or exported further. Name another --output_dir."
        )
    return False


def _run(job: Job, folder: RunFolder | None, new: bool) -> Run:
    if folder:
        hosts.on_leader(lambda: _begin(job, folder, new))
    job = dataclasses.replace(job, spec=checked_attention(job.spec))
    options, notes = job.options, _log_notes(job)
    loop = Loop(job, folder)
    model, history, results = loop.run(), loop.history, loop.evaluations.results
    del loop  # With the optimiser's state, which an export has no room for.
    if job.feed.streams:
        notes += _logged([_of_tally(job.feed.tally, "Read since this start, from ")])
    if not folder:
        trained = trained_model(job, None, model)
        return _result(job, None, trained, history, results)

    if options.save_model:
        description = open_files(str(folder.description))
        weights.export(model, description, folder.model, options.export_dtype)
    run = _result(job, folder, trained_model(job, folder, model), *_stored(job, folder))
    hosts.on_leader(
        lambda: write_report(
            folder.report,
            title=f"Training run: {folder.path.resolve().name}",
            notes=[*notes, *symptoms(run.history, options).values()],
            evaluations=run.evaluations,
            runs={"run": run.history} if run.history else {},
            flags=flagfile.render(options),
        )
    )
    return run


def _begin(job: Job, folder: RunFolder, new: bool) -> None:
    model, record, text = job.setup.model, job.record, job.setup.own.text
    files.remove(folder.report)
    if new:
        files.remove(folder.evaluations)
        with files.staged(folder.description) as scratch:
            weights.save_description(model.source, model.encoder.tokenizer, scratch)
    if text is not None:
        files.write_text(folder.terms, text)
        if not files.is_remote(folder.path):  # So the saved flags outlive edits to the original.
            options = dataclasses.replace(job.options, terms=str(folder.terms.absolute()))
            record = record._replace(options=options)
    folder.write(_with_saved_sets(job, folder, record))


def _with_saved_sets(job: Job, folder: RunFolder, record: Record) -> Record:
    """The run keeps each set's settings, with absolute paths, and its flags name those files."""
    entries = named_entries(record.options.eval_data)
    for name, flags in job.set_flags.items():
        files.write_text(path := folder.sets / f"{name}.cfg", flags)
        if not files.is_remote(path):
            entries[name] = str(path.absolute())
    named = tuple(f"{name}={entry}" for name, entry in entries.items())
    return record._replace(options=dataclasses.replace(record.options, eval_data=named))


def _stored(
    job: Job, folder: RunFolder
) -> tuple[list[dict[str, Any]], dict[str, dict[int, Summary]]]:
    if not hosts.is_leader():
        return [], {}
    steps = job.options.max_steps
    return folder.history(steps), stored_results(folder.evaluations, job, steps)


def _result(
    job: Job,
    folder: RunFolder | None,
    model: LanguageModel,
    history: list[dict[str, Any]],
    results: Mapping[str, Mapping[int, Summary]],
) -> Run:
    options, last = job.options, history[-1] if history else {}
    evaluations = {
        name: {"before": by_step[0], "after": by_step[options.max_steps]}
        for name, by_step in results.items()
    }
    summary = {
        "model": str(folder.model) if folder and options.save_model else None,
        "report": str(folder.report) if folder else None,
        "step": last.get("step"),
        "loss": last.get("loss"),
        # These two are printed by every run. A term that was not computed has no value.
        "dpo_loss": None,
        "calibration_loss": 0.0 if options.calibration == "none" else None,
        **{name: value for name, value in last.items() if name.endswith("_loss")},
        "eval": {
            name: {when: _printed(summary) for when, summary in both.items()}
            for name, both in evaluations.items()
        },
    }
    return Run(model, history, evaluations, summary, folder)


def _printed(summary: Summary) -> Summary:
    """A set of pairs always prints DPO's figures: as null, if the run does not compute them."""
    of_dpo = ("dpo_loss", "rewards/accuracies", "rewards/margins") if "pairs" in summary else ()
    return figures(summary) | {name: None for name in of_dpo if name not in summary}


def _log_notes(job: Job) -> list[str]:
    """What the log and the report say of the run. A Python caller sees the warnings."""
    notes = [(logging.INFO, _describe(job))]
    if job.feed.streams:
        count = len(job.order.examples)
        notes += [(logging.INFO, f"{job.feed.tally.source}: {count:,} rows, streamed.")]
    else:
        notes += [_of_tally(job.feed.tally)]
    notes += [_of_tally(each.tally) for each in job.eval_sets]
    notes += [(logging.WARNING, warning) for warning in job.warnings]
    if isinstance(job.setup.optimizer, AdamW):
        notes += [(logging.WARNING, warning) for warning in job.schedule.warnings()]
    return _logged(notes)


def _of_tally(tally: Tally, opening: str = "") -> tuple[int, str]:
    return logging.WARNING if tally.places else logging.INFO, f"{opening}{tally}"


def _logged(notes: Sequence[tuple[int, str]]) -> list[str]:
    for level, note in notes:
        if hosts.is_leader():
            _log.log(level, "%s", note)
    return [note for _, note in notes]


def _describe(job: Job) -> str:
    options, spec = job.options, job.spec
    mesh = describe_mesh(spec.mesh)
    trained = f"LoRA rank {spec.lora_rank}" if spec.lora_rank else "all weights"
    trained += f" on the last {options.lora_layers} layers" if spec.trunk_layers else ""
    optimizer = "" if isinstance(job.setup.optimizer, AdamW) else ", by an optimizer from Python"
    return (
        f"{options.model}, {trained}: {job.schedule.describe()}, "
        f"{options.max_steps} updates of {options.batch_size} pairs{optimizer}. Computed in "
        f"{spec.dtype} on {spec.mesh.size} × {spec.mesh.devices.flat[0].device_kind} ({mesh}), in "
        f"rows of {job.shape.slots} slots, with {spec.attention} attention"
        f"{', rematerialised' if spec.remat else ''}."
    )
