"""A whole run, from its settings to a model and a report."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.set_names import NamedSet
from catto_jax.inference.sets import is_given_as_settings
from catto_jax.models import weights
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.decoder import Model
from catto_jax.models.hub import open_files
from catto_jax.models.sharding import describe_mesh
from catto_jax.reports import drift, overlays, sections
from catto_jax.reports.page import write_report
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files, flag_files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import takes
from catto_jax.training.evaluation import Predictions, Results, stored_predictions, stored_results
from catto_jax.training.folder import RunFolder
from catto_jax.training.job import Job
from catto_jax.training.loop import make_updates
from catto_jax.training.optimizers import AdamW
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.probe import Probe, lacks_temperature, shared_probe, temperature_of
from catto_jax.training.programs import Program
from catto_jax.training.settings import TrainSettings
from catto_jax.training.trained import trained_model

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """What `catto.train` returns.

    Attributes:
        model: The trained model, with any LoRA adapters and any temperature merged in.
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
    _predictions: Predictions

    def predictions(self, name: str, when: str = "after") -> list[dict[str, Any]]:
        """Those for a held-out set of questions, "before" or "after", as `evaluate` takes them."""
        if when not in self.evaluations.get(name, ()):
            raise UserError(f"Name one of {[*self.evaluations]}, and then 'before' or 'after'.")
        step = (self.summary["step"] or 0) if when == "after" else 0
        if self.folder:
            return stored_predictions(self.folder.evaluations, name, step)
        return self._predictions[name, step]

    def __repr__(self) -> str:
        return f"Run(model={self.model.name!r}, updates={len(self.history)})"

    def plot(self) -> Figure:
        """The loss, each term, and confidence beside accuracy, over the updates."""
        return overlays.run_curves(self.history)


@takes(TrainSettings)
def train(settings: TrainSettings) -> Run:
    """Trains a copy of the model, with DPO and a calibration term unless keywords say otherwise.

    A model may be what `load` returned, or a run's `.model`. Data may be a list of dicts or a
    `datasets.Dataset`. `eval_data` is one held-out set, or a dict of them by name. A set is data,
    a flag file, a ready-made set such as "@mmlu[:100]", or a dict of `data` and its own settings.
    `terms` may be a list, and `optimizer` any Optax transformation. With `output_dir` the run is
    stored there, and the same call resumes it. Without, nothing is written.

    Returns:
        The trained `.model`, the `.history` of its updates, and its `.evaluations`.
    """
    return run_training(settings, read_model=True)


def run_training(
    settings: TrainSettings, *, spare: Sequence[Program] = (), read_model: bool = False
) -> Run:
    """Starts the run, or resumes the one in its folder. `spare` is as for `Job`.

    A finished run's weights are read when they are used or, with `read_model`, at once: a caller
    who keeps the result may later extend the run, which replaces them.
    """
    with contextlib.ExitStack() as claims:
        with hosts.sharing_errors():
            job = Job(settings, claims=claims, spare=spare)
        if (folder := job.folder) and hosts.on_leader(lambda: _is_finished(job)):
            _log.info("%s is finished.", folder.path)
            run = _stored_run(job, folder, None)
            is_exported = job.settings.save_model and not files.is_remote(folder.path)
            if read_model and (is_exported or folder.saved_step):
                _ = run.model.open().weights
            return run
        return _run(job)


def _is_finished(job: Job) -> bool:
    """Whether the folder holds all that the run would write. The report is written last."""
    if not (folder := job.folder) or not (old := job.begun) or not folder.report.exists():
        return False
    new, was, saved = job.settings, old.settings, folder.saved_step
    trained = new.max_steps == was.max_steps and saved in (0, new.max_steps)
    trained &= new.match_confidence == was.match_confidence and not lacks_temperature(folder, new)
    exported = was.save_model and was.export_dtype == new.export_dtype and folder.model.exists()
    results = stored_results(folder.evaluations, job, new.max_steps)
    measured = all(len(results.get(n, ())) == len(job.eval_sets) for n in (0, new.max_steps))
    if trained and measured and (exported or not new.save_model):
        return True
    if not saved:
        raise UserError(
            f"{folder.path} is finished, and its checkpoints are gone, so it cannot be trained, "
            "measured or exported further. Name another `output_dir`."
        )
    return False


def _run(job: Job) -> Run:
    if folder := job.folder:
        hosts.on_leader(lambda: _begin(job, folder))
    job.spec = checked_attention(job.spec)
    settings, notes, tally = job.settings, _log_notes(job), job.feed.tally
    model, history, evaluations, probe = make_updates(job)
    if job.feed.streams:
        notes.append(_logged(f"Read since this start, from {tally}", warns=bool(tally.places)))
    if not folder:
        run = _result(job, model, probe, history, evaluations.results, evaluations.predictions)
        _drift_section(run, probe)
        return run

    if settings.save_model:
        description = open_files(str(folder.description))
        dtype, temperature = settings.export_dtype, temperature_of(probe)
        weights.export(model, description, folder.model, dtype, temperature=temperature)
    run = _stored_run(job, folder, model)
    hosts.on_leader(
        lambda: write_report(
            folder.report,
            title=f"Training run: {folder.path.resolve().name}",
            notes=[*notes, *job.schedule.monitor.warnings(run.history).values()],
            sections=[
                *_drift_section(run, probe),
                *(sections.evaluation_section(*each) for each in run.evaluations.items()),
                *([sections.training_section({"run": run.history})] if run.history else []),
            ],
            flags=flag_files.render(job.record.settings),
        )
    )
    return run


def _drift_section(run: Run, probe: Probe | None) -> list[sections.Section]:
    """Its sentences are logged too."""
    if not (found := _drift(run.history, probe)):
        return []
    _logged(" ".join(drift.sentences(*found)))
    return [drift.section(*found)]


def _drift(
    history: list[dict[str, Any]], probe: Probe | None
) -> tuple[dict[str, float], str] | None:
    """The log's figures come first, since a pair is measured there before it is learned."""
    logged = drift.of_history(history)
    if not probe:
        return logged
    figures, where = logged or (probe.figures, "responses of its first training pairs")
    return figures | ({"temperature": probe.temperature} if probe.temperature else {}), where


def _begin(job: Job, folder: RunFolder) -> None:
    """The run keeps its terms and each set's settings, so its flags outlive edits to those."""
    settings, is_local = job.record.settings, not files.is_remote(folder.path)
    files.remove(folder.report)
    if not job.begun:
        files.remove(folder.evaluations)
        files.remove(folder.probe)
        folder.describe(job.start)
    if (text := OwnTerms.of(job.settings).text) is not None:
        files.write_text(folder.terms, text)
        if is_local:
            settings = dataclasses.replace(settings, terms=str(folder.terms.absolute()))
    named = {each.name: each for each in settings.eval_data}
    with_own = {x.name for x in job.settings.eval_data if is_given_as_settings(x.definition)}
    for each in (each for each in job.eval_sets if each.name in with_own):
        files.write_text(path := folder.sets / f"{each.name}.cfg", each.as_flag_file())
        if is_local:
            named[each.name] = NamedSet(each.name, str(path.absolute()))
    settings = dataclasses.replace(settings, eval_data=[*named.values()])
    folder.write(job.record._replace(settings=settings))


def _stored_run(job: Job, folder: RunFolder, in_hand: Model | None) -> Run:
    steps, probe = job.settings.max_steps, shared_probe(folder, job.settings)
    if not hosts.is_leader():
        return _result(job, in_hand, probe, [], {}, {})
    results = stored_results(folder.evaluations, job, steps)
    return _result(job, in_hand, probe, folder.history(steps), results, {})


def _result(
    job: Job,
    in_hand: Model | None,
    probe: Probe | None,
    history: list[dict[str, Any]],
    results: Results,
    predictions: Predictions,
) -> Run:
    settings, folder, last = job.settings, job.folder, history[-1] if history else {}
    evaluations = {
        name: {"before": before, "after": results[settings.max_steps][name]}
        for name, before in results.get(0, {}).items()
    }
    summary = {
        "model": str(folder.model) if folder and settings.save_model else None,
        "report": str(folder.report) if folder else None,
        "step": last.get("step"),
        "loss": last.get("loss"),
        # These two are printed by every run. A term that was not computed has no value.
        "dpo_loss": None,
        "calibration_loss": 0.0 if settings.calibration == "none" else None,
        **{name: value for name, value in last.items() if name.endswith("_loss")},
        "drift": found[0] if (found := _drift(history, probe)) else None,
        "eval": {
            name: {when: _printed(summary) for when, summary in both.items()}
            for name, both in evaluations.items()
        },
    }
    model = trained_model(job, in_hand, temperature_of(probe))
    return Run(model, history, evaluations, summary, folder, predictions)


def _printed(summary: Summary) -> Summary:
    """A set of pairs always prints DPO's figures: as null, if the run does not compute them."""
    of_dpo = ("dpo_loss", "rewards/accuracies", "rewards/margins") if "pairs" in summary else ()
    return figures(summary) | {name: None for name in of_dpo if name not in summary}


def _log_notes(job: Job) -> list[str]:
    """What the log and the report say of the run. A Python caller sees the warnings."""
    notes, tallies = [_logged(_describe(job))], [each.tally for each in job.eval_sets]
    if (feed := job.feed).streams:
        notes.append(_logged(f"{feed.tally.source}: {len(feed.order.examples):,} rows, streamed."))
    else:
        tallies.insert(0, feed.tally)
    notes += [_logged(str(tally), warns=bool(tally.places)) for tally in tallies]
    of_rate = job.schedule.warnings() if isinstance(job.optimizer, AdamW) else []
    return notes + [_logged(warning, warns=True) for warning in job.warnings + of_rate]


def _logged(note: str, warns: bool = False) -> str:
    if hosts.is_leader():
        _log.log(logging.WARNING if warns else logging.INFO, "%s", note)
    return note


def _describe(job: Job) -> str:
    settings, spec = job.settings, job.spec
    mesh = describe_mesh(spec.mesh)
    trained = f"LoRA rank {spec.lora_rank}" if spec.lora_rank else "all weights"
    trained += f" on the last {settings.lora_layers} layers" if spec.trunk_layers else ""
    optimizer = "" if isinstance(job.optimizer, AdamW) else ", by an optimizer from Python"
    return (
        f"{settings.model}, {trained}: {job.schedule.describe()}, "
        f"{settings.max_steps} updates of {settings.batch_size} pairs{optimizer}. Computed in "
        f"{spec.dtype} on {spec.mesh.size} × {spec.mesh.devices.flat[0].device_kind} ({mesh}), in "
        f"rows of {job.shape.slots} slots, with {spec.attention} attention"
        f"{', rematerialised' if spec.remat else ''}."
    )
