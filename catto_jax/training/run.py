"""A whole run, from flags to a model and a report."""

import contextlib
import dataclasses
import logging
from typing import Any, NamedTuple

from catto_jax.models import weights
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.hub import open_files
from catto_jax.options import TrainOptions, flagfile
from catto_jax.reports.page import write_report
from catto_jax.reports.summary import Summary, figures
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.evaluation import stored_results
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.job import Job, prepare_job, read_inputs
from catto_jax.training.logs import read_history
from catto_jax.training.loop import Trainer

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    folder: RunFolder
    history: list[dict[str, Any]]
    evaluations: dict[str, dict[str, Summary]]  # By set, "before" and "after".
    exported: bool

    def result(self) -> dict[str, Any]:
        """What `catto train` prints."""
        last = self.history[-1] if self.history else {}
        return {
            "model": str(self.folder.model) if self.exported else None,
            "report": str(self.folder.report),
            **{name: last.get(name) for name in ("step", "loss", "dpo_loss", "calibration_loss")},
            "eval": {
                name: {when: figures(summary) for when, summary in both.items()}
                for name, both in self.evaluations.items()
            },
        }


def train(options: TrainOptions) -> Finished:
    """Starts the run, or resumes the one in its folder."""
    with contextlib.ExitStack() as held:
        with hosts.sharing_errors():
            folder = RunFolder(options.output_dir)
            if (old := folder.record()) and options.dtype == "auto":
                options = dataclasses.replace(options, dtype=old.options.dtype)
            inputs = read_inputs(options)
            old = held.enter_context(folder.claimed())
            job = prepare_job(options, inputs, folder, old)
        if hosts.on_leader(lambda: _is_finished(job, folder, old)):
            _log.info("%s is finished.", folder.path)
        else:
            _run(job, folder, new=not old)
        return _finished(job, folder) if hosts.is_leader() else Finished(folder, [], {}, False)


def _is_finished(job: Job, folder: RunFolder, old: Record | None) -> bool:
    """Whether the folder holds all that the command would write. The report is written last."""
    if not old or not folder.report.exists():
        return False
    new, was, saved = job.record.options, old.options, folder.saved_step
    trained = new.max_steps == was.max_steps and saved in (0, new.max_steps)
    exported = was.save_model and was.export_dtype == new.export_dtype and folder.model.exists()
    measured = all({0, new.max_steps} <= each.keys() for each in _evaluations(job, folder).values())
    if trained and measured and (exported or not new.save_model):
        return True
    if not saved:
        raise UserError(
            f"{folder.path} is finished, and its checkpoints are gone, so it cannot be trained, "
            "measured or exported further. Name another --output_dir."
        )
    return False


def _evaluations(job: Job, folder: RunFolder) -> dict[str, dict[int, Summary]]:
    return stored_results(folder.evaluations, job.eval_sets, job.record.options.max_steps)


def _finished(job: Job, folder: RunFolder) -> Finished:
    steps = job.record.options.max_steps
    evaluations = {
        name: {"before": by_step[0], "after": by_step[steps]}
        for name, by_step in _evaluations(job, folder).items()
    }
    return Finished(
        folder, read_history(folder.metrics, steps), evaluations, job.record.options.save_model
    )


def _run(job: Job, folder: RunFolder, new: bool) -> None:
    hosts.on_leader(lambda: _begin(job, folder, new))
    job = dataclasses.replace(job, spec=checked_attention(job.spec))
    options, notes = job.record.options, [_describe(job), *job.notes]
    for note in notes:
        _log.info("%s", note)

    model = Trainer(job, folder).run()
    if options.save_model:
        with files.on_disk(folder.description) as description:
            weights.export(model, open_files(str(description)), folder.model, options.export_dtype)

    def report() -> None:
        _, history, evaluations, _ = _finished(job, folder)
        write_report(
            folder.report,
            title=f"Training run: {folder.path.resolve().name}",
            notes=notes,
            evaluations=evaluations,
            runs={"run": history} if history else {},
            flags=flagfile.render(options),
        )

    hosts.on_leader(report)


def _begin(job: Job, folder: RunFolder, new: bool) -> None:
    files.remove(folder.report)
    if new:
        files.remove(folder.evaluations)
        with files.staged(folder.description) as scratch:
            weights.save_description(job.policy.source, job.policy.encoder.tokenizer, scratch)
    folder.write(job.record)


def _describe(job: Job) -> str:
    options, spec = job.record.options, job.spec
    weights = {"DPO": options.dpo_weight, "SFT": options.sft_weight, "KL": options.kl_weight}
    if options.calibration != "none":
        weights[f"the {options.calibration} term"] = options.calibration_weight
    terms = " + ".join(f"{weight:g} × {name}" for name, weight in weights.items() if weight)
    mesh = ",".join(f"{axis}={size}" for axis, size in spec.mesh.shape.items())
    trained = f"LoRA rank {spec.lora_rank}" if spec.lora_rank else "all weights"
    trained += f" on the last {options.lora_layers} layers" if spec.trunk_layers else ""
    return (
        f"{options.model}, {trained}: "
        f"{terms or 'no loss'}{', then RCFT' if options.rcft_steps else ''}, "
        f"{options.max_steps} updates of {options.batch_size} pairs. Computed in {spec.dtype} on "
        f"{spec.mesh.size} × {spec.mesh.devices.flat[0].device_kind} ({mesh}), in rows of "
        f"{job.shape.slots} slots, with {spec.attention} attention"
        f"{', rematerialised' if spec.remat else ''}."
    )
